import pytest

from shardwise.config import compose
from shardwise.config.validate import read_config
from shardwise.errors import UserError


@pytest.fixture
def recipe(tmp_path):
    def write(text, encoding="utf-8"):
        path = tmp_path / "mine.yaml"
        path.write_bytes(text.encode(encoding))
        return str(path)

    return write


def test_the_command_line_wins_over_a_recipe_however_each_names_the_choice(recipe):
    assert compose(recipe("strategy: zero3"), ["strategy=ddp"]).strategy.name == "ddp"
    assert compose(recipe("strategy: {name: zero3}"), ["strategy=ddp"]).strategy.name == "ddp"
    assert compose(recipe("model: {name: a/b}"), ["model=smollm2_135m"]).model.name.endswith("135M-Instruct")
    assert compose(recipe("model: llama3_8b"), ["model=a/b"]).model.name == "a/b"


def test_choosing_a_group_keeps_the_recipes_other_keys(recipe):
    method = compose(recipe("method: {name: lora, rank: 4}"), ["method=qlora"]).method
    assert (method.name, method.rank, method.lora_alpha) == ("qlora", 4, 8)


@pytest.mark.parametrize(
    "text", ["Be brief!", "Don't", "données, a=b", "~", "${oops}", "[x]", "007", "true", '"a" or "b"']
)
def test_text_is_taken_as_typed_and_survives_the_run_folder(text, tmp_path):
    config = compose(None, [f"data.system={text}"])
    assert config.data.system == text
    (tmp_path / "config.yaml").write_text(config.to_yaml(), encoding="utf-8")
    assert read_config(tmp_path / "config.yaml") == config


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_does_not_turn_text_into_numbers(recipe, encoding):
    config = compose(
        recipe("cluster:\r\n  time: 12:00:00\r\n  account: 0123\r\noptim: {lr: 1e-4}\r\neval:\r\n", encoding)
    )
    assert (config.cluster.time, config.cluster.account, config.optim.lr) == ("12:00:00", "0123", 1e-4)


def test_a_recipes_paths_are_found_beside_it(recipe, tmp_path):
    (tmp_path / "rows.jsonl").touch()
    assert compose(recipe("data: {path: rows.jsonl}")).data.path == str(tmp_path / "rows.jsonl")


def test_the_default_folder_follows_what_is_learned_and_nothing_else():
    folder = compose(None, ["optim.lr=1e-4"]).run.dir
    assert compose(None, ["optim.lr=0.0001", "strategy=zero3", "run.stop_after=2"]).run.dir == folder
    assert compose(None, ["optim.lr=2e-4"]).run.dir != folder
    assert folder.endswith("/runs/default-482336da"), "a changed hash would lose every user's runs"


def test_a_tilde_that_is_nobodys_home_is_a_name():
    assert compose(None, ["run.dir=~runs/a"]).run.dir.endswith("/~runs/a")


def test_adapters_get_their_own_default_rate():
    assert compose(None, ["method=lora"]).optim.lr == 2e-4
    assert compose(None, ["method=lora", "optim.lr=2e-5"]).optim.lr == 2e-5


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("lr=1", "Did you mean optim.lr?"),
        ("optim.schedule=cosin", "Did you mean cosine?"),
        ("train.batch_size=eight", "train.batch_size=eight: expected a valid integer"),
        ("train.batch_size=0", "greater than or equal to 1"),
        ("optim.lr=nan", "optim.lr=nan"),
        ("compute.micro_tokens=many", "expected 'auto' or a valid integer"),
        ("train=3", "is a section"),
        ("train.steps", "Write key=value"),
        ("gradient_accumulation_steps=4", "Set train.batch_size"),
        ("deepspeed.train_batch_size=4", "are generated"),
        ("strategy=ddp offload=cpu", "Use strategy=zero3 offload=cpu"),
        ("strategy=fsdp_full_shard offload=cpu_optimizer", "or strategy=fsdp_full_shard offload=cpu."),
        ("strategy=zero3 offload=nvme", "needs offload.path"),
        ("strategy=zero3 parallel.tensor=2", "Use strategy=fsdp_full_shard"),
        ("strategy=zero2 method=qlora", "Use strategy=ddp"),
        ("strategy=fsdp_hybrid_shard cluster.devices=4 parallel.shard_group=3", "Choose from 1, 2, 4"),
        ("eval.every_steps=5", "needs held-out data"),
    ],
)
def test_a_mistake_names_its_fix(overrides, message):
    with pytest.raises(UserError) as error:
        compose(None, overrides.split())
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n\tsteps: 3", "line 2 .* spaces, not tabs"),
        ("train: {steps: 3}\ntrain: {seed: 1}", "line 2 .* set twice"),
        ("strategy:\xa0ddp\ntrain: {steps: 3}", "non-breaking spaces"),
        ("- strategy", "key: value"),
        ("train: {stepz: 3}", "mine.yaml: train.stepz"),
    ],
)
def test_a_broken_recipe_is_located(recipe, text, message):
    with pytest.raises(UserError, match=message):
        compose(recipe(text))
