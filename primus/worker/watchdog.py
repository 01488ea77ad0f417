"""Ends a rank that hangs, and records what it was doing and whether it was only waiting for others."""

import faulthandler
import os
import re
import sys
import threading
import time
import traceback

from primus.runs.events import RankError, record_error
from primus.runs.folder import RunFolder

SLOW_WORK_SECONDS = 1800
"""The least time that is allowed for slow work, such as starting, the first step, or a save."""
_GRACE_SECONDS = 3
_COLLECTIVE_CODE = ("torch/distributed/", "torch/autograd/")
_HOST_WAIT = re.compile(r"\.(item|tolist|cpu)\(\)|synchronize\(")


class Watchdog:
    """A thread that ends the process when the work last named by `expect` has taken too long."""

    def __init__(self, folder: RunFolder, attempt: str, rank: int, seconds: int) -> None:
        self._folder, self._attempt, self._rank, self._seconds = folder, attempt, rank, seconds
        self.expect("starting", slow=True)
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def expect(self, doing: str, *, slow: bool = False) -> None:
        """Says what the rank does next, and starts the clock for it."""
        allowed = max(self._seconds, SLOW_WORK_SECONDS) if slow else self._seconds
        self._expected = doing, allowed, time.monotonic() + allowed
        # A hang that holds the interpreter's lock stops the watchdog's thread too. faulthandler's needs no lock.
        faulthandler.dump_traceback_later(allowed + 5 * _GRACE_SECONDS, exit=True)

    def _watch(self) -> None:
        while time.monotonic() < self._expected[2]:
            time.sleep(0.25)
        doing, allowed, _ = self._expected
        faulthandler.dump_traceback()
        stack = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
        awaited, log = waits_for(stack), self._folder.log_file(self._rank).relative_to(self._folder.path)
        message = (
            f"{f'waited for {awaited}' if awaited else 'hung'} for {allowed} s while {doing}. Its stack trace is in "
            f"{log}, and the other ranks' are beside it; raise train.timeout_seconds if the work is only slow."
        )
        error = RankError(self._rank, message, "".join(stack.format()[-8:]), is_cause=not awaited)
        record_error(self._folder, self._attempt, error)
        time.sleep(_GRACE_SECONDS)  # so that the other ranks, whose clocks run out too, can record their errors
        os._exit(1)


def waits_for(stack: traceback.StackSummary) -> str | None:
    """Returns what a thread with this stack is waiting for, or None if it is stuck in work of its own.

    A GPU's collectives return at once. A rank whose peer hangs then blocks later, where it reads a result.
    """
    if any(part in frame.filename for frame in stack[-3:] for part in _COLLECTIVE_CODE):
        return "the other ranks"
    return "its GPU, or for another rank's," if _HOST_WAIT.search(stack[-1].line or "") else None
