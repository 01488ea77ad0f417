"""Programs that the docs walk through."""
