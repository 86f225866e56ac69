"""`stored/describe.py` runs this on a folder with a config.json, and reads the answer from there."""

import os
import sys
from pathlib import Path

import torch

from shardwise.admission.admit import admit
from shardwise.errors import UserError
from shardwise.stored.describe import architecture_as_json

torch.set_num_threads(1)  # a forked rank would wait for ever on its parent's threads
folder = Path(sys.argv[1])
try:
    (folder / "architecture.json").write_text(architecture_as_json(admit(folder, trust="--trust" in sys.argv)))
except UserError as error:
    (folder / "refusal.txt").write_text(str(error).replace(f"{folder}/", ""))
os._exit(0)  # torch takes a second to unload
