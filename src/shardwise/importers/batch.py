"""The tools' batch is a product, and ours one number. Its factors wait in the draft under names of their own."""

import math

from shardwise.importers.draft import Draft

PER_DEVICE, ACCUMULATION, PACKING = "batch.per_device", "batch.accumulation", "batch.packing"
PROCESSES = "batch.processes"  # on all nodes
SHARDS, COPIES = "batch.shards", "batch.copies"  # the two data-parallel degrees


def resolve_batch(draft: Draft, devices: int | None, nodes: int | None) -> None:
    """`devices`, of each node, and `nodes` are what the user has stated."""
    replicas = _replicas(draft, devices, nodes)
    if "train.batch_size" in draft.settings:
        for name in (PER_DEVICE, ACCUMULATION):
            draft.drop(name, "the whole batch is given")
    elif PER_DEVICE in draft.settings:
        size, steps = draft.value(PER_DEVICE), draft.value(ACCUMULATION, 1)
        product = f"{size} per device x {steps} of accumulation x {replicas or 1} data-parallel"
        _move(draft, (PER_DEVICE, ACCUMULATION), "train.batch_size", size * steps * (replicas or 1), product)
        if not replicas:
            draft.warn(
                f"The file does not say how many devices it ran on, so train.batch_size={size * steps} assumes one "
                "copy of the model. Import with --devices N, and --nodes N, for the batch that you had."
            )
    else:
        draft.edits.append("train.batch_size: the script decided it. Set the examples in a step, over all devices.")
        draft.drop(ACCUMULATION, "it is a factor of train.batch_size, and the script has the other")
    if draft.value(PACKING):
        rows = draft.value("train.batch_size")
        draft.warn(
            f"With packing, a step was {rows} rows of up to {draft.value('data.max_length', 'any number of')} tokens, "
            f"each of many examples. Here it is {rows} examples. For the same tokens in a step, multiply "
            "train.batch_size by the examples that fit a row; `shardwise data` prints their lengths."
        )
    draft.drop(PACKING, "examples are always packed, and never see each other")


def _replicas(draft: Draft, devices: int | None, nodes: int | None) -> int | None:
    """Sets the cluster's size on the way. None if nothing tells it."""
    split = math.prod(draft.value(f"parallel.{axis}", 1) for axis in ("tensor", "context"))
    if PROCESSES not in draft.settings and (SHARDS in draft.settings or COPIES in draft.settings):
        _move(draft, (SHARDS, COPIES), PROCESSES, draft.value(SHARDS, 1) * draft.value(COPIES, 1) * split)
    for name in (SHARDS, COPIES):
        draft.drop(name, "it follows from the number of devices")
    if nodes:
        draft.set("cluster.nodes", nodes, note="--nodes")
    nodes = draft.value("cluster.nodes", 1)
    if devices:
        draft.drop(PROCESSES, "--devices wins over it")
        draft.set("cluster.devices", devices, note="--devices")
    elif processes := draft.settings.get(PROCESSES):
        if processes.value % nodes:
            raise processes.keys[0].error(f"gives {processes.value} devices, which {nodes} nodes cannot share evenly.")
        _move(draft, (PROCESSES,), "cluster.devices", processes.value // nodes)
    else:
        return None
    replicas, spare = divmod(draft.value("cluster.devices") * nodes, split)
    if spare:
        key = next(draft.settings[name] for name in ("parallel.tensor", "parallel.context") if name in draft.settings)
        raise key.keys[0].error(f"needs a multiple of {split} devices. State them with --devices N.")
    return replicas


def _move(draft: Draft, factors: tuple[str, ...], name: str, value: int, note: str = "") -> None:
    keys = [key for factor in factors if factor in draft.settings for key in draft.settings.pop(factor).keys]
    draft.amend(name, value, *keys, note=note)
