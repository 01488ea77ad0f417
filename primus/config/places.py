"""Where Primus keeps what outlives a run."""

import os
from pathlib import Path


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "primus"


def absolute(path: str) -> str:
    return str(Path(os.path.expanduser(path)).absolute())  # noqa: PTH111 (Path's raises for ~nobody)


def name_or_absolute(name: str) -> str:
    """A name on the Hugging Face Hub stays as it is."""
    return absolute(name) if name.startswith(("~", ".", "/")) or os.path.lexists(name) else name
