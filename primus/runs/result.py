"""`result.json`: a run's status, and its figures as far as it has come."""

import dataclasses
import json
import statistics
import time
from dataclasses import dataclass, field
from typing import Any, Literal

from primus.config.schema import RunConfig
from primus.errors import Refusal
from primus.runs.files import read_lines, write_json
from primus.runs.folder import RunFolder

FORMAT_VERSION = 1
WARMUP_STEPS = 3
"""Steps after each start that are left out of the speed: they compile, tune and fill caches."""

Status = Literal["submitted", "running", "completed", "stopped", "failed", "skipped"]


@dataclass(frozen=True)
class Result:
    format_version: int = FORMAT_VERSION
    status: Status = "submitted"
    reason: str | None = None
    name: str = ""
    run_id: str = ""
    run_dir: str = ""
    steps_done: int = 0
    steps: int = 0
    first_loss: float | None = None
    final_loss: float | None = None
    eval_loss: float | None = None
    eval_perplexity: float | None = None
    tokens_per_second_per_device: float | None = None
    tokens_per_second_per_device_spread: dict[str, float] | None = None
    samples_per_second_per_device: float | None = None
    samples_per_second_per_device_spread: dict[str, float] | None = None
    step_seconds: float | None = None
    step_split: dict[str, float | None] | None = None
    tflops_per_device: float | None = None
    mfu: float | None = None
    peak_memory_gib: float | None = None
    parameters: int | None = None
    flops_per_token: int | None = None
    even_routing: bool = False
    rehearsal: bool = False
    diagnostics: dict[str, Any] = field(default_factory=dict)
    videos: list[str] = field(default_factory=list)
    plan: dict[str, Any] = field(default_factory=dict)
    kernels: dict[str, Any] = field(default_factory=dict)
    trials: dict[str, Any] = field(default_factory=dict)
    engine: dict[str, Any] = field(default_factory=dict)
    hardware: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    git_commit: str | None = None
    job_id: str | None = None
    requeues: int = 0
    attempt: str | None = None
    started_at: float | None = None
    ended_at: float | None = None

    @property
    def is_final(self) -> bool:
        return self.status not in ("submitted", "running")

    @property
    def speed(self) -> float | None:
        """Per second and device, in the run's own unit."""
        return self.tokens_per_second_per_device or self.samples_per_second_per_device

    @property
    def speed_spread(self) -> dict[str, float] | None:
        return self.tokens_per_second_per_device_spread or self.samples_per_second_per_device_spread

    @property
    def marked_status(self) -> str:
        return self.status + " (rehearsal)" * self.rehearsal


def read_result(folder: RunFolder) -> Result:
    try:
        document = json.loads(folder.result_file.read_bytes())
        version = int(document["format_version"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise Refusal(f"Cannot read {folder.result_file} as a Primus result: {error}.") from None
    if version > FORMAT_VERSION:
        raise Refusal(f"{folder.path} has format version {version}, from a newer Primus. Upgrade to open it.")
    return Result(**{each.name: document[each.name] for each in dataclasses.fields(Result) if each.name in document})


def write_result(folder: RunFolder, result: Result) -> Result:
    write_json(folder.result_file, dataclasses.asdict(result))
    return result


def update_result(folder: RunFolder, **changes: Any) -> Result:
    return write_result(folder, dataclasses.replace(read_result(folder), **changes))


def conclude(folder: RunFolder, status: Status, reason: str | None = None) -> Result:
    result = with_figures(read_result(folder), folder.read_config(), read_lines(folder.metrics_file))
    return write_result(folder, dataclasses.replace(result, status=status, reason=reason, ended_at=time.time()))


def with_figures(result: Result, config: RunConfig, metrics: list[dict[str, Any]]) -> Result:
    if not metrics:
        return dataclasses.replace(result, steps_done=0)
    evaluated: dict[str, Any] = next((line for line in reversed(metrics) if "eval_loss" in line), {})
    # After a resume on another layout, only the latest start says how fast this one is.
    latest = [line for line in metrics if line.get("attempt") == metrics[-1].get("attempt")]
    result = dataclasses.replace(
        result,
        steps_done=metrics[-1]["step"],
        first_loss=metrics[0]["loss"],
        final_loss=metrics[-1]["loss"],
        eval_loss=evaluated.get("eval_loss"),
        eval_perplexity=evaluated.get("eval_perplexity"),
        peak_memory_gib=max(line["peak_memory_gib"] for line in latest),
    )
    timed = [line for line in latest[min(WARMUP_STEPS, len(latest) // 2) or 1 :] if not _is_profiled(line)]
    result = dataclasses.replace(result, step_split=_split(timed, list(filter(_is_profiled, latest))))
    return _with_speed(result, config, timed)


def _is_profiled(line: dict[str, Any]) -> bool:
    return "communication_seconds" in line


def _split(timed: list[dict[str, Any]], profiled: list[dict[str, Any]]) -> dict[str, float | None] | None:
    """Rank 0's mean seconds in a step. With no trace, communication is unknown and counts as compute."""
    if not timed:
        return None
    step, data, checkpoint = (
        statistics.fmean(line.get(f"{name}_seconds", 0) for line in timed) for name in ("step", "data", "checkpoint")
    )
    shares = [line["communication_seconds"] / line["step_seconds"] for line in profiled]
    waiting = (step - data) * statistics.median(shares) if shares else None
    return {"data": data, "compute": step - data - (waiting or 0), "communication": waiting, "checkpoint": checkpoint}


def _with_speed(result: Result, config: RunConfig, timed: list[dict[str, Any]]) -> Result:
    if not timed:
        return result
    key = f"{config.unit}_per_second_per_device"
    speeds = sorted(line[key] for line in timed)
    low, median, high = statistics.quantiles(speeds, method="inclusive") if len(speeds) > 1 else speeds * 3
    spread = {"min": speeds[0], "p25": low, "p75": high, "max": speeds[-1], "steps": len(speeds)}
    speed: dict[str, Any] = {key: median, f"{key}_spread": spread}
    # A video step's cost depends on its bucket.
    flops = statistics.median(line[key] * line.get("flops_per_sample", result.flops_per_token or 0) for line in timed)
    tflops, peak = flops / 1e12 or None, config.hw.bf16_tflops
    return dataclasses.replace(
        result,
        **speed,
        step_seconds=statistics.median(line["step_seconds"] for line in timed),
        tflops_per_device=tflops,
        mfu=tflops / peak if tflops and peak else None,
    )
