"""Reports a rank that stalls, and ends one that hangs. It tells a rank that is stuck from one that waits for it."""

import contextlib
import faulthandler
import math
import os
import re
import sys
import threading
import time
import traceback
from typing import NamedTuple

from primus.hardware.host import node_name
from primus.runs.events import RankError, announce, record_error
from primus.runs.folder import RunFolder

SLOW_WORK_SECONDS = 1800
"""The least time that is allowed for slow work, such as starting, the first step, or a save."""
STALL_SECONDS = 60
"""A step is reported as stalled once it has taken this long, and twice as long as any step before it."""
_GRACE_SECONDS = 3
_COLLECTIVE_CODE = ("torch/distributed/", "torch/autograd/")
_HOST_WAIT = re.compile(r"\.(item|tolist|cpu)\(\)|synchronize\(")


class _Work(NamedTuple):
    """What a rank is doing, with the seconds after which it counts as stalled and as hung."""

    doing: str
    is_slow: bool
    started: float
    stall_seconds: float
    allowed_seconds: int


class Watchdog:
    """A thread that warns when the work last named by `expect` stalls, and ends the process when it has hung."""

    def __init__(self, folder: RunFolder, attempt: str, rank: int, seconds: int) -> None:
        self._folder, self._attempt, self._rank, self._seconds = folder, attempt, rank, seconds
        self.created_at = time.time()
        self._longest: dict[bool, float] = {}
        """The seconds of the longest finished work, by whether it was slow work."""
        self._work = _Work("starting", True, time.monotonic(), math.inf, SLOW_WORK_SECONDS)
        self.expect("starting", slow=True)
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def expect(self, doing: str, *, slow: bool = False) -> None:
        """Says what the rank does next, and starts the clock for it."""
        now, finished = time.monotonic(), self._work
        self._longest[finished.is_slow] = max(self._longest.get(finished.is_slow, 0), now - finished.started)
        allowed = max(self._seconds, SLOW_WORK_SECONDS) if slow else self._seconds
        longest = self._longest.get(False, self._longest[True])  # before the second step, the first is the only guide
        stall_seconds = math.inf if slow else max(min(STALL_SECONDS, allowed / 2), 2 * longest)
        self._work = _Work(doing, slow, now, stall_seconds, allowed)
        # A hang that holds the interpreter's lock stops the watchdog's thread too. faulthandler's needs no lock.
        faulthandler.dump_traceback_later(allowed + 5 * _GRACE_SECONDS, exit=True)

    def _watch(self) -> None:
        reported = None
        while (seconds := time.monotonic() - (work := self._work).started) < work.allowed_seconds:
            if seconds > work.stall_seconds and work is not reported:
                reported = work
                threading.Thread(target=self._report_stall, args=[work], name="stall", daemon=True).start()
            time.sleep(0.25)
        stack = _dump_stacks()
        awaited = waits_for(stack)
        message = (
            f"{f'waited for {awaited}' if awaited else 'hung'} for {work.allowed_seconds} s while {work.doing}. "
            f"{self._where_stacks_are()}; raise train.timeout_seconds if the work is only slow."
        )
        error = RankError(self._rank, message, "".join(stack.format()[-8:]), is_cause=not awaited)
        record_error(self._folder, self._attempt, error)
        time.sleep(_GRACE_SECONDS)  # so that the other ranks, whose clocks run out too, can record their errors
        os._exit(1)

    def _report_stall(self, work: _Work) -> None:
        """Writes this rank's stacks to its log. The first rank to get here also warns the user, and the run goes on.

        It has a thread of its own, so that a stalled file system cannot keep the watchdog from ending the rank.
        """
        stack = _dump_stacks()
        if awaited := waits_for(stack):
            time.sleep(_GRACE_SECONDS)  # so that a rank that is stuck, if there is one, is the one that speaks
        frame, attempt_dir = stack[-1], self._folder.attempt_dir(self._attempt)
        state = f"waiting for {awaited}" if awaited else f"in {frame.name} ({frame.filename}, line {frame.lineno})"
        with contextlib.suppress(OSError):  # the marker exists if another rank has spoken
            attempt_dir.mkdir(parents=True, exist_ok=True)
            (attempt_dir / f"stalled-{'-'.join(re.findall(r'[a-z0-9]+', work.doing))[:100]}").touch(exist_ok=False)
            warning = (
                f"No progress for {work.stall_seconds:.0f} s while {work.doing}: rank {self._rank} on {node_name()} is "
                f"{state.rstrip(',')}. {self._where_stacks_are()}. The run fails after {work.allowed_seconds} s."
            )
            announce(self._folder, warning, "warning")

    def _where_stacks_are(self) -> str:
        log = self._folder.log_file(self._rank).relative_to(self._folder.path)
        return f"Its stack trace is in {log}, and the other ranks' are beside it"


def _dump_stacks() -> traceback.StackSummary:
    """Writes the stack of every thread to the rank's log, and returns the main thread's."""
    faulthandler.dump_traceback()
    return traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])


def waits_for(stack: traceback.StackSummary) -> str | None:
    """Returns what a thread with this stack is waiting for, or None if it is stuck in work of its own.

    A GPU's collectives return at once. A rank whose peer hangs then blocks later, where it reads a result.
    """
    if any(part in frame.filename for frame in stack[-3:] for part in _COLLECTIVE_CODE):
        return "the other ranks"
    return "its GPU, or for another rank's," if _HOST_WAIT.search(stack[-1].line or "") else None
