"""Runs that others have measured and published, and which of them has a config's settings."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from primus.config.convert import spell, to_flat
from primus.config.schema import RunConfig
from primus.families import parameters


@dataclass(frozen=True)
class PublishedRun:
    source: str
    settings: dict[str, str]
    """The overrides that compose it."""
    tokens_per_second_per_device: float | None = None
    peak_memory_gib: float | None = None
    out_of_memory: bool = False
    differs: str | None = None
    """What the run had that its settings cannot say."""


@functools.cache
def _document() -> dict[str, Any]:
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    return yaml.load(Path(__file__).with_suffix(".yaml").read_bytes(), loader)


@functools.cache
def published_runs() -> list[PublishedRun]:
    def settings(*lines: str) -> dict[str, str]:
        return dict(word.split("=") for word in " ".join(lines).split())

    return [
        PublishedRun(
            source=group["source"],
            settings=settings(_document()["unless stated"], group["with"], run["with"]),
            tokens_per_second_per_device=run.get("tokens_s"),
            peak_memory_gib=run.get("gib"),
            out_of_memory=run.get("out_of_memory", False),
            differs=run.get("differs"),
        )
        for group in _document()["sources"]
        for run in group["runs"]
    ]


def has_published_runs(config: RunConfig) -> bool:
    return any(run.settings["backend"] == config.backend.name for run in published_runs())


def matching_run(config: RunConfig) -> PublishedRun | None:
    """One with the same loss if there is one, and otherwise with another: none has the fused loss."""
    if config.on_cpu or _document()["parameters"].get(config.model.name) != parameters(config.model):
        return None
    flat = to_flat(config)
    native = {f"+{key}" for key in flat if key.startswith("backend.overrides.")}

    def matches(run: PublishedRun) -> bool:
        return (
            not run.differs
            and native <= run.settings.keys()
            and all(_same(key, value, flat) for key, value in run.settings.items() if key != "train.loss")
        )

    found = [run for run in published_runs() if matches(run)]
    return min(found, key=lambda run: run.settings["train.loss"] != config.train.loss, default=None)


def _same(key: str, value: str, flat: dict[str, Any]) -> bool:
    ours = flat.get(f"{key}.name", flat.get(key.lstrip("+")))
    if key == "hw.memory_gib":  # it tells one variant of a card from another
        return abs((ours or 0) / float(value) - 1) < 0.05
    return key in ("recipe", "hw.memory_tb_s", "train.keep_gathered") or spell(ours) == value
