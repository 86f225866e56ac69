"""The data sets that a file names become `data.path` and `data.eval_path`."""

import re
from dataclasses import dataclass, field
from typing import Any

from shardwise.importers.draft import Draft
from shardwise.importers.keys import Key, Keys

DETECTED = "the rows' shape is detected"

_LOADERS = ("json", "csv", "parquet", "arrow", "text")  # which `datasets` takes as a path, beside `data_files`
_SLICE = re.compile(r"(\w+)\[:(\d{1,2}(?:\.\d+)?)%\]")
_USUAL_COLUMNS = {
    "prompt": ("instruction", "instruction,input", "prompt", "question"),
    "response": ("output", "completion", "answer"),
    "text": ("text",),
    "messages": ("messages", "conversations", "conversation"),
    "label": ("label", "kto_tag"),
    **{name: (name,) for name in ("system", "chosen", "rejected")},
}
_USUAL_TAGS = {
    "role": ("role", "from"),
    "content": ("content", "value"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt"),
    "system": ("system",),
    "tool": ("tool", "observation"),
    "function": ("function_call", "tool_call"),
    "tools": ("tools",),
    "thinking": ("reasoning_content", "thinking", "reasoning"),
    "history": ("history",),
}


@dataclass
class Source:
    paths: list[str]
    keys: list[Key]
    options: dict[str, Any] = field(default_factory=dict)  # of its entry in our list
    columns: dict[str, tuple[str, list[Key]]] = field(default_factory=dict)  # by our name for their part

    def option(self, name: str, key: Key | None) -> None:
        if key:
            self.options[name] = key.text
            self.keys.append(key)

    def weigh(self, key: Key | None) -> None:
        if key:
            self.options["weight"] = key.number
            self.keys.append(key)

    def column(self, part: str, *keys: Key | None) -> None:
        if given := [key for key in keys if key]:
            self.columns[part] = ",".join(key.text for key in given), given

    def split(self, key: Key | None, name: str | None = None) -> None:
        """`name` is for a key that lists several."""
        if not key:
            return
        name = name or key.text
        self.keys.append(key)
        if (share := _SLICE.fullmatch(name)) and float(share[2]):
            self.options["weight"] = self.options.get("weight", 1) * float(share[2]) / 100
        elif "[" in name or "+" in name:
            key.unsupported("one whole split is read. A weight below 1 in data.path takes a share of it")
        self.options["split"] = re.split(r"[\[+]", name)[0]


def loaded_source(entry: Keys, path: str = "path", config: str = "name") -> Source | None:
    """An entry that holds the arguments of `load_dataset`."""
    if not (key := entry.given(path)):
        return None
    source = Source([key.text], [key])
    if files := entry.given("data_files"):
        if key.text in _LOADERS or key.text in files.items:
            source = Source(files.items, [key, files])
        else:
            files.unsupported("the whole data set is read. Download those files, and name them in data.path")
    source.option("config", entry.given(config))
    source.option("revision", entry.given("revision"))
    source.weigh(entry.given("weight"))
    source.split(entry.given("split"))
    for name, fix in (("columns", "data.columns.ignore leaves columns out"), ("fraction", "give data.path weights")):
        if other := entry.given(name):
            other.unsupported(f"the data set is read whole; {fix}")
    return source


def usual_tag(part: str, key: Key | None) -> None:
    """For what a message's parts and roles are called, which no setting of ours renames."""
    if key and set(key.items) <= set(_USUAL_TAGS[part]):
        key.needless(DETECTED)
    elif key:
        key.unsupported(f"call it {' or '.join(_USUAL_TAGS[part])} in the data")


def set_data(draft: Draft, trained: list[Source], held_out: list[Source]) -> None:
    for setting, usual_split, sources in (("data.path", "train", trained), ("data.eval_path", None, held_out)):
        entries = [
            {"path": path} | {name: value for name, value in source.options.items() if value not in (1, usual_split)}
            for source in sources
            for path in source.paths
        ]
        if entries:
            value = [entry if len(entry) > 1 else entry["path"] for entry in entries]
            is_one_path = len(value) == 1 and isinstance(value[0], str)
            draft.set(setting, value[0] if is_one_path else value, *(key for each in sources for key in each.keys))
    if any(key.fate == "translated" and _SLICE.fullmatch(str(key.value)) for each in trained for key in each.keys):
        draft.warn("A split such as train[:10%] becomes a weight, which takes that share of all rows, not the first.")
    _set_columns(draft, trained + held_out)


def _set_columns(draft: Draft, sources: list[Source]) -> None:
    """Ours hold for all sources. A prompt and its reply are named together, or not at all."""
    unusual = {part for each in sources for part, (name, _) in each.columns.items() if name not in _USUAL_COLUMNS[part]}
    together = {"prompt", "response", "chosen", "rejected"}
    for part in _USUAL_COLUMNS:
        named = [source.columns[part] for source in sources if part in source.columns]
        keys = [key for _, keys in named for key in keys]
        is_needed = part in unusual or (part in together and unusual & together)
        if is_needed and len(named) == len(sources) and len({name for name, _ in named}) == 1:
            draft.set(f"data.columns.{part}", named[0][0], *keys)
            continue
        for key in (key for key in keys if not key.is_read):
            if is_needed:
                key.unsupported("data.columns holds for all data sets, and these differ. Rename the column")
            else:
                key.needless(DETECTED)
