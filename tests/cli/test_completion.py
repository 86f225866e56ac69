"""Through the script that bash is given."""

import os
import shlex
from pathlib import Path

import pytest

from tests.processes import SHARDWISE, run

ENV = os.environ | {"PATH": f"{Path(SHARDWISE).parent}:{os.environ['PATH']}"}


@pytest.fixture(scope="module")
def script():
    return run([SHARDWISE], env=ENV | {"_SHARDWISE_COMPLETE": "source_bash"}).stdout


@pytest.mark.parametrize(
    ("words", "offered"),
    [
        ("doc", "doctor"),
        ("train zero", "zero2 zero3"),
        ("train mi", "mine.yaml"),
        ("submit zero3 optim.warm", "optim.warmup_steps= optim.warmup_ratio="),
        ("plan compute.comp", "compute.compile= compute.compile=auto compute.compile=true compute.compile=false"),
        ("plan method =", "full lora qlora"),
        ("plan strategy = fsdp_h", "fsdp_hybrid_shard"),
        ("train offload.aio.single_submit =", "true false"),
        ("train +method =", "full lora qlora"),
        ("train data.path = mi", ""),
        ("train --config-dir lab ni", "nightly"),
        ("recipes --config-dir lab ni", "nightly"),
        ("plan --config-dir lab method =", "full lora qlora wide"),
    ],
)
def test_bash(script, tmp_path, words, offered):
    (tmp_path / "lab/method").mkdir(parents=True)
    for name in ("mine", "lab/nightly", "lab/method/wide"):
        (tmp_path / f"{name}.yaml").touch()
    typed = f"COMP_WORDS=(shardwise {shlex.join(words.split())}); COMP_CWORD={len(words.split())}"
    program = f'{script}\n{typed}; _shardwise_completion shardwise; echo "${{COMPREPLY[@]}}"'
    assert run(["bash", "-c", program], env=ENV, cwd=tmp_path).stdout.split() == offered.split()


def test_zsh_keeps_key_and_value_in_one_word():
    env = ENV | {"_SHARDWISE_COMPLETE": "complete_zsh", "_TYPER_COMPLETE_ARGS": "shardwise train method=q"}
    assert '(("method=qlora"))' in run([SHARDWISE], env=env).stdout
