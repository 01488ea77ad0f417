"""Exporters, which turn a backend's checkpoints into the files that Hugging Face's libraries load."""
