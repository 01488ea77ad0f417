"""Replaces another library's internals, and fails at once if the target has gone."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

from primus.errors import RunFailure


def replace(owner: Any, name: str, new: Any) -> Any:
    """Sets an attribute that must already exist, and returns the old value. A string `owner` names a module."""
    owner = importlib.import_module(owner) if isinstance(owner, str) else owner
    if not hasattr(owner, name):
        raise RunFailure(
            f"{getattr(owner, '__name__', type(owner).__name__)} has no {name}, which Primus patches. "
            "Install the version of its library that Primus requires."
        )
    old = getattr(owner, name)
    setattr(owner, name, new)
    return old


@contextlib.contextmanager
def replaced(owner: Any, **new: Any) -> Iterator[None]:
    """Replaces the attribute that each keyword names, and puts the old values back at the end of the block."""
    with contextlib.ExitStack() as undo:
        for name, value in new.items():
            undo.callback(replace, owner, name, replace(owner, name, value))
        yield
