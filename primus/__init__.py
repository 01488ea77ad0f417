"""Primus composes a training run, checks it, and starts it."""

__version__ = "0.3.0"
