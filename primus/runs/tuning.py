"""The `tuning` field of `result.json`: the settings that a run timed, and those that it backed off from."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter

from primus.runs.folder import RunFolder
from primus.runs.result import Result, update_result

Settings = dict[str, Any]
"""Values of the keys that Primus may choose, by their dotted names."""
Outcome = Literal["waiting", "timed", "out of memory", "failed", "over budget", "skipped"]

TIMED_STATUS = 75
"""The exit status of a rank that has timed a contender, and is to be started again."""


@dataclass(frozen=True)
class Timing:
    """One contender's settings, and what timing them showed."""

    settings: Settings
    outcome: Outcome = "waiting"
    step_seconds: list[float] = field(default_factory=list)
    """The slowest rank's time for each timed step."""
    hosts: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class BackOff:
    """One change to leaner settings, after a rank ran out of memory."""

    before: Settings
    after: Settings
    step: int
    """The first step that was taken with the leaner settings."""
    reason: str
    layout: str
    """The GPUs and the layout, on which alone `before` is known to be too large."""
    start: str
    """The start of the run in which it happened. A requeue or a resume is another start."""
    lost_steps: int = 0
    """The steps that had been taken since the newest checkpoint, and so are taken again."""


@dataclass(frozen=True)
class Tuning:
    given: list[str] = field(default_factory=list)
    """The keys that the user set at any start of the run."""
    job: str = ""
    """The name under which later jobs find this run's settings in the user's cache."""
    timings: list[Timing] = field(default_factory=list)
    """The contenders. The first has the planner's settings."""
    timing_seconds: float = 0.0
    """The time that the timing has cost, with its start-ups and compilation."""
    winner: Settings | None = None
    back_offs: list[BackOff] = field(default_factory=list)

    @property
    def next_to_time(self) -> Timing | None:
        return next((each for each in self.timings if each.outcome == "waiting"), None)


def tuning_of(result: Result) -> Tuning:
    return TypeAdapter(Tuning).validate_python(result.tuning) if result.tuning else Tuning()


def given_at_any_start(result: Result) -> frozenset[str]:
    """Returns the keys that the user set in the run's first command, or in any resume."""
    return frozenset([*result.given, *tuning_of(result).given])


def write_tuning(folder: RunFolder, tuning: Tuning, **changes: Any) -> None:
    update_result(folder, tuning=asdict(tuning), **changes)


def timing_file(folder: RunFolder, attempt: str) -> Path:
    """Returns the file in which rank 0 reports on the contender that it times.

    The file has `began_at` and `hosts` from the outset, and `outcome` and `step_seconds` once the steps are taken.
    """
    return folder.attempt_dir(attempt) / "timing.json"
