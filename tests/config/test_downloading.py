from hashlib import sha256
from types import SimpleNamespace

import httpx2
import huggingface_hub
import pytest
from huggingface_hub import constants
from huggingface_hub.utils import are_progress_bars_disabled
from huggingface_hub.utils._http import default_client_factory

from shardwise.config import compose
from shardwise.config.schema.learning import Model
from shardwise.errors import UserError
from shardwise.stored import hub


@pytest.mark.parametrize("is_cached", [False, True])
def test_progress_shows_only_while_weights_are_really_fetched(tmp_path, monkeypatch, is_cached):
    weights, shown = tmp_path / "model.safetensors", []
    (tmp_path / "config.json").write_text("{}")
    if is_cached:
        weights.touch()

    def download(name, revision, allow_patterns):
        if "model*.safetensors" in allow_patterns:
            weights.touch()
        shown.append(not are_progress_bars_disabled())
        return tmp_path

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    hub.weights_folder(compose(None, [f"model=someone/cached-{is_cached}"]).model)
    assert shown == [False, not is_cached]


COMMIT = "a" * 40


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """The files of a Hub that answers inside this process. Its `fault`, a status or an error, fails what `fails`."""
    state = SimpleNamespace(files={"config.json": b"{}", "model.safetensors": b"0"}, fault=None, fails="")

    def answer(request):
        path = request.url.path
        if state.fault and state.fails in f"{request.method} {path}":
            if isinstance(state.fault, Exception):
                raise state.fault
            return httpx2.Response(state.fault)
        if "/tree/" in path:
            listed = [
                {"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in state.files.items()
            ]
            return httpx2.Response(200, json=listed)
        if "/api/" in path:
            return httpx2.Response(200, json={"id": "someone/model", "sha": COMMIT})
        data = state.files[path.partition(f"{COMMIT}/")[2]]
        return httpx2.Response(200, content=data, headers={"X-Repo-Commit": COMMIT, "ETag": sha256(data).hexdigest()})

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the library's retries
    huggingface_hub.set_client_factory(lambda: httpx2.Client(transport=httpx2.MockTransport(answer)))
    yield state
    huggingface_hub.set_client_factory(default_client_factory)
    hub._download.cache_clear()


def fetch():
    return hub.weights_folder(Model(name="someone/model"))


@pytest.mark.parametrize("fault", [httpx2.ConnectError("no route"), httpx2.ProxyError("403 Forbidden"), 429], ids=repr)
def test_a_whole_cache_needs_no_hub(repository, fault):
    repository.files |= {"original/params.json": b"[]", "LICENSE.txt": b"text"}
    cached = huggingface_hub.snapshot_download("someone/model", ignore_patterns=["original/*", "LICENSE*"])
    repository.fault = fault
    assert str(fetch()) == cached


@pytest.mark.parametrize(
    ("fault", "fails", "message"),
    [
        (httpx2.RemoteProtocolError("peer closed connection"), "GET /someone", "peer closed.*repeat the command"),
        (httpx2.ProxyError("403 Forbidden"), "", "403 Forbidden.*proxy"),
        (429, "", "limiting your requests"),
        (429, "/resolve/", "limiting your requests"),
        (503, "", "Try again later"),
    ],
)
def test_a_failed_download_says_what_to_do(repository, fault, fails, message):
    repository.fault, repository.fails = fault, fails
    with pytest.raises(UserError, match=message):
        fetch()


@pytest.mark.parametrize(("name", "message"), [("adapter_config.json", "holds an adapter"), ("q4.gguf", "holds GGUF")])
def test_a_repository_of_something_else_is_named(repository, name, message):
    repository.files = {name: b"{}"}
    with pytest.raises(UserError, match=f"has no config.json. It {message}"):
        hub.config_folder(Model(name="someone/model"))
