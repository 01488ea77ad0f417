"""The errors that are shown as a message, without a traceback, and phrases for such messages."""

import re
from collections.abc import Iterable, Mapping, Sequence

_MAX_SUGGESTIONS = 3


class Refusal(Exception):
    """The user asked for something that cannot work. The message names the cause and the fix."""


class RunFailure(Exception):
    """A started run cannot go on, for a reason that the message explains in full."""


class Stopped(Exception):
    """Every rank has heard a request to stop, in work that keeps no checkpoint. The message says where."""


def counted(number: int, noun: str) -> str:
    """Returns `1 run` or `2 runs`."""
    return f"{number} {noun}{'' if number == 1 else 's'}"


def one_of(options: Iterable[object]) -> str:
    """Joins the options as `1, 2 or 4`."""
    *rest, last = map(str, options)
    return f"{', '.join(rest)} or {last}" if rest else last


def did_you_mean(typed: str, known: Iterable[str]) -> str:
    """Returns a sentence, with a leading space, that suggests the known names which `typed` may be a slip for.

    It is empty unless `typed` is a known name mistyped or shortened. A name that merely looks alike is not offered.
    """
    names = list(known)
    return suggestion(mistyped_names(typed, names) or shortened_names(typed, names))


def suggestion(names: Sequence[str]) -> str:
    """Returns ` Did you mean a or b?`, or nothing if there are no names, or too many to be of help."""
    return f" Did you mean {one_of(names)}?" if 0 < len(names) <= _MAX_SUGGESTIONS else ""


def mistyped_names(typed: str, known: Iterable[str]) -> list[str]:
    """Returns the known names that `typed` is the fewest slips away from.

    Names are compared word by word, so that a long section name does not make two keys alike. Case, and which of
    `.`, `_` and `-` stands between the words, do not count.
    """
    words, slips = _words(typed), {}
    for name in known if words else ():
        theirs = _words(name)
        if "".join(words) == "".join(theirs):
            slips[name] = 0
        elif len(words) == len(theirs) and None not in (counts := list(map(_slips, words, theirs))):
            slips[name] = sum(filter(None, counts))
    return _least(slips)


def shortened_names(typed: str, known: Iterable[str]) -> list[str]:
    """Returns the shortest known names that have all the words of `typed` in order, as `optimizer.lr` has `lr`."""
    words, lengths = _words(typed), {}
    for name in known if words else ():
        remaining = iter(theirs := _words(name))
        if all(word in remaining for word in words):
            lengths[name] = len(theirs)
    return _least(lengths)


def _least(costs: Mapping[str, int]) -> list[str]:
    lowest = min(costs.values(), default=0)
    return [name for name, cost in costs.items() if cost == lowest]


def _words(name: str) -> list[str]:
    return re.findall(r"[^\s._-]+", name.lower())


def _slips(typed: str, word: str) -> int | None:
    """Returns how many slips turn `word` into `typed`, or None if `typed` is more likely to be another word."""
    if typed == word:
        return 0
    shorter, longer = sorted((typed, word), key=len)
    if _digits(typed) not in ([], _digits(word)):  # mxfp4 is not mxfp8, nor mi250x mi350x
        return None
    if len(longer) < 5 and typed[0] != word[0] and typed[:2] != word[1::-1]:  # ppo is not dpo, nor gpu cpu
        return None
    if _within_edits(typed, word, 1):
        return 1
    is_abbreviated = len(shorter) >= 3 and longer.startswith(shorter)  # optim, or seq_length
    return 2 if is_abbreviated or (len(shorter) >= 7 and _within_edits(typed, word, 2)) else None


def _digits(word: str) -> list[str]:
    """Returns the word's digits in a form that swapping or doubling one does not change."""
    return sorted(re.findall(r"(\d)\1*", word))


def _within_edits(first: str, second: str, edits: int) -> bool:
    """Returns whether so many letters dropped, added, replaced or swapped can turn one text into the other."""
    if abs(len(first) - len(second)) > edits:
        return False
    while first and first[0] == second[:1]:
        first, second = first[1:], second[1:]
    if not (first and second):
        return True
    edited = [(first[1:], second), (first, second[1:]), (first[1:], second[1:])]
    edited += [(first[2:], second[2:])] if first[:2] == second[1::-1] else []
    return edits > 0 and any(_within_edits(*pair, edits - 1) for pair in edited)
