"""Scores on held-out data: questions, a model's answers, and the base against the tuned model."""
