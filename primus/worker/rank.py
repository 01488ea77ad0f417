"""One rank as its task sees it: its config, folder and peers, its signals and watchdog, and its link to the user."""

import faulthandler
import gc
import os
import signal
import sys
import threading
import time
import traceback
from dataclasses import dataclass
from functools import cached_property
from types import FrameType
from typing import TYPE_CHECKING, Any, TypeVar

from primus.config.schema import RunConfig
from primus.data.rank_group import RankGroup
from primus.errors import Stopped
from primus.plugins import backend_of
from primus.runs.events import Level, RankError, announce, record_error, report_progress
from primus.runs.folder import RunFolder
from primus.runs.result import read_result, update_result

if TYPE_CHECKING:  # a task names this class, and the launching side loads tasks
    from primus.worker.monitor.recorder import Recorder
    from primus.worker.world import World

T = TypeVar("T")
_REPORT_SECONDS = 0.5
SLOW_WORK_SECONDS = 1800
"""The least that is allowed for starting, the first step, and the last save."""
_GRACE_SECONDS = 3
_WAITS_FOR_PEERS = ("torch/distributed/", "torch/autograd/")


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or "out of memory" in str(error) or "can't allocate memory" in str(error)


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

    received = 0

    def __init__(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._note)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])  # the launcher held it back until now

    def _note(self, number: int, _: FrameType | None) -> None:
        Signals.received = number


@dataclass
class Rank:
    config: RunConfig
    """The start-up trials replace it by one that names the kernels chosen, and leaves out any fast path that failed."""
    folder: RunFolder
    world: "World"
    signals: Signals
    watchdog: Watchdog

    @cached_property
    def recorder(self) -> "Recorder":
        from primus.worker.monitor.recorder import Recorder

        return Recorder(self.config, self.folder, self.world)

    @property
    def is_asked_to_stop(self) -> bool:
        """This rank's own view. The ranks must agree on it before they act."""
        return bool(self.signals.received) or (self.world.rank == 0 and self.folder.stop_file.exists())

    def say(self, message: str, level: Level = "info") -> None:
        """Tells the user once, however many ranks call it."""
        if self.world.rank == 0:
            announce(self.folder, message, level)

    def update_result(self, **fields: Any) -> None:
        if self.world.rank == 0:
            update_result(self.folder, **fields)

    def note(self, warning: str) -> None:
        """Tells the user now, and again with the run's result. It has no full stop."""
        self.say(f"{warning}.", "warning")
        if self.world.rank == 0:
            update_result(self.folder, notes=[*read_result(self.folder).notes, warning])

    def group(self, *, stoppable: bool = True, slow: bool = True) -> RankGroup:
        """For long work that is not a step. If stoppable, a request to stop ends it at its next report of progress."""
        return _RankGroup(self, stoppable, slow)

    def encode(self) -> None:
        """Has a backend whose model works on latents fill their cache."""
        backend_of(self.config).encode(self.config, self.world.device, self.group())
        self.world.forget_peak_memory()


class _RankGroup:
    def __init__(self, own: Rank, stoppable: bool, slow: bool) -> None:
        self._own, self._stoppable, self._slow = own, stoppable, slow
        self.rank, self.size = own.world.rank, own.world.size
        self._reported = 0.0

    def gather(self, value: T) -> list[T]:
        return self._own.world.gather(value)

    def progress(self, doing: str, done: int, total: int) -> None:
        self._own.watchdog.expect(doing, slow=self._slow)
        gc.collect(0)  # automatic collection is off in a training run, and decoded frames are held in cycles
        if self.rank == 0 and (done == total or time.monotonic() - self._reported > _REPORT_SECONDS):
            self._reported = time.monotonic()
            report_progress(self._own.folder, doing, done, total)
        if self._stoppable and self._own.world.highest(self._own.is_asked_to_stop)[0]:
            raise Stopped(f"while {doing}, at {done:,} of {total:,}")

    def say(self, message: str, *, warning: bool = False) -> None:
        self._own.say(message, "warning" if warning else "info")
