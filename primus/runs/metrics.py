"""Reads `metrics.jsonl`, which has a line for each step, and sums it up in one pass with little memory."""

import statistics
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from primus.io.files import Record, records, records_from_end
from primus.runs.folder import RunFolder

WARMUP_STEPS = 3
"""The number of steps after each start that the speed leaves out. They compile, tune and fill caches."""
CURVE_POINTS = 1000
_TRAINED_SPEED = "trained_tokens_per_second_per_device"
_OF_THE_LAST_STEP = ("tokens", "reward_margin", "reward_accuracy", "expert_load_max", "experts_idle")
_PROGRESS = {"step", "loss"}
_MEASURES = _PROGRESS | {"step_seconds", "peak_memory_gib"}


def steps_of(folder: RunFolder) -> Iterator[Record]:
    return (line for line in records(folder.metrics_file) if line.keys() >= _MEASURES)


def steps_from_end(folder: RunFolder) -> Iterator[Record]:
    return (line for line in records_from_end(folder.metrics_file) if line.keys() >= _PROGRESS)


def far_above(loss: float) -> float:
    """Returns a loss that a run which once had `loss` reaches only by diverging."""
    return loss + abs(loss) + 1


def source_metrics(sources: dict[str, dict[str, float]]) -> dict[str, float]:
    """Returns each source's figures as `source_tokens/NAME` and `source_epochs/NAME`.

    Dashboards group metrics by what stands before the slash.
    """
    return {f"source_{figure}/{name}": value for name, figures in sources.items() for figure, value in figures.items()}


def sources_in(line: Record) -> dict[str, dict[str, float]]:
    """Returns each source's figures from a line of metrics. It is the reverse of `source_metrics`."""
    names = [key.partition("/")[2] for key in line if key.startswith("source_tokens/")]
    return {name: {figure: line[f"source_{figure}/{name}"] for figure in ("tokens", "epochs")} for name in names}


class Curve:
    """Evenly spaced lines of a run of any length, starting with its first. It keeps no more than a chart can show."""

    def __init__(self) -> None:
        self.lines: list[Record] = []
        self._stride, self._seen = 1, 0

    def add(self, line: Record) -> None:
        if self._seen % self._stride == 0:
            self.lines.append(line)
            if len(self.lines) > CURVE_POINTS:
                self.lines, self._stride = self.lines[::2], 2 * self._stride
        self._seen += 1


@dataclass
class Start:
    """The timings of the steps since the run last started.

    Earlier steps may have had another layout, and so say nothing of the run's speed now.
    """

    attempt: str | None
    speed_key: str
    steps: int = 0
    peak_memory_gib: float = 0.0
    waiting_shares: list[float] = field(default_factory=list)
    """The fraction of each traced step that was spent on communication.

    A trace slows its step, so traced steps are left out of `timings`.
    """
    traced_early: list[int] = field(default_factory=list)
    """The numbers of the warm-up steps that were traced."""
    timings: "array[float]" = field(default_factory=lambda: array("d"))
    """Six numbers for each step that was not traced, in the order that `timed` lists."""

    def add(self, line: Record) -> None:
        self.steps += 1
        if line["peak_memory_gib"] > self.peak_memory_gib:
            self.peak_memory_gib = line["peak_memory_gib"]
        if "communication_seconds" in line:
            self.waiting_shares.append(line["communication_seconds"] / line["step_seconds"])
            if self.steps <= WARMUP_STEPS:
                self.traced_early.append(self.steps)
            return
        get = line.get
        pauses = get("data_seconds", 0), get("checkpoint_seconds", 0)
        speeds = get(self.speed_key, 0), get(_TRAINED_SPEED, 0)
        self.timings.extend(
            (*speeds, get("flops_per_sample") or get("flops_per_token", 0), line["step_seconds"], *pauses)
        )

    def timed(self, name: str) -> "array[float]":
        """Returns one of the six figures for each timed step after the warm-up."""
        names = ("speed", "trained_speed", "flops", "step", "data", "checkpoint")
        warmup = min(WARMUP_STEPS, self.steps // 2) or 1
        skipped = warmup - sum(number <= warmup for number in self.traced_early)
        return self.timings[skipped * len(names) + names.index(name) :: len(names)]

    def split(self) -> dict[str, float | None]:
        """Returns the mean seconds that rank 0 spent on each part of a step.

        Without a trace, communication is unknown and counts as compute.
        """
        step, data, checkpoint = (statistics.fmean(self.timed(name)) for name in ("step", "data", "checkpoint"))
        waiting = (step - data) * statistics.median(self.waiting_shares) if self.waiting_shares else None
        compute = step - data - (waiting or 0)
        return {"data": data, "compute": compute, "communication": waiting, "checkpoint": checkpoint}

    def figures(self, flops_per_token: int | None, peak_tflops: float | None) -> dict[str, Any]:
        """Returns the speed and memory fields of `result.json`."""
        if not (speeds := self.timed("speed")):
            return {"peak_memory_gib": self.peak_memory_gib, "step_split": None}
        # A video step's cost depends on its bucket, and a chat step's on its conversations' lengths.
        costs = zip(speeds, self.timed("flops"), strict=True)
        tflops = statistics.median(speed * (flops or flops_per_token or 0) for speed, flops in costs) / 1e12 or None
        low, median, high = statistics.quantiles(speeds, method="inclusive") if len(speeds) > 1 else speeds * 3
        spread = {"min": min(speeds), "p25": low, "p75": high, "max": max(speeds), "steps": len(speeds)}
        return {
            "peak_memory_gib": self.peak_memory_gib,
            "step_split": self.split(),
            self.speed_key: median,
            f"{self.speed_key}_spread": spread,
            _TRAINED_SPEED: statistics.median(self.timed("trained_speed")) or None,
            "step_seconds": statistics.median(self.timed("step")),
            "tflops_per_device": tflops,
            "mfu": tflops / peak_tflops if tflops and peak_tflops else None,
        }


class History:
    """The summary of a run's steps that its result and its charts need."""

    def __init__(self, lines: Iterable[Record]) -> None:
        self.losses, self.evaluations = Curve(), Curve()
        self.last: Record = {}
        self.last_evaluated: Record = {}
        self.latest: Start | None = None
        for line in lines:
            if self.latest is None or line.get("attempt") != self.latest.attempt:
                unit = "samples" if "samples_per_second_per_device" in line else "tokens"
                self.latest = Start(line.get("attempt"), f"{unit}_per_second_per_device")
            self.latest.add(line)
            self.losses.add(line)
            if "eval_loss" in line:
                self.evaluations.add(line)
                self.last_evaluated = line
            self.last = line

    def figures(self, flops_per_token: int | None, peak_tflops: float | None) -> dict[str, Any]:
        """Returns the fields of `result.json` that come from the run's steps."""
        if self.latest is None:
            return {"steps_done": 0}
        first = self.losses.lines[0]
        return {
            "steps_done": self.last["step"],
            "first_loss": first["loss"],
            "final_loss": self.last["loss"],
            "eval_loss": self.last_evaluated.get("eval_loss"),
            "eval_perplexity": self.last_evaluated.get("eval_perplexity"),
            "sources": sources_in(self.last),
            **{name: self.last.get(name) for name in _OF_THE_LAST_STEP},
            **self.latest.figures(flops_per_token, peak_tflops),
        }
