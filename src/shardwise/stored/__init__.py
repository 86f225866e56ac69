"""What a model folder's files hold, read without torch."""
