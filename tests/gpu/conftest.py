import pytest

from shardwise.hardware.machine import gpus
from tests.gpu.runs import REHEARSAL, Runs, settings_of

_LEFT_OUT = pytest.StashKey[int]()


@pytest.fixture(scope="session")
def runs(request, tmp_path_factory):
    """Starts every run that a selected test names, and the plain run of its method."""
    names = set(filter(None, map(_run_of, request.session.items)))
    runs = Runs(tmp_path_factory.mktemp("gpu"), names | {settings_of(name)["method"] for name in names})
    yield runs
    runs.pool.shutdown(cancel_futures=True)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Deselected and not skipped, so that `--no-skips` can pass on one GPU."""
    for_two = [item for item in items if (name := _run_of(item)) and settings_of(name)["cluster.devices"] == 2]
    if for_two and not REHEARSAL and len(gpus()) == 1:
        items[:] = [item for item in items if item not in for_two]
        config.hook.pytest_deselected(items=for_two)
        config.stash[_LEFT_OUT] = len(for_two)


def pytest_terminal_summary(terminalreporter, config):
    if count := config.stash.get(_LEFT_OUT, 0):
        terminalreporter.write_line(f"NCCL between GPUs was not tested: {count} tests need two, and there is one.")


def _run_of(item):
    return item.callspec.params.get("run_name") if hasattr(item, "callspec") else None
