"""One rank as its task sees it: its config, its folder, its peers, and its link to the user."""

import gc
import time
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from primus.config.schema import RunConfig
from primus.data.rank_group import RankGroup
from primus.errors import Stopped
from primus.plugins import backend_of
from primus.runs.events import Level, announce, report_progress
from primus.runs.folder import RunFolder
from primus.runs.result import read_result, update_result
from primus.worker.signals import Signals
from primus.worker.watchdog import Watchdog

if TYPE_CHECKING:  # these import torch, and the launching side loads this module with the tasks
    from primus.worker.monitor.recorder import Recorder
    from primus.worker.world import World

T = TypeVar("T")
_REPORT_SECONDS = 0.5


@dataclass
class Rank:
    """What `Task.run` gets on each rank."""

    config: RunConfig
    """The run's config. Kernel selection writes its choices into it, and start-up checks turn off what fails them."""
    folder: RunFolder
    world: "World"
    signals: Signals
    watchdog: Watchdog
    is_quiet: bool = False
    """True while the rank only times a contender. The run's own start then repeats what there is to say."""
    has_timed: bool = False
    """True once it has timed a contender, and so exits without ending the run."""

    @cached_property
    def recorder(self) -> "Recorder":
        from primus.worker.monitor.recorder import Recorder

        return Recorder(self.config, self.folder, self.world)

    @property
    def is_asked_to_stop(self) -> bool:
        """Whether this rank has seen a request to stop. The ranks must agree on that before they act."""
        return bool(self.signals.received) or (self.world.rank == 0 and self.folder.stop_file.exists())

    def say(self, message: str, level: Level = "info") -> None:
        """Shows the user rank 0's message. On any other rank it does nothing."""
        if self.world.rank == 0 and self.is_quiet:
            print(message, flush=True)
        elif self.world.rank == 0:
            announce(self.folder, message, level)

    def update_result(self, **fields: Any) -> None:
        if self.world.rank == 0:
            update_result(self.folder, **fields)

    def note(self, warning: str) -> None:
        """Shows a warning now, and again with the run's result. Give it without a full stop."""
        self.say(f"{warning}.", "warning")
        if self.world.rank == 0:
            update_result(self.folder, notes=[*read_result(self.folder).notes, warning])

    def group(self, *, stoppable: bool = True, slow: bool = True) -> RankGroup:
        """Returns the ranks as a group for long work that is not a step.

        If `stoppable`, a request to stop raises `Stopped` at the next report of progress.
        """
        return _RankGroup(self, stoppable, slow)

    def encode(self) -> None:
        """Fills the cache of latents, if the model works on latents."""
        backend_of(self.config).load(self.config)
        backend_of(self.config).encode(self.config, self.world.device, self.group())
        self.world.forget_peak_memory()


class _RankGroup:
    def __init__(self, rank: Rank, stoppable: bool, slow: bool) -> None:
        self._member, self._stoppable, self._slow = rank, stoppable, slow
        self.rank, self.size = rank.world.rank, rank.world.size
        self._reported_at = 0.0

    def gather(self, value: T) -> list[T]:
        return self._member.world.gather(value)

    def progress(self, doing: str, done: int, total: int) -> None:
        self._member.watchdog.expect(doing, slow=self._slow)
        gc.collect(0)  # automatic collection is off in a training run, and decoded frames are held in cycles
        if self.rank == 0 and (done == total or time.monotonic() - self._reported_at > _REPORT_SECONDS):
            self._reported_at = time.monotonic()
            report_progress(self._member.folder, doing, done, total)
        if self._stoppable and self._member.world.highest(self._member.is_asked_to_stop)[0]:
            raise Stopped(f"while {doing}, at {done:,} of {total:,}")

    def say(self, message: str, *, warning: bool = False) -> None:
        self._member.say(message, "warning" if warning else "info")
