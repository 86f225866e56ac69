"""`stored/describe.py` runs this on a folder with a config.json, and reads the answer from there."""

import gc
import os
import sys
from pathlib import Path

from shardwise.errors import UserError
from shardwise.stored.describe import architecture_as_json

gc.disable()  # the imports make no garbage worth searching for
import torch  # noqa: E402

from shardwise.admission.admit import admit  # noqa: E402

gc.freeze()
gc.enable()

torch.set_num_threads(1)  # a forked rank would wait for ever on its parent's threads
folder = Path(sys.argv[1])
try:
    (folder / "architecture.json").write_text(architecture_as_json(admit(folder, trust="--trust" in sys.argv)))
except UserError as error:
    (folder / "refusal.txt").write_text(str(error).replace(f"{folder}/", ""))
os._exit(0)  # torch takes a second to unload
