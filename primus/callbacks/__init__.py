"""Callbacks: code that runs at fixed moments of a run. A tracker is a callback that reports to another system.

The launcher imports these modules to check a config, so they import neither torch nor a tracker's library as they load.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, final

from primus.config.absent import absent_feature
from primus.config.convert import shareable, to_flat
from primus.config.schema import Config, RunConfig
from primus.config.schema.launch import listed
from primus.errors import Refusal
from primus.plugins import built_in_names, exists, find

if TYPE_CHECKING:
    from torch import Tensor

    from primus.data.rank_group import RankGroup
    from primus.runs.result import Result
    from primus.training.engine import Samples


@dataclass(frozen=True)
class RunContext:
    """What every hook of a callback is told about the run."""

    config: RunConfig
    folder: Path
    """The run's folder."""
    run_id: str
    """An id that stays the same when the run is resumed."""
    step: int
    """The step that the hook is about."""
    rank: int
    warn: Callable[[str], None]
    """A function that shows the user a warning. Only rank 0's warnings are shown."""

    def settings(self) -> dict[str, Any]:
        """Returns every key of the config by its dotted name, without secrets, for a tracker to record."""
        return to_flat(shareable(self.config))


class StepContext(Protocol):
    """What `before_step` and `after_step` get: the model's parameters, the other ranks, and a way to add metrics."""

    @property
    def config(self) -> RunConfig: ...

    @property
    def folder(self) -> Path:
        """The run's folder."""

    @property
    def step(self) -> int:
        """The number of the step, from 1."""

    @property
    def ranks(self) -> RankGroup:
        """This rank's number, and a way to gather a value from every rank."""

    def parameters(self) -> dict[str, Tensor]:
        """Returns the live parameters that this rank trains, by the backend's names. After a step they have `.grad`.

        A sharded parameter is a DTensor. A pipeline stage has only its own, and a rank of Megatron has plain slices.
        """

    def whole(self, tensor: Tensor) -> Tensor:
        """Returns the whole of a parameter, a gradient, or something computed from one, such as its norm.

        For a DTensor this is a collective, so every rank must call it for the same tensors in the same order.
        """

    def add_metric(self, name: str, value: float | Tensor) -> None:
        """Adds a number to this step's line of `metrics.jsonl`, and so to every tracker. Rank 0's value is recorded.

        A value that is computed from sharded parameters must go through `whole` first.
        """


class Callback:
    """The base class of callbacks. Override the hooks that you need.

    Each rank makes an instance of its own at each start, so a callback may keep state on `self`. That state is not in
    the checkpoints. Training waits for every hook, and a hook that raises fails the run.
    """

    name: str
    variable_prefixes: tuple[str, ...] = ()
    """The shell's variables that a container must be given for it, by their beginnings, such as `"MLFLOW_"`."""
    off_keys: Mapping[str, Any] = {}
    """For a built-in callback that keys switch on, the values of those keys that leave it off."""
    rehearsal_keys: Mapping[str, Any] | None = {}
    """The keys that a rehearsal sets so that it sends nothing anywhere. With None, a rehearsal leaves it out."""

    @property
    def title(self) -> str:
        """The name by which messages refer to it."""
        return self.name

    # Before the launch

    def check(self, config: Config) -> None:
        """Refuses a run that it cannot work in, by raising `Refusal`."""

    def notes(self, config: RunConfig) -> list[str]:
        """Returns sentences for the user to read as the run is launched."""
        return []

    # On every rank

    def on_start(self, context: RunContext) -> None:
        """Runs before the first step. `context.step` is the step that the run resumes from, or 0."""

    def before_step(self, context: StepContext) -> None:
        """Runs before each step. A step that `health.on_spike` passes over is begun again, and has no `after_step`."""

    def after_step(self, context: StepContext, metrics: Mapping[str, Any]) -> None:
        """Runs after each step's update and any evaluation, and before the step is recorded or saved."""

    def on_rollback(self, context: RunContext) -> None:
        """Runs when a spike has sent the run back to the checkpoint of `context.step`. Later steps are taken again."""

    def on_checkpoint(self, context: RunContext, path: Path) -> None:
        """Runs once the checkpoint of `context.step` is whole, in the folder `path`.

        Saving goes on beside training, so the ranks may get here after different steps. Use no collective in it.
        """

    # On rank 0

    def on_metrics(self, context: RunContext, metrics: Mapping[str, Any]) -> None:
        """Takes each step's line of `metrics.jsonl`."""

    def on_samples(self, context: RunContext, samples: Samples) -> None:
        """Takes the answers or the files that `generate.every` or `task=generate` has made."""

    def on_end(self, context: RunContext, result: Result) -> None:
        """Runs when the run has completed, or has stopped in good order. A crash does not get here."""


