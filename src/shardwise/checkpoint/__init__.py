"""Checkpoints: one format for every engine, its writer and reader, and exports to Hugging Face folders."""
