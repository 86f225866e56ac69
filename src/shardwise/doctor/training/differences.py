"""How far a case is from the reference."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from shardwise.checkpoint.format import Checkpoint
from shardwise.checkpoint.reader import read_state
from shardwise.doctor.training.outcomes import Outcome
from shardwise.doctor.training.reference import Trained
from shardwise.errors import RunError


def compare(losses: Sequence[float], norms: Sequence[float], checkpoint: Checkpoint, expected: Trained) -> Outcome:
    """Adam's update hides the scale of a gradient, so the norm and each tensor's moments are compared too.

    The maxima are NumPy's, which does not pass over a NaN.
    """
    weights = read_state(checkpoint, "weights")
    if odd := sorted(set(weights) ^ set(expected["weights"])):
        raise RunError(f"The checkpoint and the reference do not train the same tensors: only one has {odd[0]}.")
    expected_losses = [*(step["loss"] for step in expected["steps"]), expected["eval_loss"]]
    expected_norms = [step["grad_norm"] for step in expected["steps"]]
    moments = {
        f"{kind} of {name}": _distance(read_state(checkpoint, kind), {name: value}) / float(value.double().norm())
        for kind, tensors in (("exp_avg", expected["exp_avg"]), ("exp_avg_sq", expected["exp_avg_sq"]))
        for name, value in tensors.items()
    }
    worst = list(moments)[np.argmax(list(moments.values()))]
    print(f"Losses: {list(losses)}\nExpected: {expected_losses}\nNorms: {list(norms)}\nExpected: {expected_norms}")
    differences = {
        "loss": np.abs(np.subtract(losses, expected_losses)).max(),
        "norm": np.abs(np.divide(norms, expected_norms) - 1).max(),
        "weights": _distance(weights, expected["weights"]) / _distance(expected["initial"], expected["weights"]),
        "moments": moments[worst],
    }
    return Outcome(differences=differences, worst_tensor=worst)


def _distance(got: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> float:
    return float(torch.stack([(got[name].double() - value).norm() for name, value in expected.items()]).norm())
