"""Calls the hooks of a run's callbacks on one rank."""

from __future__ import annotations

import copy
import math
import sys
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal

from torch import Tensor
from torch.distributed.tensor import DTensor

from primus.callbacks import Callback, RunContext, Tracker, callbacks_of
from primus.callbacks.background import TrackerThread, finish_all
from primus.config.schema import RunConfig
from primus.config.secrets import with_secrets_hidden
from primus.data.rank_group import RankGroup
from primus.errors import RunFailure, Stopped
from primus.runs.events import announce
from primus.runs.folder import RunFolder
from primus.runs.result import Result, read_result
from primus.training.engine import Engine
from primus.training.tensors import gathered
from primus.worker.world import World

Hook = Literal["on_start", "on_metrics", "on_samples", "on_rollback"]


class Callbacks:
    """A run's callbacks on one rank. It calls ordinary callbacks at once, and queues calls for rank 0's trackers."""

    def __init__(self, config: RunConfig, folder: RunFolder, world: World) -> None:
        self._config, self._folder, self._world = config, folder, world
        self._ordinary: list[Callback] = []
        self._trackers: list[TrackerThread] = []
        self._run_id = ""

    def start(self, steps_done: int) -> None:
        """Makes this start's instances, and calls their `on_start`. All ranks call it together."""
        if not (callbacks := [type(each)() for each in callbacks_of(self._config)]):
            return
        self._run_id = self._world.gather(read_result(self._folder).run_id if self._world.rank == 0 else "")[0]
        self._ordinary = [each for each in callbacks if not isinstance(each, Tracker)]
        if self._world.rank == 0:
            trackers = (each for each in callbacks if isinstance(each, Tracker))
            self._trackers = [TrackerThread(each, self._warn, self._folder.log_file(0)) for each in trackers]
        for tracker in self._trackers:
            tracker.load_imports()
        for tracker in self._trackers:
            tracker.start()
        self.call("on_start", steps_done)

    def call(self, hook: Hook, step: int, *arguments: Any) -> None:
        """Calls that hook of every callback, with a `RunContext` for that step and a copy of the arguments."""
        for tracker in self._trackers:
            tracker.call(hook, self._context(step), *map(copy.copy, arguments))
        for callback in self._ordinary:
            _call(callback, hook, self._context(step), *map(copy.copy, arguments))

    def checkpoint_saved(self, step: int, path: Path) -> None:
        """Calls `on_checkpoint`. The checkpoint is not pruned while a tracker's hook has it."""
        for tracker in self._trackers:
            tracker.call_with_checkpoint(self._context(step), path)
        for callback in self._ordinary:
            _call(callback, "on_checkpoint", self._context(step), path)

    def before_step(self, step: int, engine: Engine, ranks: RankGroup) -> StepInProgress:
        """Calls `before_step`, and returns the step's context, which `after_step` takes."""
        context = StepInProgress(self._config, self._folder, step, ranks, engine)
        for callback in self._ordinary:
            _call(callback, "before_step", context)
        return context

    def after_step(self, context: StepInProgress, metrics: Mapping[str, Any]) -> dict[str, Any]:
        """Calls `after_step`, and returns the step's metrics with those that the callbacks have added."""
        for callback in self._ordinary:
            _call(callback, "after_step", context, MappingProxyType({**metrics, **context.added}))
        if taken := sorted(context.added.keys() & metrics.keys()):
            raise RunFailure(f"a callback added the metric {taken[0]}, which the run already has. Rename it.")
        return {**metrics, **context.added}

    def end(self, result: Result) -> None:
        """Calls `on_end` of the ordinary callbacks."""
        for callback in self._ordinary:
            _call(callback, "on_end", self._context(result.steps_done), result)

    def finish_trackers(self, result: Result) -> None:
        """Queues `on_end` for the trackers, and waits a limited time for them."""
        for tracker in self._trackers:
            tracker.call("on_end", self._context(result.steps_done), result)
        finish_all(self._trackers)

    def _context(self, step: int) -> RunContext:
        return RunContext(self._config, self._folder.path, self._run_id, step, self._world.rank, self._warn)

    def _warn(self, message: str) -> None:
        if self._world.rank == 0:
            announce(self._folder, with_secrets_hidden(message), "warning")


@dataclass(frozen=True)
class StepInProgress:
    """The `StepContext` of one step."""

    config: RunConfig
    _folder: RunFolder
    step: int
    ranks: RankGroup
    _engine: Engine
    added: dict[str, float] = field(default_factory=dict)

    @property
    def folder(self) -> Path:
        return self._folder.path

    def parameters(self) -> dict[str, Tensor]:
        return dict(self._engine.trained_parameters())

    def whole(self, tensor: Tensor) -> Tensor:
        return gathered(tensor.detach())

    def add_metric(self, name: str, value: float | Tensor) -> None:
        if isinstance(value, DTensor):  # to gather it here would hang a callback that adds metrics on rank 0 alone
            raise TypeError(f"the metric {name} is sharded. Pass it through context.whole, on every rank")
        if not math.isfinite(number := float(value.detach() if isinstance(value, Tensor) else value)):
            raise ValueError(f"the metric {name} is {number}, and metrics.jsonl takes only finite numbers")
        self.added[name] = number


def _call(callback: Callback, hook: str, *arguments: Any) -> None:
    try:
        getattr(callback, hook)(*arguments)
    except Stopped:
        raise
    except Exception as error:
        sys.stderr.write(with_secrets_hidden(traceback.format_exc()))
        cause = with_secrets_hidden(f"{type(error).__name__}: {error}").partition("\n")[0].rstrip(". ")
        raise RunFailure(
            f"the callback {callback.name} failed in {hook}: {cause}. The rank's log has the traceback. "
            "Mend the callback, or leave it out of callbacks."
        ) from None
