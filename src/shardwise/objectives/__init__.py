"""What is learned from an example. The loop and the engines know only the interface in `base.py`."""

from shardwise.config.schema.objective import ObjectiveSettings
from shardwise.objectives.base import Objective
from shardwise.objectives.supervised import Supervised


def create_objective(settings: ObjectiveSettings) -> Objective:
    """The one branch on the objective. Supervised fine-tuning needs no torch."""
    if settings.spec.is_supervised:
        return Supervised
    if settings.file:
        from shardwise.objectives.own import own_objective

        return own_objective(settings)
    from shardwise.objectives.preference import preference_objective

    return preference_objective(settings)
