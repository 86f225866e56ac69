"""`plan.exactness`, for a model that transformers describes."""

from transformers import PreTrainedConfig

from shardwise.config import Config
from shardwise.plan import exactness
from shardwise.plan.shape import shape_from_config


def layout_dependence(architecture: PreTrainedConfig, config: Config) -> list[str]:
    return exactness.layout_dependence(config, shape_from_config(architecture.to_dict(), config.model.name))
