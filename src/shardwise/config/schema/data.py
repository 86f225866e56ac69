"""What the model is trained on."""

import codecs
import glob
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, model_serializer

from shardwise.config.schema.arguments import TemplateArguments
from shardwise.config.schema.types import PathOrHubId, Section, absolute_unless_hub_id, is_on_disk, parse_brackets

_LIST = re.compile(r"\[[^\]]*[,.{].*\]", re.DOTALL)


class Columns(Section):
    prompt: str | None = Field(None, description="The column with the user's message; `a,b` joins two.")
    response: str | None = Field(None, description="The column with the reply to learn; `a,b` joins two.")
    text: str | None = Field(None, description="The column with raw text to learn.")
    messages: str | None = Field(None, description="The column with a whole conversation.")
    system: str | None = Field(None, description="The column with the system prompt.")
    chosen: str | None = Field(None, description="The column with the better reply of a pair.")
    rejected: str | None = Field(None, description="The column with the worse one.")
    label: str | None = Field(
        None,
        description="What marks a row as good: a yes-or-no column, or a test such as `rating>=4`. "
        "`kto` learns from the bad ones too; any other objective leaves them out.",
    )
    weight: str | None = Field(None, description="The column with each example's weight in the loss.")
    ignore: str | None = Field(None, description="Columns and message keys to disregard, as `a,b`.")


def _character_set(name: str) -> str:
    try:
        "".encode(name)  # unlike a look-up, this refuses codecs such as base64
    except (LookupError, ValueError):
        raise ValueError("no such character set. Use a name such as utf-8, cp1254, shift_jis or gb18030") from None
    return codecs.lookup(name).name


Encoding = Annotated[str, AfterValidator(_character_set)]
Revision = Annotated[str, Field(min_length=1)]
Pattern = Annotated[str, Field(min_length=1)]


class Source(Section):
    """One entry of a list of sources."""

    path: PathOrHubId
    weight: float = Field(1.0, gt=0, le=1000)
    config: str | None = None
    split: str | None = None
    revision: Revision | None = None
    encoding: Encoding | None = None
    files: Pattern | None = None

    @model_serializer(mode="wrap")
    def _dump(self, dump: Any) -> Any:
        """A run's default folder and its record hold this dump, so keys that came later appear only when set."""
        later = ("revision", "encoding", "files")
        return {key: value for key, value in dump(self).items() if value is not None or key not in later}


def _sources(value: Any) -> str | list[Source] | None:
    # As a glob, a list would match any name of one letter that it holds.
    if isinstance(value, str) and not is_on_disk(glob.escape(value) if _LIST.fullmatch(value) else value):
        value = parse_brackets(value)
    if value is None or isinstance(value, str):
        return value if value is None else absolute_unless_hub_id(value)
    entries = value if isinstance(value, list) else [value]
    try:
        sources = [Source.model_validate({"path": entry} if isinstance(entry, str) else entry) for entry in entries]
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(
            f"{'.'.join(map(str, first['loc'])) or 'an entry'}: {first['msg']}. "
            "Write a list like [a.jsonl, {path: b.csv, weight: 2}]"
        ) from None
    if not sources:
        raise ValueError("the list is empty")
    return sources


Sources = Annotated[str | list[Source] | None, BeforeValidator(_sources)]


class Data(Section):
    path: Sources = Field(None, description="File, folder, glob or Hub id, or a list of them with weights.")
    config: str | None = Field(None, description="The configuration of a Hub data set.")
    revision: Revision | None = Field(None, description="A Hub data set's commit, branch or tag. Default: the newest.")
    files: Pattern | None = Field(
        None, description="A glob such as `en/part-000*.parquet`: only these files of a Hub data set are trained on."
    )
    split: str | None = Field(None, description="The split to train on, by file name or column. Default: train.")
    encoding: Encoding | None = Field(None, description="The character set of text files, such as `cp1254`.")
    max_length: int = Field(2048, ge=2, description="The maximum sequence length, in tokens.")
    overflow: Literal["drop", "truncate", "error"] | None = Field(None, description="What to do with longer examples.")
    columns: Columns = Columns()
    system: str | None = Field(None, description="A system prompt for rows without one.")
    template_args: TemplateArguments = Field(
        {}, description="Arguments of the chat template, such as `data.template_args.enable_thinking=false`."
    )
    train_on: Literal["replies", "last_reply", "all"] = Field(
        "replies", description="Which tokens the loss is computed on; the others are masked."
    )
    message_weights: Literal["use", "ignore"] = Field(
        "use", description="Whether a message's `weight` (0 or 1) is used."
    )
    eval_path: Sources = Field(None, description="Held-out (validation) data, in the forms of `data.path`.")
    eval_split: str | None = Field(None, description="The split of `data.eval_path`. Default: validation, or test.")
    eval_fraction: float = Field(
        0.0, ge=0, lt=1, description="Share of `data.path` to hold out for validation instead."
    )

    @property
    def holds_out(self) -> bool:
        return bool(self.eval_path or self.eval_fraction)
