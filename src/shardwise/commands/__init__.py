"""What the commands do. `pipeline.py` is the one way from a config to a run that can start."""
