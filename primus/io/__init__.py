"""Reads and writes outside the process: atomic files, their digests, and requests to the Hugging Face Hub."""
