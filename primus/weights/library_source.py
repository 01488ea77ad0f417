"""Reads the installed source of `transformers` as text, since importing it would import torch."""

import functools
import importlib.util
from pathlib import Path


@functools.cache
def model_source(package: str, module: str) -> str:
    """Returns the text of the module `transformers.models.PACKAGE.MODULE`, or nothing if it is not installed."""
    library = importlib.util.find_spec("transformers")
    file = Path(library.origin if library and library.origin else "/").parent / f"models/{package}/{module}.py"
    return file.read_text("utf-8") if package.isidentifier() and file.is_file() else ""
