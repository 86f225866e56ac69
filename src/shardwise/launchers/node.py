"""What `run.sh` checks on each node before the workers start, since these faults would otherwise hang or crawl."""

import logging
import os
import socket
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from shardwise.run.launch_notes import LaunchNotes
from shardwise.run.log import log_to_stdout

log = logging.getLogger("shardwise.node")


def network_faults(head: str, port: str, env: Mapping[str, str], interfaces: Sequence[str]) -> Iterator[str]:
    try:
        socket.getaddrinfo(head, None)
    except (OSError, UnicodeError):
        yield f"The first node, {head} (port {port}), has no address here. Check the name and cluster.host_suffix."
    for variable, matches in (("NCCL_SOCKET_IFNAME", _nccl_matches), ("GLOO_SOCKET_IFNAME", _gloo_matches)):
        if env.get(variable) and not matches(env[variable], interfaces):
            yield f"{variable}={env[variable]} names no network interface. This node has {', '.join(interfaces)}."


def _nccl_matches(value: str, interfaces: Sequence[str]) -> bool:
    """NCCL takes prefixes; `=` before them asks for whole names, and `^` for all the others."""
    names, exact = tuple(value.lstrip("^=").split(",")), value.lstrip("^").startswith("=")
    return any((each in names if exact else each.startswith(names)) != value.startswith("^") for each in interfaces)


def _gloo_matches(value: str, interfaces: Sequence[str]) -> bool:
    return set(value.split(",")) <= set(interfaces)


def main(rank: str, head: str, port: str) -> int:
    log_to_stdout()
    host, asked = socket.gethostname(), int(os.environ.get("SLURM_CPUS_PER_TASK", 0))
    if asked and (cores := len(os.sched_getaffinity(0))) < asked:
        log.warning("%s gave this job %d cores of the %d that it asked for.", host, cores, asked)
    faults = list(network_faults(head, port, os.environ, [name for _, name in socket.if_nameindex()]))
    for fault in faults:
        log.error("%s: %s", host, fault)
    if faults:
        LaunchNotes.of(Path.cwd().parent).write_error(f"node-{rank}", f"{host}: {faults[0]}")
    if not faults and port != "0":
        log.info("Node %s (%s) meets the others at %s:%s.", rank, host, head, port)
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
