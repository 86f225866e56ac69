import shutil

import pytest

from tests.release.surface import PROJECT


@pytest.fixture
def released(tmp_path, monkeypatch):
    """The working folder is a copy of a project that the first release wrote in /original. The cache is empty."""
    monkeypatch.setenv("SHARDWISE_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(shutil.copytree(PROJECT, tmp_path / "project"))
    return tmp_path / "project"
