"""Another tool's config becomes a recipe, with an account of every key."""
