"""Where Primus keeps what outlives a run."""

import contextlib
import functools
import glob
import os
import sys
from pathlib import Path

import primus
from primus.config.schema import Config

CODE_ROOT = Path(primus.__file__).resolve().parent.parent
"""The folder that holds the running `primus` package."""


def user_cache() -> Path:
    return _cache_under(os.environ.get("XDG_CACHE_HOME"), os.environ.get("HOME"))


@functools.cache
def _cache_under(xdg_cache_home: str | None, _home: str | None) -> Path:
    """The planner asks for each estimate."""
    return Path(xdg_cache_home or Path.home() / ".cache") / "primus"


def absolute(path: str) -> str:
    return str(Path(os.path.expanduser(path)).absolute())  # noqa: PTH111 (Path's raises for ~nobody)


def absolute_pattern(pattern: str) -> str:
    """What is put in front of a glob is escaped, so that only what the user typed can match."""
    literal = absolute(pattern)
    if os.path.lexists(literal):
        return literal
    first, _, rest = pattern.partition("/")
    base, rest = (absolute(first), rest) if first.startswith("~") else (absolute("."), pattern)
    return str(Path(glob.escape(base), rest))


def name_or_absolute(name: str) -> str:
    """A name on the Hugging Face Hub stays as it is."""
    return absolute(name) if name.startswith(("~", ".", "/")) or os.path.lexists(name) else name


def latents_cache(config: Config) -> Path:
    return Path(config.data.cache_dir or user_cache() / "latents")


def nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.absolute().parents) if os.path.exists(each))  # noqa: PTH110


def is_writable(folder: Path) -> bool:
    """Whether it could be written in, once created."""
    nearest = nearest_existing(folder)
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)


def worker_command(*arguments: str, code_root: Path = CODE_ROOT, python: str = sys.executable) -> list[str]:
    """Runs this very package by path: AMD's image has another one named `primus`."""
    return [python, "-P", "-u", str(code_root / "primus" / "worker" / "__main__.py"), *arguments]


def short_path(path: Path) -> str:
    """From the working folder, where that is shorter."""
    with contextlib.suppress(ValueError, OSError):
        return str(path.relative_to(Path.cwd()))
    return str(path)
