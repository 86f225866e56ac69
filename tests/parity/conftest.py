import json
from functools import cache

import numpy as np
import pytest

from shardwise.config.schema.learning import Model
from shardwise.data.store import IS_GOOD, IS_PAIR, WEIGHT, Numbers, TokenSequence, write_store
from shardwise.stored.describe import folder_architecture
from tests.families import save_family
from tests.objectives.plain import OWN, pair_rows, verdict_rows
from tests.parity.cases import CASES, EVAL_ROWS, MODELS, ROWS
from tests.processes import run_ranks
from tests.tiny import save_model, token_rows


class Parity:
    """Launches and references are made when a test first asks for them."""

    def __init__(self, root):
        self.root, makers = root, {"replies": token_rows, "pairs": pair_rows, "verdicts": verdict_rows}
        self._rows = {kind: (make(ROWS), make(EVAL_ROWS, seed=1)) for kind, make in makers.items()}
        self.rows, self.eval_rows = self._rows["replies"]
        for kind, splits in self._rows.items():
            for name, rows in zip(("train", "eval"), splits, strict=True):
                write_rows(root / "tokens" / kind / name, rows)
        (root / "own.py").write_text(OWN)
        for name, shape in MODELS.items():
            save_model(root / name, **shape)
        self._launch, self._reference = cache(self._run_launch), cache(self._run_reference)

    def result(self, case):
        output, path = self._launch(case.launch, case.ranks), self.root / case.name / "result.json"
        assert path.exists(), output[-6000:]
        return json.loads(path.read_text())

    def architecture(self, case):
        return folder_architecture(self.root / case.model, Model(name=str(self.root / case.model)))

    def reference(self, case):
        self._launch(case.launch, case.ranks)  # which saves its model
        return self._reference(case.model, case.learned(self.root), case.rows)

    def _run_launch(self, launch, ranks):
        from tests.parity import reference

        for case in (case for case in CASES if case.launch == launch and not case.donor):
            if not (self.root / case.model).exists():
                save_family(self.root / case.model, case.model, spread=0.02)
            if not (folder := self.root / case.reference_name).exists():
                reference.save_halfway(
                    folder, self.root / case.model, case.learned(self.root), self._rows[case.rows][0]
                )
        arguments = ["tests.parity.rank_program", str(self.root), launch]
        return run_ranks(ranks, arguments, on_gpu="gpu" in launch).stdout

    def held_out(self, case):
        return self._rows[case.rows][1]

    def sequences(self, case):
        """As rows of tokens and labels."""
        return [sequence for row in self._rows[case.rows][0] for sequence in sequences_of(row)]

    def _run_reference(self, model, learned, kind):
        from tests.parity import reference

        base, (rows, eval_rows) = (
            reference.load(self.root / model, learned[0].removeprefix("method=")),
            self._rows[kind],
        )
        before = [reference.summed_loss(base, each).item() for row in eval_rows for each in sequences_of(row)]
        return reference.train(self.root / model, learned, rows, eval_rows) | {"sequence_losses": before}


def sequences_of(row):
    if "input_ids" in row:
        return [row]
    prompt, replies = row["prompt_ids"], (row["chosen_ids"], row["rejected_ids"])
    return [{"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply} for reply in replies]


def write_rows(folder, rows):
    examples = (
        [TokenSequence(np.array(each["input_ids"]), np.array(each["labels"])) for each in sequences_of(row)]
        for row in rows
    )
    write_store(folder, examples)
    numbers, names = Numbers(), {"w": WEIGHT, "label": IS_GOOD, "margin": "margin"}
    for row in rows:
        numbers.add({names[key]: row[key] for key in names if key in row} | ({IS_PAIR: 1} if "margin" in row else {}))
    if numbers.names:
        np.stack([numbers.column(name) for name in numbers.names], axis=1).tofile(folder / "numbers.bin")
        (folder / "numbers.json").write_text(json.dumps(numbers.names))


@pytest.fixture(scope="session")
def parity(tmp_path_factory):
    return Parity(tmp_path_factory.mktemp("parity"))
