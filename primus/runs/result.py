"""Reads and writes `result.json`, which holds a run's status and its figures so far."""

import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Literal

from primus.config.schema import Config
from primus.errors import Refusal
from primus.io.files import Record, read_json, write_json
from primus.runs import migrate
from primus.runs.checkpoints import trained_config
from primus.runs.events import read_changes
from primus.runs.folder import RunFolder
from primus.runs.metrics import History, steps_from_end, steps_of
from primus.runs.steps import best_score, diverged_after

REBUILT = "result.json was missing or damaged, and is rebuilt from the run's other files"
ORIGIN_FIELDS = ("run_id", "parameters", "flops_per_token", "started_at")
"""The fields that the run's origin file repeats, since a lost result could not be rebuilt with them otherwise."""

Status = Literal["submitted", "running", "completed", "stopped", "failed", "skipped", "unreadable"]


@dataclass(frozen=True)
class Result:
    """The content of `result.json`."""

    format_version: int = migrate.FORMAT_VERSION
    status: Status = "submitted"
    reason: str | None = None
    notes: list[str] = field(default_factory=list)
    name: str = ""
    run_id: str = ""
    run_dir: str = ""
    steps_done: int = 0
    steps: int = 0
    tokens: int | None = None
    first_loss: float | None = None
    final_loss: float | None = None
    eval_loss: float | None = None
    eval_perplexity: float | None = None
    eval_tokens: int | None = None
    best_step: int | None = None
    best_eval_loss: float | None = None
    healthy_step: int | None = None
    trained_tokens_per_second_per_device: float | None = None
    reward_margin: float | None = None
    reward_accuracy: float | None = None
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
    sources: dict[str, dict[str, float]] = field(default_factory=dict)
    expert_load_max: float | None = None
    experts_idle: float | None = None
    spikes: list[dict[str, Any]] = field(default_factory=list)
    diverged: bool = False
    parent: dict[str, Any] = field(default_factory=dict)
    even_routing: bool = False
    rehearsal: bool = False
    changes: list[dict[str, Any]] = field(default_factory=list)
    diagnostics: dict[str, Any] = field(default_factory=dict)
    measurement: dict[str, Any] = field(default_factory=dict)
    videos: list[str] = field(default_factory=list)
    plan: dict[str, Any] = field(default_factory=dict)
    tuning: dict[str, Any] = field(default_factory=dict)
    kernels: dict[str, Any] = field(default_factory=dict)
    trials: dict[str, Any] = field(default_factory=dict)
    engine: dict[str, Any] = field(default_factory=dict)
    hardware: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    given: list[str] = field(default_factory=list)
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
    def went_wrong(self) -> bool:
        """Returns whether the command that ran the run exits with 1."""
        return self.status in ("failed", "stopped") or self.diverged

    @property
    def speed(self) -> float | None:
        """Returns the tokens or samples per second and device."""
        return self.tokens_per_second_per_device or self.samples_per_second_per_device

    @property
    def speed_spread(self) -> dict[str, float] | None:
        return self.tokens_per_second_per_device_spread or self.samples_per_second_per_device_spread

    @property
    def marked_status(self) -> str:
        """Returns the status, followed by any caveat in brackets."""
        if self.measurement:
            return f"{self.status} (mirrored)"
        if self.diverged:
            return f"{self.status} (diverged)"
        return f"{self.status} (rehearsal)" if self.rehearsal else self.status


def read_result(folder: RunFolder) -> Result:
    """Reads the run's result. If the file is missing or damaged, the result is rebuilt in memory."""
    document = _stored(folder)
    if document is None:
        if not folder.holds_run():
            raise Refusal(f"Cannot read {folder.result_file} as a Primus result, and no run is there to rebuild it.")
        return _rebuilt(folder)
    migrate.require_known_version(document["format_version"], folder.path)
    document = migrate.upgrade_result(document, lambda: readable_config(folder))
    stored = {each.name: document[each.name] for each in fields(Result) if each.name in document}
    return replace(Result(**stored), run_dir=str(folder.path))


def mend_result(folder: RunFolder) -> Result:
    """Reads the run's result, and writes the rebuilt one if the file was lost.

    Do not call it on a live run, whose ranks write that file.
    """
    return read_result(folder) if _stored(folder) else _write_figures(folder, read_result(folder))


def write_result(folder: RunFolder, result: Result) -> Result:
    write_json(folder.result_file, asdict(result))
    return result


def update_result(folder: RunFolder, **changes: Any) -> Result:
    return write_result(folder, replace(read_result(folder), **changes))


def conclude(folder: RunFolder, status: Status, reason: str | None = None) -> Result:
    """Writes the run's final status, with the figures of its steps and checkpoints."""
    ended = replace(read_result(folder), status=status, reason=reason, ended_at=time.time())
    return _write_figures(folder, ended)


def with_figures(result: Result, config: Config | None, metrics: Iterable[Record] | History) -> Result:
    history = metrics if isinstance(metrics, History) else History(metrics)
    figures = history.figures(result.flops_per_token, config.hw.bf16_tflops if config else None)
    return replace(result, **figures)


def readable_config(folder: RunFolder) -> Config | None:
    """Returns the run's config, or its newest checkpoint's, or None if neither can be read.

    It is for describing a run, which a damaged config must not prevent.
    """
    for read in (RunFolder.read_config, trained_config):
        try:
            return read(folder)
        except Refusal:
            continue
    return None


def _write_figures(folder: RunFolder, result: Result) -> Result:
    result = with_figures(result, readable_config(folder), steps_of(folder))
    # A checkpoint is proof of its steps where the metrics are lost.
    result = replace(result, steps_done=max([result.steps_done, *(saved := folder.saved_steps())]))
    best = best_score(folder) if result.eval_loss is not None else None
    result = replace(result, best_step=best.step if best else None, best_eval_loss=best.eval_loss if best else None)
    has_diverged, healthy_step = diverged_after(folder, saved[-1]) if saved else (False, None)
    if result.status == "completed":  # a rebuilt result lacks the ranks' finding that the run diverged
        result = replace(result, diverged=result.diverged or has_diverged)
    is_behind = healthy_step not in saved[-1:] and (has_diverged or result.status != "stopped")
    return write_result(folder, replace(result, healthy_step=healthy_step if is_behind else None))


def _stored(folder: RunFolder) -> Record | None:
    document = read_json(folder.result_file)
    return document if document and isinstance(document.get("format_version"), int) else None


def _rebuilt(folder: RunFolder) -> Result:
    config, last, saved = readable_config(folder), next(steps_from_end(folder), {}), folder.saved_steps()
    steps_done = max([last.get("step", 0), *saved])
    steps = config.train.steps if config and config.task == "train" else 0
    status: Status = "running" if folder.is_locked() or folder.ticket_file.exists() else "stopped"
    if config and steps_done == steps > 0 and (steps in saved or not config.checkpoint.every):
        status = "completed"
    origin = read_json(folder.origin_file) or {}
    return Result(
        status=status,
        notes=[REBUILT],
        name=(config and config.run.name) or "",
        run_dir=str(folder.path),
        steps_done=steps_done,
        steps=steps,
        final_loss=last.get("loss"),
        even_routing=bool(config and config.train.even_routing),
        rehearsal=bool(config and config.rehearse),
        changes=read_changes(folder),
        attempt=last.get("attempt"),
        **{name: origin[name] for name in ORIGIN_FIELDS if name in origin},
    )
