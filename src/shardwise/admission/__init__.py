"""A model is admitted by test, and not by name: a shrunken twin is compared with the stock model, every way."""
