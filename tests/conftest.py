import gc
import os
import shutil
import signal
import sys
import tempfile
from functools import partial

import pytest

from shardwise.engines.zero.nvme import missing_for_nvme
from shardwise.hardware.machine import gpus
from shardwise.launchers import scripts
from shardwise.stored import describe
from tests import warm

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side, and spinning threads would starve each other
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of several hundred processes compiles the package again
# Otherwise gloo's polling thread pre-empts the one that holds its lock, and spins for that lock on a shared core.
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
gc.set_threshold(100_000)  # at the usual 700, a third of pytest's time goes to searching the libraries for garbage
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup, the commands that tests start would ignore it too

# The tiny projects and stand-ins that several packages' tests use.
pytest_plugins = [
    "tests.runs.project",
    "tests.chat_project",
    "tests.launchers.project",
    "tests.launchers.stand_ins",
    "tests.hardware.computer",
]
collect_ignore = ["oldest"]  # `make test-oldest` names its file, in an environment of its own

LONGEST_GROUPS = """
    test_training_jobs 2-ranks-compiled 2-ranks-families 2-ranks-objectives test_families test_scheduler
    test_doctor_training 2-ranks test_real_model test_trace
    test_memory 4-ranks test_compiling test_tutorial test_chains test_site_jobs test_continuing test_script_jobs
    test_evaluate test_architecture test_stages test_launching test_stopping test_recipes test_launches test_sweeps
    3-ranks 8-ranks test_network test_halving
""".split()  # noqa: SIM905


def pytest_addoption(parser):
    parser.addoption("--only-gpu-skips", action="store_true", help="fail a test that skips, unless it needs a GPU")
    parser.addoption("--no-skips", action="store_true", help="fail any test that skips")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not gpus():
        pytest.skip("needs a GPU")
    if _needs_nvme_ops(item) and (missing := missing_for_nvme()):
        pytest.skip(f"needs {missing}")


def pytest_collection_finish(session):
    """The ops take minutes to compile, so that is done before any test's clock starts."""
    if any(map(_needs_nvme_ops, session.items)) and not session.config.option.collectonly and not missing_for_nvme():
        from tests.processes import run_module

        run_module("shardwise.engines.zero.ops", timeout=1800)


def pytest_sessionfinish():
    gc.freeze()  # pytest and then Python would search all objects several times over, for seconds


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    options = item.config.option
    if report.skipped and (options.no_skips or (options.only_gpu_skips and not item.get_closest_marker("gpu"))):
        report.outcome, report.longrepr = "failed", f"This test may not skip here: {report.longrepr}"
    return report


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["SHARDWISE_CACHE"] = warm.cache_that_knows_models(tmp_path_factory.mktemp("cache"))


class _WarmSys:
    executable, stderr = property(lambda _: warm.python()), sys.stderr


@pytest.fixture(scope="session", autouse=True)
def _warm_admission():
    describe.sys = _WarmSys()
    warm.admit_each_model_once()


@pytest.fixture
def warm_launches(monkeypatch):
    """For a test that trains by a function, whose scripts would name the real interpreter."""
    monkeypatch.setattr(scripts, "sys", _WarmSys())


def _needs_nvme_ops(item):
    return "nvme" in item.name and item.get_closest_marker("system")


def pytest_configure(config):
    if warm.SHARED_CACHE not in os.environ:
        os.environ[warm.SHARED_CACHE] = folder = tempfile.mkdtemp(prefix="models-")
        config.add_cleanup(partial(shutil.rmtree, folder, ignore_errors=True))
    if not hasattr(config, "workerinput") and not gpus():  # CUDA does not survive a fork
        config.add_cleanup(partial(shutil.rmtree, warm.reserve(), ignore_errors=True))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests share their fixtures, and so a worker, unless they name a group. The longest start first."""
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))
    places = {name: place for place, name in enumerate(LONGEST_GROUPS)}
    items.sort(key=lambda item: places.get(item.get_closest_marker("xdist_group").args[0], len(places)))
