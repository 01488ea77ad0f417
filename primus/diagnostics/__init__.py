"""The collectives benchmark and the preflight check."""
