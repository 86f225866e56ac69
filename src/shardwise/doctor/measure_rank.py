"""What each rank of the doctor's job runs: `python -m shardwise.doctor.measure_rank FOLDER`."""

import json
import os
import sys
from pathlib import Path

from shardwise.doctor import this_node
from shardwise.files import write_atomically
from shardwise.run.folder import RunFolder
from shardwise.run.lock import node_name


def main(folder: Path) -> None:
    """Each stage leaves a file, so that a job that fails shows how far each rank came."""
    config, rank = RunFolder(folder).config(), os.environ["RANK"]
    checks = os.environ["LOCAL_RANK"] == "0" and config.cluster.name != "local"
    started = {"host": node_name(), "findings": list(this_node(config)) if checks else []}
    write_atomically(folder / f"started-{rank}.json", json.dumps(started))

    import torch.distributed as dist

    from shardwise.doctor.benchmark import measure
    from shardwise.worker.connect import connect

    ranks = connect(config)
    write_atomically(folder / f"measured-{rank}.json", measure(config, ranks).model_dump_json())
    ranks.maximum(0)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[-1]))
