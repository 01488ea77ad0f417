"""Runs side by side: what differed between them, and what came of it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from primus.config.convert import spell, to_flat
from primus.config.schema import RunConfig
from primus.runs.files import read_lines
from primus.runs.folder import RunFolder
from primus.runs.result import Result, with_figures
from primus.runs.spreadsheet import write_csv
from primus.runs.sweep import read_points

FIGURES = (
    "status",
    "steps_done",
    "final_loss",
    "eval_loss",
    "tokens_per_second_per_device",
    "samples_per_second_per_device",
    "tflops_per_device",
    "mfu",
    "peak_memory_gib",
    "scaling_efficiency",
    "rehearsal",
    "even_routing",
    "reason",
)
DIAGNOSTIC_FIGURES = ("verdict", "peak_busbw_gb_s", "communication_seconds")
_NOT_SETTINGS = ("run.", "wandb.", "launcher.", "format", "recipe")
_FOLLOWS_NODES = ("nodes", "parallelism.dp_shard", "parallelism.dp_replicate", "train.global_batch_size")


@dataclass(frozen=True)
class Run:
    name: str
    config: RunConfig
    result: Result
    metrics: list[dict[str, Any]]
    settings: dict[str, str]
    """Only those that differ among the runs."""
    scaling_efficiency: float | None = None
    """Speed per device, over that of the same run on the fewest nodes."""

    @property
    def label(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.settings.items()) or self.result.name

    @property
    def row(self) -> dict[str, Any]:
        if self.config.is_diagnostic:
            found = {name: self.result.diagnostics.get(name) for name in DIAGNOSTIC_FIGURES}
            status, reason = self.result.status, self.result.reason
            return {"run": self.name, **self.settings, "status": status, **found, "reason": reason}
        figures = vars(self.result) | {"scaling_efficiency": self.scaling_efficiency}
        return {"run": self.name, **self.settings, **{name: figures[name] for name in FIGURES}}


def compare(root: Path, observed: Sequence[tuple[RunFolder, Result]]) -> list[Run]:
    configs = [folder.read_config() for folder, _ in observed]
    flats = [to_flat(config) for config in configs]
    differing = _swept_keys(root) or _differing_keys(flats)
    runs = []
    for (folder, result), config, flat in zip(observed, configs, flats, strict=True):
        metrics = read_lines(folder.metrics_file)
        settings = {key: spell(flat.get(f"{key}.name", flat.get(key))) for key in differing}
        name = folder.path.name if folder.path == root else os.path.relpath(folder.path, root)
        runs.append(Run(name, config, with_figures(result, config, metrics), metrics, settings))
    for series in scaling_series(runs).values():
        base = series[0].result.speed or 1
        for run in series:
            efficiency = (run.result.speed or 0) / base
            runs[runs.index(run)] = replace(run, scaling_efficiency=efficiency)
    return runs


def scaling_series(runs: Sequence[Run]) -> dict[str, list[Run]]:
    """Completed runs that differ only in their number of nodes, fewest first, by what they share."""
    series: dict[str, list[Run]] = {}
    for run in sorted(runs, key=lambda run: run.config.nodes):
        if run.result.status == "completed" and run.result.speed:
            shared = (f"{key}={value}" for key, value in run.settings.items() if key not in _FOLLOWS_NODES)
            series.setdefault(" ".join(shared), []).append(run)
    return {label: alike for label, alike in series.items() if len({run.config.nodes for run in alike}) > 1}


def write_summary(root: Path, runs: Sequence[Run]) -> Path:
    return write_csv(root / "summary.csv", [run.row for run in runs])


def _swept_keys(root: Path) -> list[str]:
    points = [dict(each.lstrip("+~").partition("=")[::2] for each in point) for point in read_points(root)]
    return _varying(points)


def _differing_keys(flats: Sequence[dict[str, Any]]) -> list[str]:
    """Another model or GPU is one difference, and not one for each of its keys."""
    keys = [key for key in _varying(flats) if not key.startswith(_NOT_SETTINGS)]
    groups = [key.removesuffix(".name") for key in keys if key.endswith(".name")]

    def follows_its_group(key: str) -> bool:
        group = key.partition(".")[0]
        pairs = {(flat.get(f"{group}.name"), spell(flat.get(key))) for flat in flats}
        return group in groups and len(pairs) == len(dict(pairs))

    return groups + [key for key in keys if not follows_its_group(key)]


def _varying(flats: Sequence[dict[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for flat in flats for key in flat)
    return [key for key in keys if any(flat.get(key) != flats[0].get(key) for flat in flats)]
