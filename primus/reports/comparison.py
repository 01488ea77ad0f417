"""Puts runs side by side: which settings differed, and their figures as rows for the terminal and the report."""

import contextlib
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from primus.config.convert import to_flat
from primus.config.keys import affects, is_key
from primus.config.schema import Config
from primus.config.schema.effects import LOSS, OUTPUT, SPEED
from primus.errors import Refusal, counted
from primus.io.files import records, write_csv
from primus.reports.differences import chosen_keys, differing_keys, swept_keys, value_of
from primus.runs.checkpoints import trained_config
from primus.runs.events import describe_changes, values_over_time
from primus.runs.folder import RunFolder
from primus.runs.metrics import History, steps_from_end, steps_of
from primus.runs.result import Result, readable_config, with_figures
from primus.terminal import Table

FIGURES = (
    *("status", "steps_done", "final_loss", "eval_loss", "tokens_per_second_per_device"),
    *("samples_per_second_per_device", "tflops_per_device", "mfu", "peak_memory_gib", "scaling_efficiency"),
    *("rehearsal", "even_routing", "reason"),
)
DIAGNOSTIC_FIGURES = ("verdict", "peak_busbw_gb_s", "communication_seconds")
_FOLLOWS_NODES = ("nodes", "parallelism.dp_shard", "parallelism.dp_replicate", "train.global_batch_size")
_COLUMNS = {
    "steps_done": ("steps", "{:,}"),
    "final_loss": ("loss", "{:.4f}"),
    "eval_loss": ("held out", "{:.4f}"),
    "tokens_per_second_per_device": ("tokens/s/device", "{:,.0f}"),
    "samples_per_second_per_device": ("samples/s/device", "{:.4g}"),
    "tflops_per_device": ("TFLOP/s", "{:.4g}"),
    "mfu": ("MFU", "{:.1%}"),
    "peak_memory_gib": ("peak GiB", "{:.2f}"),
    "scaling_efficiency": ("scaling", "{:.0%}"),
    "rank0_peak_memory_gib": ("rank 0 GiB", "{:.2f}"),
    "rank0_compute_seconds": ("compute s/step", "{:.3g}"),
    "estimated_tokens_per_second_per_device": ("estimated tokens/s/device", "{:,.0f}"),
    "estimated_samples_per_second_per_device": ("estimated samples/s/device", "{:.4g}"),
    "verdict": ("verdict", "{}"),
    "peak_busbw_gb_s": ("peak busbw GB/s", "{:.4g}"),
    "communication_seconds": ("communication s/step", "{:.3g}"),
}
_FEW_SETTINGS = 3
_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")


@dataclass(frozen=True)
class ComparedRun:
    """A run's config, result and curves, with the settings that tell it from the other runs of a comparison."""

    name: str
    config: Config
    result: Result
    metrics: list[dict[str, Any]]
    """The metrics of as many of the run's steps as a chart can show."""
    settings: dict[str, str]
    """The run's values of the keys that differ among the runs."""
    chosen: tuple[str, ...] = ()
    """The keys in `settings` that do not merely follow from another key."""
    usual: dict[str, str] = field(default_factory=dict)
    """The values that most of the runs have, which a label leaves out."""
    scaling_efficiency: float | None = None
    """The run's speed per device, divided by that of the same job on the fewest nodes."""
    evaluations: list[dict[str, Any]] = field(default_factory=list)
    has_config: bool = True
    """False if the run's config cannot be read. `config` then holds only the defaults."""
    parent_curve: list[dict[str, Any]] = field(default_factory=list)

    @property
    def label(self) -> str:
        keys = [key for key in self.chosen if self.settings[key] != self.usual.get(key)]
        if self.config.task in ("collectives", "preflight"):
            keys = [key for key in keys if not _is_only_for_training(key)]
        return " ".join(f"{key}={self.settings[key]}" for key in keys)

    @property
    def title(self) -> str:
        """Returns the name of the run's folder, and the settings that tell it from the others."""
        return ": ".join(filter(None, [self.name, self.label])) + (" (rehearsal)" if self.result.rehearsal else "")

    @property
    def row(self) -> dict[str, Any]:
        if self.config.task in ("collectives", "preflight"):
            found = {name: self.result.diagnostics.get(name) for name in DIAGNOSTIC_FIGURES}
            status, reason = self.result.status, self.result.reason
            return {"run": self.name, **self.settings, "status": status, **found, "reason": reason}
        if self.config.task == "measure":
            status, reason = self.result.status, self.result.reason
            return {"run": self.name, **self.settings, "status": status, **_mirrored(self.result), "reason": reason}
        figures = vars(self.result) | {"scaling_efficiency": self.scaling_efficiency}
        changes = "; ".join(describe_changes(self.result.changes)) or None
        return {"run": self.name, **self.settings, **{name: figures[name] for name in FIGURES}, "changes": changes}


