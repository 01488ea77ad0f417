"""Hugging Face model folders: their `config.json`, and finding one to start from."""
