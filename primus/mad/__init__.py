"""Implements madengine's `discover`, `build` and `run` commands."""