def _is_only_for_training(key: str) -> bool:
    return key == "data" or (key != "task" and is_key(key) and affects(key, LOSS, OUTPUT) and not affects(key, SPEED))


def _mirrored(result: Result) -> dict[str, float | None]:
    """Returns the figures of `task=measure` under separate names, so that no column mixes them with a real run's."""
    found, speed = result.measurement, result.measurement.get("estimated_speed") or {}
    return {
        "rank0_peak_memory_gib": found.get("peak_memory_gib"),
        "rank0_compute_seconds": found.get("compute_seconds"),
        "estimated_tokens_per_second_per_device": speed.get("tokens_per_second_per_device"),
        "estimated_samples_per_second_per_device": speed.get("samples_per_second_per_device"),
    }


def compare(root: Path, observed: Sequence[tuple[RunFolder, Result]]) -> list[ComparedRun]:
    configs = [_config_of_figures(folder, result) for folder, result in observed]
    flats, swept = [to_flat(config) for config in configs if config], swept_keys(root)
    differing = swept or differing_keys(flats)
    given = [result.given and [*result.given, *(each["key"] for each in result.changes)] for _, result in observed]
    chosen = tuple(swept or chosen_keys(differing, flats, given))
    runs = [
        replace(_summed_up(root, folder, result, config, differing), chosen=chosen)
        for (folder, result), config in zip(observed, configs, strict=True)
    ]
    runs = runs if swept or len(chosen) <= _FEW_SETTINGS else _with_unusual_settings(runs)
    for series in scaling_series(runs).values():
        base = series[0].result.speed or 1
        for run in series:
            efficiency = (run.result.speed or 0) / base
            runs[runs.index(run)] = replace(run, scaling_efficiency=efficiency)
    return runs


def _with_unusual_settings(runs: Sequence[ComparedRun]) -> list[ComparedRun]:
    """Labels each run by only the keys in which it differs from most of the runs."""
    usual = {key: Counter(run.settings[key] for run in runs).most_common(1)[0] for key in runs[0].chosen}
    common = {key: value for key, (value, count) in usual.items() if count > len(runs) / 2}
    return [replace(run, usual=common) for run in runs]


def _config_of_figures(folder: RunFolder, result: Result) -> Config | None:
    """Returns the config that the run's figures came from.

    A resume that has taken no step yet has already replaced `config.yaml`, so the checkpoint's config is used then.
    """
    if result.status == "submitted" or next(steps_from_end(folder), {}).get("attempt") != result.attempt:
        with contextlib.suppress(Refusal):
            return trained_config(folder)
    return readable_config(folder)


