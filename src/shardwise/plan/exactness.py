"""The few things that make the result depend on how a step is laid out."""

from shardwise.config import Config
from shardwise.plan.shape import ModelShape


def layout_dependence(config: Config, shape: ModelShape) -> list[str]:
    """What this run uses of them."""
    used = {
        "dropout": shape.dropout or (config.method.adapters and config.method.dropout),
        "an expert-balancing loss": config.model.balancing_loss,
        "length-dependent RoPE": shape.length_dependent_rope,
    }
    return [name for name, is_used in used.items() if is_used]


def with_exact_sharing(config: Config, shape: ModelShape) -> Config:
    """Prefixes are shared only where that cannot change the result."""
    return config.replace({"compute.share_prefixes": False}) if layout_dependence(config, shape) else config
