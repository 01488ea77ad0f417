"""Turns text into batches of tokens, as numpy arrays."""
