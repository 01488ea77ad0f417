"""What rank 0 found out about the data's files, so that the other ranks need not ask the file system again."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
Answers = dict[Hashable, Any]

_known: Answers = {}
_recordings: list[Answers] = []


def looked_up_once(function: Callable[P, T]) -> Callable[P, T]:
    """For a function whose calls to the file system grow with the number of files. Its answer must pickle."""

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
    answers: Answers = {}
    _recordings.append(answers)
    try:
        yield answers
    finally:
        _recordings.pop()


def rely_on(answers: Answers) -> None:
    """For the rest of this process's life."""
    _known.update(answers)
