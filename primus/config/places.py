"""Paths: where Primus keeps what outlives a run, and how a user's paths are made absolute or short."""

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
    """Returns the cache folder for those variables. It is cached, since the planner asks for it in each estimate."""
    return Path(xdg_cache_home or Path.home() / ".cache") / "primus"


def absolute(path: str) -> str:
    return str(Path(os.path.expanduser(path)).absolute())  # noqa: PTH111 (Path's raises for ~nobody)


def absolute_pattern(pattern: str) -> str:
    """Makes a path or a glob absolute. The folder put in front is escaped, so that only the typed part is a pattern."""
    literal = absolute(pattern)
    if os.path.lexists(literal):
        return literal
    first, _, rest = pattern.partition("/")
    base, rest = (absolute(first), rest) if first.startswith("~") else (absolute("."), pattern)
    return str(Path(glob.escape(base), rest))


def name_or_absolute(name: str) -> str:
    """Makes a local path absolute, and leaves a name on the Hugging Face Hub as it is."""
    return absolute(name) if name.startswith(("~", ".", "/")) or os.path.lexists(name) else name


def latents_cache(config: Config) -> Path:
    return Path(config.data.cache_dir or user_cache() / "latents")


def nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.absolute().parents) if os.path.exists(each))  # noqa: PTH110


def is_writable(folder: Path) -> bool:
    """Returns whether the folder can be written in, or can be created if it does not exist."""
    nearest = nearest_existing(folder)
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)


def worker_command(*arguments: str, code_root: Path = CODE_ROOT, python: str = sys.executable) -> list[str]:
    """Returns the command that starts a rank. It names this package by path, as AMD's image has another `primus`."""
    return [python, "-P", "-u", str(code_root / "primus" / "worker" / "__main__.py"), *arguments]


def short_path(path: Path) -> str:
    """Returns the path relative to the working folder if it lies inside that folder, and otherwise as it is."""
    with contextlib.suppress(ValueError, OSError):
        return str(path.relative_to(Path.cwd()))
    return str(path)