def _summed_up(
    root: Path, folder: RunFolder, result: Result, config: Config | None, keys: Sequence[str]
) -> ComparedRun:
    history = History(steps_of(folder) if result.status != "unreadable" else ())
    result = with_figures(result, config, history)
    changes, notes = [each for each in result.changes if each["step"] <= result.steps_done], list(result.notes)
    try:
        folder.read_config()
    except Refusal as refusal:
        notes.append(str(refusal))
    flat = to_flat(config) if config else dict.fromkeys(keys, "?")
    since_branching = [each for each in changes if not config or each["step"] > config.branch.step + 1]
    return ComparedRun(
        name=folder.path.name if folder.path == root else os.path.relpath(folder.path, root),
        config=config or Config(),
        result=replace(result, changes=changes, notes=notes),
        metrics=history.losses.lines,
        settings={key: values_over_time(since_branching, key, value_of(key, flat)) for key in keys},
        evaluations=history.evaluations.lines,
        has_config=config is not None,
        parent_curve=list(records(folder.parent_curve_file)),
    )


def scaling_series(runs: Sequence[ComparedRun]) -> dict[str, list[ComparedRun]]:
    """Groups the completed runs that differ only in their number of nodes, with the fewest nodes first."""
    series: dict[str, list[ComparedRun]] = {}
    for run in sorted(runs, key=lambda run: run.config.nodes):
        if run.result.status == "completed" and run.result.speed and run.has_config:
            shared = (f"{key}={value}" for key, value in run.settings.items() if key not in _FOLLOWS_NODES)
            series.setdefault(" ".join(shared), []).append(run)
    return {label: alike for label, alike in series.items() if len({run.config.nodes for run in alike}) > 1}


def write_summary(root: Path, runs: Sequence[ComparedRun]) -> Path:
    return write_csv(root / "summary.csv", [run.row for run in runs])


def readable_speed(speed: float) -> str:
    """Formats a speed, which may be thousands of tokens a second or one clip a minute."""
    return f"{speed:,.0f}" if speed >= 100 else f"{speed:.3g}"


def comparison_table(runs: Sequence[ComparedRun], *, as_columns: bool = True) -> Table:
    """Returns a row for each run: how it ended, and then its settings, in a column each or all in one."""
    figures, keys = [run.row for run in runs], runs[0].chosen
    shown = {name: column for name, column in _COLUMNS.items() if any(row.get(name) is not None for row in figures)}
    rows = [["run", "status", *(heading for heading, _ in shown.values()), *(keys if as_columns else ["settings"])]]
    for run, row in zip(runs, figures, strict=True):
        cells = [_cell(form, row.get(name)) for name, (_, form) in shown.items()]
        settings = [run.settings[key] for key in keys] if as_columns else [run.label]
        rows.append([run.name, run.result.marked_status, *cells, *settings])
    statuses = [
        "diverged" if run.result.diverged and run.result.status != "failed" else run.result.status for run in runs
    ]
    return Table(rows, statuses, range(2, 2 + len(shown)))


def _cell(form: str, figure: Any) -> str:
    """Formats a figure. A huge loss gets an exponent, so that a diverged run does not widen its column."""
    return "" if figure is None else f"{figure:.2e}" if form == "{:.4f}" and abs(figure) >= 1e4 else form.format(figure)


def footnotes(runs: Sequence[ComparedRun]) -> list[str]:
    usual = " ".join(f"{key}={value}" for key, value in runs[0].usual.items() if value != "null")
    notes = [f"unless stated: {usual}"] if usual else []
    for run in runs:
        remarks = [run.result.reason] if run.result.reason else []
        if (branch := run.config.branch).parent:
            remarks.append(f"branched from step {branch.step:,} of {Path(branch.parent).name}")
        remarks += [*run.result.notes, *describe_changes(run.result.changes)]
        if spikes := run.result.spikes:
            remarks.append(f"{counted(len(spikes), 'spike')}, the last at step {spikes[-1]['step']:,}")
        remarks += ["its expert routing was forced to be even"] if run.result.even_routing else []
        remarks += ["its FP8 was emulated on a CPU"] if run.result.engine.get("fp8_emulated") else []
        notes += [f"{run.name}: {remark}" for remark in remarks]
    return notes


def readable_bytes(size: float) -> str:
    power = min(max(int(size).bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    return f"{size / 1024**power:.4g} {_UNITS[power]}"
