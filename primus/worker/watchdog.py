"""What ends a rank early: a hang, which it reports with a stack trace, or a signal."""

import faulthandler
import os
import signal
import sys
import threading
import time
import traceback
from types import FrameType

from primus.runs.events import RankError, record_error
from primus.runs.folder import RunFolder

SLOW_WORK_SECONDS = 1800
"""The least that is allowed for starting, the first step, and the last save."""
_GRACE_SECONDS = 3
_WAITS_FOR_PEERS = ("torch/distributed/", "torch/autograd/")


class Watchdog:
    def __init__(self, folder: RunFolder, attempt: str, rank: int, seconds: int) -> None:
        self._folder, self._attempt, self._rank, self._seconds = folder, attempt, rank, seconds
        self.expect("starting", slow=True)
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def expect(self, doing: str, *, slow: bool = False) -> None:
        """Says what the rank does next, and starts the clock for it."""
        allowed = max(self._seconds, SLOW_WORK_SECONDS) if slow else self._seconds
        self._expected = doing, allowed, time.monotonic() + allowed
        # For a hang that holds the interpreter's lock, which no Python thread outlives.
        faulthandler.dump_traceback_later(allowed + 5 * _GRACE_SECONDS, exit=True)

    def _watch(self) -> None:
        while time.monotonic() < self._expected[2]:
            time.sleep(0.25)
        doing, allowed, _ = self._expected
        faulthandler.dump_traceback()
        stack = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
        waiting = any(part in frame.filename for frame in stack[-3:] for part in _WAITS_FOR_PEERS)
        message = (
            f"{'waited for the other ranks' if waiting else 'hung'} for {allowed} s while {doing}. Each rank's "
            "stack trace is in its log; raise train.timeout_seconds if the work is only slow."
        )
        error = RankError(self._rank, message, "".join(stack.format()[-8:]), is_cause=not waiting)
        record_error(self._folder, self._attempt, error)
        time.sleep(_GRACE_SECONDS)  # so that the other ranks, whose clocks run out too, can write theirs
        os._exit(1)


class Signals:
    """Turns a signal into a flag that is acted on between two steps."""

    def __init__(self) -> None:
        self.received = 0
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._note)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])  # the launcher held it back until now

    def _note(self, number: int, _: FrameType | None) -> None:
        self.received = number
