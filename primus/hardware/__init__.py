"""Detects this machine's GPUs and host, and sets the environment that they run in."""