class Tracker(Callback):
    """A callback that cannot stall or fail training, for sending a run's figures elsewhere.

    Its hooks run on rank 0 only, in order, in a thread of their own, so they may block. A hook that raises causes a
    warning. If `on_start` raises, the tracker gets no more calls. A tracker does not see the model.
    Connect in `on_start` and not in `__init__`, which the launcher runs too, and which is not shielded.
    """

    imports: tuple[str, ...] = ()
    """The modules that its hooks import. The rank loads them first, since imports in two threads can collide."""
    rehearsal_keys: Mapping[str, Any] | None = None

    @final
    def before_step(self, context: StepContext) -> None:
        """Does nothing. Only an ordinary callback is called around a step."""

    @final
    def after_step(self, context: StepContext, metrics: Mapping[str, Any]) -> None:
        """Does nothing. Use `on_metrics` for a step's figures."""

    def on_exit(self, context: RunContext, result: Result) -> None:
        """Runs after the ranks have exited for any reason, in the process that launched them, outside any container.

        It is the one hook that hears of a crash, and of a requeue, whose status is `submitted`. It runs on an instance
        of its own, which has had no other call.
        """


def callbacks_of(config: Config) -> list[Callback]:
    """Returns the run's callbacks: those that `callbacks` lists, in its order, and then those that keys switch on."""
    switched_on = [each.name for each in _built_in() if _differs(config, each.off_keys)]
    return [_named(name) for name in dict.fromkeys([*listed(config.callbacks), *switched_on])]


def keys_without_callbacks(config: Config) -> dict[str, Any]:
    """Returns the keys that turn all of the run's callbacks off."""
    return {"callbacks": ()} | {key: off for each in callbacks_of(config) for key, off in each.off_keys.items()}


def rehearsal_keys(config: Config) -> dict[str, Any]:
    """Returns the keys under which the run's callbacks send nothing anywhere."""
    keys, left_out = dict[str, Any](), set[str]()
    for each in callbacks_of(config):
        keys |= each.off_keys if each.rehearsal_keys is None else each.rehearsal_keys
        left_out |= {each.name} if each.rehearsal_keys is None else set()
    return keys | {"callbacks": tuple(name for name in listed(config.callbacks) if name not in left_out)}


def unrehearsed(config: Config) -> list[str]:
    """Returns a phrase for each callback that a rehearsal leaves out or takes offline."""
    return [
        f"logging to {each.title}" + ("" if each.rehearsal_keys is None else " online")
        for each in callbacks_of(config)
        if each.rehearsal_keys is None or _differs(config, each.rehearsal_keys)
    ]


def variable_prefixes(config: Config) -> tuple[str, ...]:
    """Returns the beginnings of the variables that a container is given for the built-in callbacks and the run's."""
    return tuple({prefix: None for each in (*_built_in(), *callbacks_of(config)) for prefix in each.variable_prefixes})


def _named(name: str) -> Callback:
    if not exists("callbacks", name) and (absent := absent_feature(f"callbacks={name}")):
        raise Refusal(f"There is no callback named {name}.{absent}")
    return find("callbacks", name)


def _built_in() -> list[Callback]:
    return [find("callbacks", name) for name in built_in_names("callbacks")]


def _differs(config: Config, keys: Mapping[str, Any]) -> bool:
    return any(attrgetter(key)(config) != value for key, value in keys.items())
