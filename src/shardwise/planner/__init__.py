"""Memory and time predicted from a model's shape, and the search behind `strategy=auto`. Never imports torch."""
