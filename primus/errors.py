"""The errors that are shown as a message, without a traceback, and phrases for such messages."""

import difflib
from collections.abc import Iterable


class Refusal(Exception):
    """The user asked for something that cannot work. The message names the cause and the fix."""


class RunFailure(Exception):
    """A started run cannot go on, for a reason that the message explains in full."""


class Stopped(Exception):
    """Every rank has heard a request to stop, in work that keeps no checkpoint. The message says where."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that suggests the nearest known word; or nothing."""
    by_lower = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(word.lower(), by_lower, n=1)
    return f" Did you mean {by_lower[nearest[0]]}?" if nearest else ""


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def one_of(options: Iterable[object]) -> str:
    """`1, 2 or 4`."""
    *rest, last = map(str, options)
    return f"{', '.join(rest)} or {last}" if rest else last
