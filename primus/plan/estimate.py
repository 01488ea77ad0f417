"""A plan: the estimates of a resolved run, and the published run that they can be held against."""

import functools
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from primus.backends import describe_backend
from primus.config.convert import spell, to_flat, updated
from primus.config.limits import FAST_YAML
from primus.config.schema import Request, RunConfig
from primus.families import parameters
from primus.plan.auto import Candidate
from primus.plan.derive import describe_layout
from primus.plan.measurements import basis_of
from primus.plan.memory import Memory, largest_batch, measurable_gib
from primus.plan.speed import has_peaks, relative_speed, speed_of, speed_record
from primus.plan.tune import what_tuning_gives
from primus.plugins import family_of

MEDIAN_MEMORY_ERROR, MEDIAN_SPEED_ERROR = 0.03, 0.10
"""Against the published runs, rounded up. A test keeps them true."""
_CLEAR_GAIN = 1.02


@dataclass(frozen=True)
class Plan:
    """A run that has passed its checks, and what it will cost."""

    config: RunConfig
    memory: Memory
    notes: tuple[str, ...] = ()
    """What the user should know before it starts."""
    remedies: tuple[str, ...] = ()
    """Overrides, each of which would leave room where there is too little."""
    layouts: tuple[Candidate, ...] = ()
    """What `parallelism=auto` picked, and then the runners-up."""
    request: Request | None = None
    """What it was resolved from, which says what tuning may change."""

    @property
    def parameters(self) -> int:
        return parameters(self.config.model)

    @property
    def memory_gib(self) -> float:
        """The estimated peak of one device."""
        return self.memory.total_gib

    @property
    def fits(self) -> bool | None:
        """None if the device's memory is unknown."""
        return self.memory.fits

    def changed(self, changes: Mapping[str, Any]) -> "Plan":
        """With other values for keys that do not bear on the estimates."""
        return replace(self, config=updated(self.config, changes))


def record(plan: Plan) -> dict[str, Any]:
    """What `result.json` keeps, to be held against what the run measures."""
    config, memory, published = plan.config, plan.memory, matching_run(plan.config)
    return {
        "memory_gib": {"total": memory.total_gib, **memory.parts},
        "peak_memory_gib": measurable_gib(config, memory),
        "capacity_gib": memory.capacity_gib,
        "fits": memory.fits,
        "speed": _speed(config),
        "measurement": _measurement(plan),
        "published": published
        and {
            "source": published.source,
            "loss": published.settings["train.loss"],
            "tokens_per_second_per_device": published.tokens_per_second_per_device,
            "peak_memory_gib": published.peak_memory_gib,
            "out_of_memory": published.out_of_memory,
        },
    }


def plan_document(plan: Plan) -> dict[str, Any]:
    """The answer to `task=plan`."""
    config = plan.config
    return {
        "parameters": parameters(config.model),
        **family_of(config).flops(config),
        "parallelism": asdict(config.parallelism),
        "local_batch_size": config.train.local_batch_size,
        "global_batch_size": config.global_batch_size,
        **record(plan),
        "max_local_batch_size": largest_batch(
            updated(config, {"train.keep_gathered": False, "train.defer_reduction": "none"})
        ),
        "tuning": tuning(plan),
        "remedies": list(plan.remedies),
        "collectives": [asdict(each) | {"bytes": each.bytes} for each in describe_backend(config).collectives(config)],
        "layouts": [
            {
                "layout": describe_layout(each.config.parallelism),
                "local_batch_size": each.config.train.local_batch_size,
                "memory_gib": each.memory.total_gib,
                "relative_speed": each.relative_speed / plan.layouts[0].relative_speed,
            }
            for each in plan.layouts
        ],
        "notes": list(plan.notes),
    }


def tuning(plan: Plan) -> dict[str, Any] | None:
    """What `tune=true` would pick, if that is estimated to be clearly faster and the run fits as it is."""
    config = plan.config
    if not (plan.request and has_peaks(config.hw) and plan.fits and (tuned := what_tuning_gives(plan.request, config))):
        return None
    gain, before, after = relative_speed(tuned) / relative_speed(config), to_flat(config), to_flat(tuned)
    changes = {key: value for key, value in after.items() if key.startswith("train.") and value != before[key]}
    return {"relative_speed": gain, "changes": changes} if gain > _CLEAR_GAIN else None


def _speed(config: RunConfig) -> dict[str, Any] | None:
    if (speed := speed_of(config)) is None:
        return None
    return speed_record(config, speed) | {"median_error": MEDIAN_SPEED_ERROR if has_published_runs(config) else None}


def _measurement(plan: Plan) -> dict[str, Any] | None:
    """The one that the figures rest on, and which of them do."""
    if not (basis := basis_of(plan.config)):
        return None
    found = basis.measurement
    return {
        "file": str(basis.file),
        "time": found.time,
        "differs_in": basis.differs_in,
        "peak_memory_gib": found.peak_memory_gib,
        "compute_seconds": found.compute_seconds,
        "sets_memory": plan.memory.is_measured,
        "sets_speed": has_peaks(plan.config.hw) and bool(found.planned_compute_seconds),
    }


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
    return yaml.load(Path(__file__).with_name("published.yaml").read_bytes(), FAST_YAML)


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
