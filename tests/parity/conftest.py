import json
from functools import cache

import numpy as np
import pytest

from shardwise.config.schema.learning import Model
from shardwise.data.store import TokenSequence, write_store
from shardwise.stored.describe import folder_architecture
from tests.families import save_family
from tests.parity.cases import CASES, EVAL_ROWS, MODELS, ROWS
from tests.processes import run_ranks
from tests.tiny import save_model, token_rows


class Parity:
    """Launches and references are made when a test first asks for them."""

    def __init__(self, root):
        self.root, self.rows, self.eval_rows = root, token_rows(ROWS), token_rows(EVAL_ROWS, seed=1)
        for name, rows in (("train", self.rows), ("eval", self.eval_rows)):
            examples = ([TokenSequence(np.array(row["input_ids"]), np.array(row["labels"]))] for row in rows)
            write_store(root / "tokens" / name, examples)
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
        return self._reference(case.model, case.method)

    def _run_launch(self, launch, ranks):
        from tests.parity import reference

        for case in (case for case in CASES if case.launch == launch and not case.donor):
            if not (self.root / case.model).exists():
                save_family(self.root / case.model, case.model, initializer_range=0.02)
            if not (folder := self.root / case.reference_name).exists():
                reference.save_halfway(folder, self.root / case.model, case.method, self.rows)
        arguments = ["tests.parity.rank_program", str(self.root), launch]
        return run_ranks(ranks, arguments, on_gpu="gpu" in launch).stdout

    def _run_reference(self, model, method):
        from tests.parity import reference

        base = reference.load(self.root / model, method[0].removeprefix("method="))
        before = {"sequence_losses": [reference.summed_loss(base, row).item() for row in self.eval_rows]}
        return reference.train(self.root / model, method, self.rows, self.eval_rows) | before


@pytest.fixture(scope="session")
def parity(tmp_path_factory):
    return Parity(tmp_path_factory.mktemp("parity"))
