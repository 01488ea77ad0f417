"""Hugging Face model folders: their `config.json`, and finding one to start from."""

from typing import Literal

ExportDtype = Literal["float32", "bfloat16"]
