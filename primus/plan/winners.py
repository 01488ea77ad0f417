"""Remembers the settings that won a timing, or that a run backed off to, so that later plans begin with them."""

import time
from collections.abc import Collection
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field, TypeAdapter

import primus
from primus.config.convert import updated
from primus.config.keys import affects
from primus.config.places import user_cache
from primus.config.schema import RunConfig
from primus.config.schema.effects import CALIBRATION
from primus.errors import Refusal
from primus.io.files import write_json
from primus.plan.derive import describe_layout
from primus.plan.measurements import name_for, settings_of
from primus.plan.tunable import DISPATCH, open_keys, settings_at
from primus.runs.folder import RunFolder
from primus.runs.result import read_result
from primus.runs.tuning import BackOff, Settings, tuning_of

FOLDER = "tuning"
KEPT_DAYS = 30
"""The age at which a winner is no longer used. Drivers and libraries change, and so does what else holds memory."""
DEFAULT_BUDGET = 0.01


@dataclass(frozen=True)
class Winner:
    """The settings that an earlier job ended up with."""

    settings: Settings
    was_timed: bool
    backed_off: bool
    """True if larger settings ran out of memory in training, and these replaced them."""
    time: Annotated[float, Field(ge=0, lt=2**35)]

    @property
    def has_expired(self) -> bool:
        return time.time() - self.time > KEPT_DAYS * 86400


def timing_budget(config: RunConfig) -> float:
    """Returns the fraction of the run's time that a timing may cost. A CPU run gets none unless it asks."""
    if config.plan.timing_budget is None:
        return 0.0 if config.on_cpu else DEFAULT_BUDGET
    return config.plan.timing_budget


def job_name(config: RunConfig, given: Collection[str]) -> str:
    """Returns a name that jobs share if they differ only in the open keys, or in nothing that bears on the pick."""
    chosen = sorted(open_keys(config, given) | ({DISPATCH} - set(given)))
    # Starting weights fill in some of the model's keys after the plan has looked for a winner. Its shape is known.
    settings = {
        key: value
        for key, value in settings_of(config).items()
        if key not in chosen and (not key.startswith("model.") or affects(key, CALIBRATION))
    }
    image = Path(config.container.image or "").name if "container.image" in given else ""
    described = [primus.__version__, chosen, settings, round(config.hw.memory_gib or 0), config.container.name, image]
    described += [bool(config.eval.every), bool(config.generate.every)]  # either may be what ran out of memory
    return name_for(config, described)


def winner_file(job: str) -> Path:
    return user_cache() / FOLDER / f"{job}.json"


def read_winner(file: Path) -> Winner | None:
    """Returns the winner in a file, or None if the file is missing, damaged or expired."""
    try:
        winner = TypeAdapter(Winner).validate_json(file.read_bytes())
    except (OSError, ValueError):
        return None
    return None if winner.has_expired else winner


def winner_of(config: RunConfig, given: Collection[str]) -> Winner | None:
    """Returns what an earlier job of this kind ended up with, if this job may use it."""
    if not config.tune or config.plan.timing_budget == 0:  # the same command must then always give the same settings
        return None
    if not (winner := read_winner(winner_file(job_name(config, given)))):
        return None
    try:
        keeps_batch = updated(config, winner.settings).global_batch_size == config.global_batch_size
    except (Refusal, AttributeError, KeyError):  # the file was edited
        return None
    is_allowed = winner.backed_off or timing_budget(config) > 0
    return (
        winner
        if is_allowed and keeps_batch and winner.settings.keys() - {DISPATCH} == open_keys(config, given)
        else None
    )


def remember(job: str, winner: Winner) -> None:
    winner_file(job).parent.mkdir(parents=True, exist_ok=True)
    write_json(winner_file(job), asdict(winner))


def layout_of(config: RunConfig) -> str:
    return f"{config.hw.name}, {describe_layout(config.parallelism)}"


def back_offs_of(config: RunConfig) -> list[BackOff]:
    """Returns the back-offs that the run in the config's folder has made on these GPUs and this layout."""
    if config.run.dir is None or not (folder := RunFolder(config.folder)).holds_run():
        return []
    return [each for each in tuning_of(read_result(folder)).back_offs if each.layout == layout_of(config)]


def with_what_was_learnt(config: RunConfig, given: Collection[str], *, is_new: bool) -> RunConfig:
    """Gives a new run an earlier job's winner, and a stored run the settings that it has backed off to.

    A resume takes its settings from its checkpoint, which may have been saved before the run backed off.
    """
    if is_new:
        return updated(config, winner.settings) if (winner := winner_of(config, given)) else config
    for each in back_offs_of(config):
        changes = {key: value for key, value in each.after.items() if value != each.before[key]}
        if each.before == settings_at(config, each.before) and changes.keys().isdisjoint(given):
            config = updated(config, changes)
    return config
