"""Shares what rank 0 found out about the data's files, so that the other ranks need not ask the file system again."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
Answers = dict[Hashable, Any]
"""The results of `looked_up_once` functions, by function and arguments."""

_known: Answers = {}
_recordings: list[Answers] = []


def looked_up_once(function: Callable[P, T]) -> Callable[P, T]:
    """Makes a function's result one that rank 0 can record, and that every rank can then reuse.

    It is for a function whose calls to the file system grow with the number of files. The arguments must be hashable,
    and they and the result must pickle. A result of None is not recorded.
    """

    @functools.wraps(function)
    def answer(*arguments: P.args, **named: P.kwargs) -> T:
        key = (function.__module__, function.__name__, *arguments, *named.items())
        if _known and key in _known:
            return _known[key]
        found = function(*arguments, **named)
        for answers in _recordings if found is not None else ():
            answers[key] = found
        return found

    return answer


@contextlib.contextmanager
def recording() -> Iterator[Answers]:
    """Yields a dictionary that collects the results of the `looked_up_once` calls within the block."""
    answers: Answers = {}
    _recordings.append(answers)
    try:
        yield answers
    finally:
        _recordings.pop()


def rely_on(answers: Answers) -> None:
    """Makes the `looked_up_once` functions return these recorded results, for the rest of this process's life."""
    _known.update(answers)
