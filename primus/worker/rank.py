"""One rank as its task sees it: its config and folder, its peers, and its link to the user."""

import gc
import time
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from primus.backends import Engine, load_backend
from primus.config.schema import RunConfig
from primus.data import Share
from primus.errors import Stopped
from primus.plugins import task_of
from primus.runs.events import announce, report_progress
from primus.runs.folder import RunFolder
from primus.worker.kernel_cache import TuningCache
from primus.worker.recorder import Recorder
from primus.worker.trials import choose_kernels, prove_fast_paths
from primus.worker.watchdog import Signals, Watchdog
from primus.worker.world import World

T = TypeVar("T")
_REPORT_SECONDS = 0.5


@dataclass
class Rank:
    config: RunConfig
    folder: RunFolder
    world: World
    signals: Signals
    watchdog: Watchdog

    @cached_property
    def recorder(self) -> Recorder:
        return Recorder(self.config, self.folder, self.world)

    @cached_property
    def tuning(self) -> TuningCache:
        return TuningCache(self.config, self.folder, self.world)

    @property
    def is_asked_to_stop(self) -> bool:
        """This rank's own view. The ranks must agree on it before they act."""
        return bool(self.signals.received) or (self.world.rank == 0 and self.folder.stop_file.exists())

    def share(self, *, stoppable: bool = True, slow: bool = True) -> Share:
        """For long work that is not a step. If stoppable, a request to stop ends it at its next report of progress."""
        return _Share(self, stoppable, slow)

    def encode(self) -> None:
        """Has a backend whose model works on latents fill their cache."""
        if encode := getattr(load_backend(self.config), "encode", None):
            encode(self.config, self.world.device, self.share())
            self.world.forget_peak_memory()

    def build_engine(self) -> Engine:
        """`config` then names the kernels that were chosen, and leaves out any fast path that failed its trial."""
        self.config = choose_kernels(self.config, self.folder, self.world)
        if task_of(self.config).trains:
            self.tuning.load()
        self.config = prove_fast_paths(self.config, self.folder, self.world)
        return load_backend(self.config).build(self.config, self.world.device)


class _Share:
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
        if self.rank == 0:
            announce(self._own.folder, message, "warning" if warning else "info")
