"""Every config key, with its type, default and meaning."""

from collections.abc import Hashable, Iterator, Mapping
from functools import cache
from typing import Any, Self

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from shardwise.config.problems import explain
from shardwise.config.schema.cluster import Cluster
from shardwise.config.schema.compute import Compute, Offload, Parallel, Strategy
from shardwise.config.schema.data import Data
from shardwise.config.schema.evaluation import Eval
from shardwise.config.schema.hardware import Hardware
from shardwise.config.schema.learning import Method, Model, Optim, Train
from shardwise.config.schema.objective import ObjectiveSettings
from shardwise.config.schema.run import CheckpointSettings, Monitor, Run
from shardwise.config.schema.types import Section
from shardwise.config.text import dump_yaml, flatten, nest
from shardwise.errors import UserError
from shardwise.spec.layout import Layout
from shardwise.spec.options import AIO, DEEPSPEED, FSDP
from shardwise.spec.tables import TABLES

LEARNED_SECTIONS = ("model", "data", "objective", "method", "train", "optim")


class Config(Section):
    model: Model
    data: Data = Data()
    objective: ObjectiveSettings = ObjectiveSettings()
    method: Method = Method()
    train: Train = Train()
    optim: Optim = Optim()
    strategy: Strategy = Strategy()
    parallel: Parallel = Parallel()
    offload: Offload = Offload()
    compute: Compute = Compute()
    cluster: Cluster = Cluster()
    hardware: Hardware = Hardware()
    checkpoint: CheckpointSettings = CheckpointSettings()
    eval: Eval = Eval()
    monitor: Monitor = Monitor()
    run: Run = Run()

    @property
    def world_size(self) -> int:
        """Devices in all; known once `cluster.devices` is resolved."""
        return self.cluster.nodes * int(self.cluster.devices)

    @property
    def replicas(self) -> int:
        """Groups of devices that each work on their own micro-batches."""
        return self.world_size // self.parallel.devices_per_replica

    @property
    def tokens_key(self) -> Hashable:
        """Configs with the same one have the same tokens."""
        return self.model, self.data, self.objective.spec.rows

    @property
    def options(self) -> dict[str, Any]:
        """The engines' own options that are set, by dotted key."""
        return flatten({DEEPSPEED: self.strategy.deepspeed, FSDP: self.strategy.fsdp, AIO: self.offload.aio})

    def settings(self) -> dict[str, Any]:
        """Every value, by dotted key."""
        return flatten(self.model_dump())

    def learned(self) -> dict[str, Any]:
        return {key: value for key, value in self.settings().items() if key.split(".")[0] in LEARNED_SECTIONS}

    def replace(self, changes: Mapping[str, Any]) -> Self:
        """A copy with some dotted keys changed, such as `{"strategy.name": "zero3"}`."""
        sections = {}
        for name, changed in nest(changes).items():
            section = getattr(self, name)
            values = flatten(section.model_dump(exclude_unset=True)) | flatten(changed)
            try:
                sections[name] = section.model_validate(nest(values))
            except ValidationError as error:
                raise UserError("\n".join(f"{name}.{text}" for text in explain(error, values).values())) from None
        return self.model_copy(update=sections)

    def with_trained_tables(self) -> Self:
        """Beside adapters, the rows of `model.new_tokens` would otherwise stay as they start."""
        needs_them = self.model.new_tokens and self.method.adapters
        return self.replace({"method.targets": [*self.method.targets, *TABLES]}) if needs_them else self

    def with_layout(self, layout: Layout) -> Self:
        """The config that asks for just that layout, as a run's config.yaml does."""
        changes = nest(layout.settings())
        return self.model_copy(update={name: getattr(self, name).model_copy(update=changes[name]) for name in changes})

    def to_yaml(self) -> str:
        return dump_yaml(self.model_dump())


def schema_fields(section: type[Section] = Config, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every dotted key with its definition."""
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from schema_fields(field.annotation, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", field


@cache
def default_settings() -> Mapping[str, Any]:
    """By dotted key. The model's is in conf/config.yaml."""
    return {key: field.default for key, field in schema_fields() if not field.is_required()}


def is_entry(key: str) -> bool:
    """Whether a key lies inside a mapping, as `data.template_args.NAME` does. It exists only while it is set."""
    return key.startswith(_entry_prefixes())


@cache
def _entry_prefixes() -> tuple[str, ...]:
    return tuple(f"{key}." for key, _ in schema_fields())
