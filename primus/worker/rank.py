"""A rank's link to the other ranks and to the user, for long work that is not a training step."""

import gc
import time
from typing import TypeVar

from primus.errors import Stopped
from primus.runs.events import announce, report_progress
from primus.runs.folder import RunFolder
from primus.worker.watchdog import Signals, Watchdog
from primus.worker.world import World

T = TypeVar("T")
_REPORT_SECONDS = 0.5


class RankShare:
    def __init__(self, folder: RunFolder, world: World, watchdog: Watchdog, signals: Signals | None = None) -> None:
        """With `signals`, a request to stop ends the work at its next report of progress."""
        self._folder, self._world, self._watchdog, self._signals = folder, world, watchdog, signals
        self.rank, self.size = world.rank, world.size
        self._reported = 0.0

    def gather(self, value: T) -> list[T]:
        return self._world.gather(value)

    def progress(self, doing: str, done: int, total: int) -> None:
        self._watchdog.expect(doing, slow=True)
        gc.collect(0)  # automatic collection is off in a training run, and decoded frames are held in cycles
        if self.rank == 0 and (done == total or time.monotonic() - self._reported > _REPORT_SECONDS):
            self._reported = time.monotonic()
            report_progress(self._folder, doing, done, total)
        if self._signals:
            asked = self._signals.received or (self.rank == 0 and self._folder.stop_file.exists())
            if self._world.highest(asked)[0]:
                raise Stopped(f"while {doing}, at {done:,} of {total:,}")

    def say(self, message: str, *, warning: bool = False) -> None:
        if self.rank == 0:
            announce(self._folder, message, "warning" if warning else "info")
