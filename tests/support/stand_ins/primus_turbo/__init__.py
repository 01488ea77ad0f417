"""Primus-Turbo's calls and their preconditions, in plain PyTorch. It shows how Primus calls it, and no more."""

__version__ = "0.5.0"
