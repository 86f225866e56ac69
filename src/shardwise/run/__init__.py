"""A run's folder and its life: the record, the lock, the metrics, and how a launch ends. It needs no torch."""
