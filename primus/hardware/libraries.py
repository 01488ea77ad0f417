"""Checks the release of transformers that this Python has, without importing it."""

import importlib.metadata
import re

OLDEST_TRANSFORMERS = (5, 10)
"""Release 4 reads the configs and tokenizers that 5 writes as other ones, and gives no sign of it."""


def transformers_version() -> str | None:
    try:
        return importlib.metadata.version("transformers")
    except importlib.metadata.PackageNotFoundError:
        return None


def transformers_problem() -> str | None:
    """Returns the cause and the way out, or None if the installed release will do."""
    version, oldest = transformers_version(), ".".join(map(str, OLDEST_TRANSFORMERS))
    if version and tuple(map(int, re.findall(r"\d+", version)[:2])) >= OLDEST_TRANSFORMERS:
        return None
    return (
        f"Primus needs transformers {oldest} or later, and this Python has {version or 'none'}. "
        f"Run `pip install 'transformers>={oldest}'`, or use an image that `mad build` makes."
    )
