import pytest

from shardwise.config.schema.learning import Optim
from shardwise.worker.trainer import learning_rate


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({"schedule": "constant", "warmup_steps": 2}, [0.5, 1, 1, 1]),
        ({"schedule": "linear", "warmup_ratio": 0}, [1, 0.75, 0.5, 0.25]),
        ({"schedule": "cosine", "warmup_ratio": 0.25}, [1, 1, 0.75, 0.25]),
        ({"schedule": "linear", "warmup_ratio": 0.9, "warmup_steps": 0}, [1, 0.75, 0.5, 0.25]),
        ({"schedule": "cosine", "warmup_steps": 8}, [0.125, 0.25, 0.375, 0.5]),
        ({"schedule": "linear", "warmup_ratio": 0, "min_lr_ratio": 0.2}, [1, 0.8, 0.6, 0.4]),
        ({"schedule": "cosine", "warmup_steps": 1, "min_lr_ratio": 0.2}, [1, 1, 0.8, 0.4]),
        ({"schedule": "wsd", "warmup_steps": 0, "decay_ratio": 0.5}, [1, 1, 1, 0.5]),
        ({"schedule": "wsd", "warmup_steps": 2, "decay_ratio": 1, "min_lr_ratio": 0.5}, [0.5, 1, 1, 0.75]),
    ],
)
def test_the_rate_of_each_step(settings, rates):
    assert [learning_rate(Optim(lr=1, **settings), step, 4) for step in (1, 2, 3, 4)] == pytest.approx(rates)
