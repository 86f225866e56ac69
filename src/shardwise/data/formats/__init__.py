"""A row becomes a conversation, raw text or ready tokens."""
