"""Reads the runs that others have published, and finds the one that is most like a given run."""

import functools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from primus.config.convert import format_value, to_flat
from primus.config.limits import FAST_YAML
from primus.config.schema import Config
from primus.families import parameters

_NOT_COMPARED = ("recipe", "model", "hw.memory_tb_s", "train.keep_gathered")
_USUAL = "nodes=1 gpus_per_node=8 precision=bf16 parallelism.tp=1 parallelism.pp=1 parallelism.cp=1"
_IF_UNSTATED = ("train.activation_checkpoint", "train.compile", "train.grad_accum")


@dataclass(frozen=True)
class PublishedRun:
    source: str
    settings: dict[str, str]
    """The overrides that compose the run. For a run that is only quoted, they are only those that are known."""
    tokens_per_second_per_device: float | None = None
    peak_memory_gib: float | None = None
    out_of_memory: bool = False
    differs: str | None = None
    """A note on what the run had that its settings cannot express."""
    samples_per_second_per_device: float | None = None
    tflops_per_device: float | None = None
    is_inferred: bool = False
    """Whether some of the settings are guessed from the source's recipes and defaults."""

    @property
    def has_speed(self) -> bool:
        return bool(self.tokens_per_second_per_device or self.samples_per_second_per_device)


@functools.cache
def _document() -> dict[str, Any]:
    return yaml.load(Path(__file__).with_name("published.yaml").read_bytes(), FAST_YAML)


def _runs(section: str, unless_stated: str) -> list[PublishedRun]:
    return [
        PublishedRun(
            source=group["source"],
            settings=dict(word.split("=") for word in f"{unless_stated} {group['with']} {run['with']}".split()),
            tokens_per_second_per_device=run.get("tokens_s"),
            peak_memory_gib=run.get("gib"),
            out_of_memory=run.get("out_of_memory", False),
            differs=run.get("differs", group.get("differs")),
            samples_per_second_per_device=run.get("samples_s"),
            tflops_per_device=run.get("tflops"),
            is_inferred=section != "sources",
        )
        for group in _document()[section]
        for run in group["runs"]
    ]


@functools.cache
def published_runs() -> list[PublishedRun]:
    """Returns the runs whose settings are known well enough to fit the planner to, and to judge it by."""
    return _runs("sources", _document()["unless stated"]) + _runs("inferred", _document()["unless inferred"])


@functools.cache
def _of_model(size: int, hw: str) -> list[PublishedRun]:
    """Returns the runs on that GPU of a model with `size` parameters, which a model named by ORG/NAME can match too."""
    runs = [*published_runs(), *_runs("quoted", _USUAL)]
    return [run for run in runs if (_document()["parameters"][run.settings["model"]], run.settings["hw"]) == (size, hw)]


def nearest_published(config: Config) -> dict[str, Any] | None:
    """Returns the published run of the same model and GPU that is most like this one, as a plan's JSON has it.

    A run whose settings are all known, and are the same except for `train.loss`, is preferred to any other.
    """
    runs = [] if config.on_cpu else _of_model(parameters(config.model), config.hw.name)
    flat = to_flat(config) if runs else {}
    compared = [(run, _differences(run, flat)) for run in runs]
    same = [(run, keys) for run, keys in compared if keys.keys() <= {"train.loss"} and not run.differs]
    exact = min((each for each in same if not each[0].is_inferred), key=lambda each: len(each[1]), default=None)
    nearest = exact or min(compared, key=lambda each: _distance(each[0], each[1], config), default=None)
    return _as_json(*nearest) if nearest else None


def _differences(run: PublishedRun, flat: dict[str, Any]) -> dict[str, tuple[str, str]]:
    """Returns the published run's value and this run's, for each key in which they differ."""
    native = {f"+{key}": "default" for key in flat if key.startswith("backend.overrides.") and not run.is_inferred}
    found = {}
    for key, theirs in ({"lora.rank": "0"} | native | run.settings).items():
        ours = flat.get(f"{key}.name", flat.get(key.lstrip("+"), "default"))
        if key == "hw.memory_gib":  # only a large difference means another variant of the card
            ours = theirs if abs((ours or 0) / float(theirs) - 1) < 0.05 else ours
        if key not in _NOT_COMPARED and format_value(ours) != theirs:
            found[key.lstrip("+")] = (theirs, format_value(ours))
    return found


def _distance(run: PublishedRun, differences: dict[str, Any], config: Config) -> tuple[float, ...]:
    """Returns a key that sorts the most comparable published run first."""
    gpus = int(run.settings["nodes"]) * int(run.settings["gpus_per_node"])
    is_other_job = (run.settings.get("lora.rank", "0") == "0") == bool(config.lora.rank)
    theirs, ours = (name.partition("_")[0] for name in differences.get("precision", ("", "")))  # fp8_delayed is FP8
    weighty = (theirs != ours, *(key in differences for key in ("precision", "backend")))
    return is_other_job, not run.has_speed, *weighty, abs(math.log2(gpus / config.world_size)), len(differences)


def _as_json(run: PublishedRun, differences: dict[str, tuple[str, str]]) -> dict[str, Any]:
    figures = {name: value for name, value in vars(run).items() if name not in ("settings", "differs") and value}
    return figures | {
        "differences": {key: {"theirs": theirs, "ours": ours} for key, (theirs, ours) in differences.items()},
        "unstated": [key for key in _IF_UNSTATED if key not in run.settings],
        "note": run.differs,
        "is_inferred": run.is_inferred,
    }
