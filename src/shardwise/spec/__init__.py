"""What the settings mean and what a model is made of. Plain data, with no torch, that every package may read."""
