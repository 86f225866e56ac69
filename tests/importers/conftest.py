from functools import partial

import pytest

from tests.importers.samples import DATASET_INFO, Imported, save


@pytest.fixture
def folder(tmp_path_factory, monkeypatch):
    """Its name says nothing, since a TRL file's folder hints at its trainer."""
    folder = tmp_path_factory.mktemp("project")
    monkeypatch.chdir(folder)
    save(folder, DATASET_INFO, "data/dataset_info.json")
    return folder


@pytest.fixture
def imported(folder):
    return partial(Imported, folder)
