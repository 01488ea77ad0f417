"""Limits the work that a user's config file can cause, so that a huge or self-referring file is refused in time."""

import contextlib
import gc
import signal
import threading
from collections.abc import Iterator
from pathlib import Path

import yaml

from primus.errors import Refusal

FAST_YAML = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
"""PyYAML's safe loader, in C where PyYAML was built with libyaml."""

MAX_BYTES = 1 << 20
MAX_DEPTH = 20


def check_limits(path: Path, max_values: int) -> None:
    """Refuses a YAML file that is too large or too deeply nested, before any parser builds it.

    An alias counts as all the values that it stands for. Bad syntax is left for the file's reader to explain.
    """
    if path.stat().st_size > MAX_BYTES:
        raise Refusal(f"{path} is over 1 MiB, which is too large for a config file.")
    too_deep = Refusal(f"{path} is nested more than {MAX_DEPTH} deep, which no setting needs. Check its brackets.")
    opened: list[tuple[str | None, int]] = []
    sizes: dict[str | None, int] = {}
    values = 0
    try:
        for event in yaml.parse(path.read_bytes(), FAST_YAML):
            if isinstance(event, yaml.CollectionStartEvent):
                opened.append((event.anchor, values))
                sizes[event.anchor] = max_values  # an alias to a collection that is still open would contain itself
            elif isinstance(event, yaml.CollectionEndEvent):
                anchor, before = opened.pop()
                sizes[anchor] = values - before
            values += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
            if len(opened) > MAX_DEPTH:
                raise too_deep
            if values > max_values:
                raise Refusal(f"{path} holds more than {max_values:,} values, with its aliases expanded. Shorten it.")
    except yaml.YAMLError as error:
        if "nesting depth" in str(error):  # the parser's own limit, which it can meet as it looks ahead
            raise too_deep from None


class _OutOfTime(BaseException):
    """Interrupts work that took too long. It is not an `Exception`, which the interrupted library would catch."""


@contextlib.contextmanager
def within_a_cpu_second(message: str) -> Iterator[None]:
    """Refuses with `message` if the work inside takes more than a second of CPU time.

    It is for work that should take milliseconds, and whose size cannot be told beforehand. Only the main thread can be
    interrupted, so other threads have no limit.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def interrupt(*_: object) -> None:
        raise _OutOfTime

    collects, before = gc.isenabled(), signal.signal(signal.SIGVTALRM, interrupt)
    gc.disable()  # in a large process, one collection can take as long
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 1)
        yield
    except _OutOfTime:
        raise Refusal(message) from None
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
        if collects:
            gc.enable()
