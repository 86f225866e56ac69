import pytest

from shardwise.config import compose
from shardwise.data.prepare import prepare
from shardwise.errors import UserError
from tests.data.advice import check_labels, follow
from tests.data.toys import save_tokenizer


@pytest.fixture(scope="session")
def chatml_model(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("chatml"))


class Bench:
    """Writes a data file and prepares it, as the commands do. The advice of every refusal is pasted and checked."""

    def __init__(self, folder, model):
        self.folder, self.model = folder, model
        self.advised = []  # what the advice of the last refusal prepared

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def config(self, path, *settings):
        return compose(None, [f"model.name={self.model}", f"data.path={path}", *settings])

    def prepare(self, content, *settings, name="data.jsonl"):
        return self.prepare_path(self.write(name, content), *settings)

    def prepare_path(self, path, *settings):
        config = self.config(path, *settings)
        try:
            return prepare(config)
        except UserError as error:
            typed = {"model.name": self.model, "data.path": path, "data.max_length": config.data.max_length}
            typed |= dict(setting.split("=", 1) for setting in settings)
            typed = [f"{key}={value}" for key, value in typed.items()]
            self.advised = follow(str(error), typed, lambda pasted: prepare(compose(None, pasted)))
            for prepared in self.advised:
                check_labels(prepared, str(error))
            raise

    def refusal(self, content, *settings, name="data.jsonl"):
        with pytest.raises(UserError) as caught:
            self.prepare(content, *settings, name=name)
        return str(caught.value)


@pytest.fixture
def bench(tmp_path, monkeypatch, chatml_model):
    monkeypatch.setenv("SHARDWISE_CACHE", str(tmp_path / "cache"))
    return Bench(tmp_path, chatml_model)
