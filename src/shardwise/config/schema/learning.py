"""What is learned, apart from the data and the objective."""

import re
from decimal import Decimal
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_serializer, model_validator

from shardwise.config.schema.arguments import ConfigChanges
from shardwise.config.schema.types import MOST_COUNT, LocalPath, MethodName, Names, PathOrHubId, Section, listed
from shardwise.spec.tables import LLAMA_TARGETS, METHODS, MethodSpec

_COUNT = re.compile(r"(\d[\d_]{0,30}(?:\.\d{0,30})?(?:e[+-]?\d{1,2})?) ?([kmbgt]?)", re.ASCII)
_POWERS = {"": 0, "k": 3, "m": 6, "b": 9, "g": 9, "t": 12}


class Model(Section):
    name: PathOrHubId = Field(description="A Hub id, a model's folder, a finished run or an adapter's folder.")
    revision: str | None = Field(None, description="Branch, tag or commit on the Hub.")
    adapter: LocalPath | None = Field(
        None, description="A LoRA adapter to start from. `model=RUN` and the like set it."
    )
    new_tokens: Names = Field([], description="Tokens to add to the tokenizer and the model, as `[<plan>,</plan>]`.")
    config: ConfigChanges = Field({}, description="Changes to config.json, such as `model.config.rope_theta=1000000`.")
    chat_template: LocalPath | None = Field(None, description="A Jinja file to use instead of the model's template.")
    balancing_loss: float = Field(0.0, ge=0, description="Weight of an MoE router's auxiliary load-balancing loss.")
    trust_remote_code: bool = Field(False, description="Run the Python files that come with the model.")


class Method(Section):
    name: MethodName = Field("full", description="Full fine-tuning, LoRA adapters, or QLoRA on a 4-bit model.")
    rank: int = Field(16, ge=1, le=2**20, description="The LoRA rank, `r`.")
    alpha: float | None = Field(None, gt=0, description="LoRA's alpha; the scale is alpha / rank. Default: 2 x rank.")
    dropout: float = Field(0.0, ge=0, lt=1, description="LoRA dropout, on the adapters' input.")
    targets: Names = Field(
        list(LLAMA_TARGETS),
        min_length=1,
        description="LoRA's target modules: linear layers, and `experts`. `all`, like the default, is every attention, "
        "mixer and MLP projection, whatever the model calls them. `embed_tokens` and `lm_head` are trained whole.",
    )

    @model_validator(mode="after")
    def _normalise_targets(self) -> Self:
        names = set(self.targets)
        if everything := names & {"all", "all-linear"}:
            names = names - everything | {*LLAMA_TARGETS}
        self.targets[:] = [name for name in LLAMA_TARGETS if name in names] + sorted(names - {*LLAMA_TARGETS})
        return self

    @property
    def spec(self) -> MethodSpec:
        return METHODS[self.name]

    @property
    def adapters(self) -> bool:
        return self.spec.adapters

    @property
    def lora_alpha(self) -> float:
        return self.alpha or 2.0 * self.rank


def _token_count(value: Any) -> int | None:
    if value is None:
        return None
    if match := _COUNT.fullmatch(str(value).strip().lower()):
        count = Decimal(match[1]).scaleb(_POWERS[match[2]])
        if count == int(count):
            return int(count)
    raise ValueError("expected a whole number of tokens, such as 20B, 1.5T, 500M, 100k or 1e9")


class Train(Section):
    batch_size: int = Field(
        8,
        ge=1,
        le=MOST_COUNT,
        description="The global batch size: examples per optimizer step, over all devices. Gradient accumulation "
        "follows from it and `compute.micro_tokens`. With `train.tokens`, it counts examples of `data.max_length`.",
    )
    epochs: float = Field(1.0, gt=0, le=10**9, description="Passes over the data.")
    steps: int | None = Field(None, ge=1, le=MOST_COUNT, description="Optimizer steps; wins over `train.epochs`.")
    tokens: Annotated[int | None, BeforeValidator(_token_count)] = Field(
        None,
        ge=1,
        le=MOST_COUNT,
        description="A budget such as `20B`, in place of steps or epochs. "
        "Each step then has `train.batch_size` x `data.max_length` tokens, in however many examples.",
    )
    seed: int = Field(0, ge=0, lt=2**32, description="Seeds the data order, the adapters and dropout.")
    shuffle: bool = Field(True, description="Shuffle each epoch; `false` keeps file order.")

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.tokens and (other := "steps" if self.steps else "epochs" if "epochs" in self.model_fields_set else ""):
            raise ValueError(
                f"train.tokens and train.{other} both say how long the run is. Keep one; "
                f"'~train.{other}' takes it out of a recipe."
            )
        return self

    @model_serializer(mode="wrap")
    def _dump(self, dump: Any) -> Any:
        """A run's config.yaml is read again, where the default of `epochs` would then conflict with `tokens`."""
        return {key: value for key, value in dump(self).items() if not (key == "epochs" and self.tokens)}

    @property
    def length_key(self) -> str:
        """What to raise to train longer."""
        return "train.tokens" if self.tokens else "train.steps"


class Optim(Section):
    lr: float = Field(
        2e-5,
        gt=0,
        description="The peak learning rate. The default is 2e-4 for LoRA, and each preference objective has its own.",
    )
    betas: Annotated[list[Annotated[float, Field(ge=0, lt=1)]], BeforeValidator(listed)] = Field(
        [0.9, 0.999], min_length=2, max_length=2, description="AdamW's two decay rates."
    )
    eps: float = Field(1e-8, gt=0, description="AdamW's epsilon.")
    weight_decay: float = Field(0.0, ge=0, description="AdamW's weight decay, on matrices only.")
    max_grad_norm: float = Field(1.0, ge=0, description="The norm for gradient clipping; 0 turns it off.")
    schedule: Literal["constant", "linear", "cosine", "wsd"] = Field(
        "cosine",
        description="The learning rate schedule after the warmup. `wsd` stays at the peak, then decays linearly.",
    )
    decay_ratio: float = Field(0.1, gt=0, le=1, description="Share of the steps in which `wsd` decays.")
    min_lr_ratio: float = Field(0.0, ge=0, le=1, description="The final learning rate, as a share of the peak.")
    warmup_steps: int | None = Field(
        None, ge=0, le=MOST_COUNT, description="Steps of learning rate warmup; wins over `optim.warmup_ratio`."
    )
    warmup_ratio: float = Field(0.03, ge=0, le=1, description="Share of the steps for the learning rate's warmup.")
