"""Writes each preset's `Architecture`, so that planning for it needs no torch: `python -m docs.presets [NAME ...]`."""

import json
import sys

from shardwise.stored.describe import PRESET_FOLDER, architecture_as_json, architecture_from, preset_settings


def record(name):
    """A line for each field."""
    fields = json.loads(architecture_as_json(architecture_from(preset_settings()[name], name)))
    return "{\n" + ",\n".join(f'"{key}": {json.dumps(value)}' for key, value in fields.items()) + "\n}\n"


if __name__ == "__main__":
    for name in sys.argv[1:] or preset_settings():
        (PRESET_FOLDER / f"{name}.json").write_text(record(name))
