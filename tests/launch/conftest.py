import shutil
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The user's working folder, with the scripts in a folder below it."""
    folder = tmp_path / "it's a $folder"
    shutil.copytree(Path(__file__).with_name("scripts"), folder / "code")
    monkeypatch.chdir(folder)
    return folder
