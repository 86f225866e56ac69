"""What programs can rely on, as lists of names. `surface.json` is what this printed for the first release."""

import contextlib
import dataclasses
import inspect
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path

from typer.testing import CliRunner

import shardwise
from shardwise.cli import app

PROJECT = Path(__file__).with_name("format-1")
FULL, LORA, SWEEP = "runs/sums-4e34bc2d", "runs/sums-ad8ce441", "runs/sums-sweep-2a251f57"


def printed(*words):
    result = CliRunner().invoke(app, list(words), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def commands():
    names = re.findall(r"^  (\w+)  ", printed("--help").partition("Commands:")[2], re.MULTILINE)
    helps = {name: printed(*name.split(), "--help").partition("Options:")[2] for name in ["", *names]}
    flags = {name: re.findall(r"(?:^  |(?<=\w, ))(--?[a-z][\w-]*)", text, re.MULTILINE) for name, text in helps.items()}
    return [f"{name} {flag}".strip() for name in flags for flag in flags[name]]


def exported():
    found = []
    for name in shardwise.__all__:
        value = getattr(shardwise, name)
        if not inspect.isclass(value):
            parameters = inspect.signature(value).parameters.values()
            found += [
                f"{name}({'*' if each.kind is each.KEYWORD_ONLY else place}: {each.name})"
                for place, each in enumerate(parameters)
            ]
        elif issubclass(value, BaseException):
            found += [f"{name} is a {base.__name__}" for base in value.__mro__]
        else:
            fields = (
                [f.name for f in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else value.model_fields
            )
            found += [f"{name}.{field}" for field in fields]
    return found


def json_fields():
    """In a copy of `PROJECT`."""
    outputs = {
        "status": printed("status", f"{SWEEP}/method-lora-e9881f", "--json"),
        "sweep": printed("status", SWEEP, "--json"),
        "plan": printed("plan", "model=llama3_8b", "hardware=h100_80gb", "--json"),
        "data": printed("data", "sums.yaml", "data.eval_fraction=0.25", "--json"),
    }
    found = [path for name, text in outputs.items() for path in paths(json.loads(text), name)]
    return found + [f"results.csv.{name}" for name in Path(SWEEP, "results.csv").read_text().split()[0].split(",")]


def paths(value, path):
    if isinstance(value, dict):
        return [found for key, item in value.items() for found in paths(item, f"{path}.{key}")]
    return [path, *(found for item in value for found in paths(item, path))] if isinstance(value, list) else [path]


def recipes():
    return [line.split()[0] for line in printed("recipes").splitlines()]


PARTS = {part.__name__: part for part in (commands, exported, json_fields, recipes)}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(shutil.copytree(PROJECT, Path(folder, "copy"))):
        json.dump({name: sorted(set(part())) for name, part in PARTS.items()}, sys.stdout, indent=1)
