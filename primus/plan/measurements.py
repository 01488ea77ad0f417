"""Keeps what `task=measure` found in the user's cache, so that later plans can use it."""

import contextlib
import functools
import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Field, TypeAdapter

import primus
from primus.config.keys import affects, is_key, tagged
from primus.config.places import user_cache
from primus.config.schema import RunConfig
from primus.config.schema.effects import CALIBRATION, WORK
from primus.config.schema.ranges import Positive
from primus.io.files import write_json
from primus.runs import migrate

OTHER_RELEASE = "release of Primus"
_SECTIONS = tuple(dict.fromkeys(key.partition(".")[0] for key in tagged(WORK, CALIBRATION)))


@dataclass(frozen=True)
class Measurement:
    """The figures that rank 0 measured, beside the planner's estimates for the same settings."""

    settings: dict[str, str]
    peak_memory_gib: Positive
    planned_memory_gib: Positive
    compute_seconds: Positive
    planned_compute_seconds: Positive | None
    """The planner's estimate, which is None if the hardware's peak speeds are unknown."""
    time: Annotated[float, Field(ge=0, lt=2**35)]


class Basis(NamedTuple):
    """The measurement that a plan rests on."""

    measurement: Measurement
    file: Path
    differs_in: list[str]
    """The keys in which the planned job differs from the measured one, and `OTHER_RELEASE` if that does."""


def settings_of(config: RunConfig) -> dict[str, str]:
    """Returns the settings that bear on a rank's memory or compute time.

    It avoids `to_flat`, which would be too slow for the planner's search over layouts.
    """
    leaves = (leaf for name in _SECTIONS for leaf in _leaves(name, getattr(config, name)))
    settings = {key: str(value) for key, value in leaves if _has_bearing(key)}
    if config.hw.name == "generic":  # nothing else tells two cards of one architecture apart
        settings["hw.name"] += f" {config.hw.memory_gib or 0:.0f} GiB"
    return settings


def _leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if (fields := value if isinstance(value, dict) else getattr(value, "__dict__", None)) is None:
        yield key, value
        return
    for name, each in fields.items():
        yield from _leaves(f"{key}.{name}", each)


@functools.cache
def _has_bearing(key: str) -> bool:
    return is_key(key) and affects(key, WORK, CALIBRATION)


def basis_of(config: RunConfig) -> Basis | None:
    """Returns the stored measurement that is most like the config, among those with the same kernels.

    Of measurements that differ in equally few keys, the newest is taken. Another release has other kernels, so its
    measurement counts as that of a similar job: it scales a plan's time, and never lowers its memory.
    """
    own, stored = measurements_folder(), dict[Path, Measurement]()
    with contextlib.suppress(OSError):
        for folder in own.parent.iterdir():
            stored |= _read(folder, folder.stat().st_mtime_ns)
    if not stored:
        return None
    settings = settings_of(config)
    found = []
    for file, measurement in stored.items():
        measured = migrate.upgrade_measured_settings(measurement.settings, settings)
        differing = {key for key, _ in settings.items() ^ measured.items() if _has_bearing(key)}
        if not any(affects(key, CALIBRATION) for key in differing):
            found.append(Basis(measurement, file, sorted(differing) + ([] if file.parent == own else [OTHER_RELEASE])))
    return min(found, key=lambda each: (len(each.differs_in), -each.measurement.time), default=None)


def name_for(config: RunConfig, described: object) -> str:
    """Returns a name for a file in the cache: the GPU and the model, and a digest of what `described` holds."""
    label = re.sub(r"[^\w.]", "-", f"{config.hw.name}-{config.model.name}")[:80]
    return f"{label}-{hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()[:12]}"


def store(config: RunConfig, measurement: Measurement) -> Path:
    """Saves a measurement in place of any earlier one with the same settings, and returns its file."""
    measurements_folder().mkdir(parents=True, exist_ok=True)
    write_json(file := measurements_folder() / f"{name_for(config, measurement.settings)}.json", asdict(measurement))
    _read.cache_clear()
    return file


def measurements_folder() -> Path:
    """Returns this release's folder of measurements."""
    return user_cache() / f"measurements/{primus.__version__}"


@functools.lru_cache(maxsize=16)
def _read(folder: Path, _changed_at: int) -> dict[Path, Measurement]:
    """Reads the folder's measurements, except damaged ones.

    `_changed_at` makes the cached answer expire whenever a file is added, replaced or removed.
    """
    stored, adapter = {}, TypeAdapter(Measurement)
    for file in folder.glob("*.json"):
        try:
            stored[file] = adapter.validate_json(file.read_bytes())
        except (OSError, ValueError):
            continue
    return stored
