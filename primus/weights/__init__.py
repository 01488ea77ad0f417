"""Hugging Face models, in folders or on the Hub: finding, checking and downloading them, and describing exports."""

from typing import Literal

ExportDtype = Literal["float32", "bfloat16"]
