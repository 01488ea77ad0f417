"""Reads and writes `search.json`, which makes a sweep's folder a search's and holds all that a resume needs."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter, ValidationError

from primus.config.files import HeldFiles
from primus.errors import Refusal
from primus.io.files import read_json, write_json
from primus.runs import migrate
from primus.runs.result import readable_config
from primus.runs.sweep import numbered_runs

PRUNED = "pruned"
"""The outcome of a pruned trial, and the cause in the request that stops it."""
Outcome = Literal["completed", "diverged", "pruned", "failed", "stopped"]


@dataclass(frozen=True)
class Command:
    """The command that started a search, with all that its trials are composed from."""

    arguments: list[str]
    config_dirs: list[str]
    config_name: str | None
    cwd: str
    resolved: dict[str, str]
    """The values of the variables and times that its `${...}` have read."""
    files: HeldFiles = field(default_factory=HeldFiles)


@dataclass
class Draw:
    """A point that was drawn from the search space. A trial's place in the list is its number and its folder's name."""

    overrides: list[str]
    params: dict[str, int | float]
    """The point in Optuna's form."""
    outcome: Outcome | None = None
    """How the trial ended. It is None while the trial runs, and if the trial was interrupted."""
    value: float | None = None
    reason: str | None = None


@dataclass(frozen=True)
class Best:
    trial: int
    value: float
    command: str


@dataclass
class SearchRecord:
    command: Command
    metric: str
    space: list[str]
    """The fixed and the varied overrides, which a later command in this folder must repeat."""
    trials: list[Draw] = field(default_factory=list)
    refused: list[Draw] = field(default_factory=list)
    is_spent: bool = False
    """True if no further point that can run was found."""
    best: Best | None = None
    format_version: int = migrate.FORMAT_VERSION


def search_file(root: Path) -> Path:
    return root / "search.json"


def is_search(root: Path) -> bool:
    return search_file(root).is_file()


def read_search(root: Path) -> SearchRecord:
    stored = read_json(search_file(root)) or {}
    migrate.require_known_version(stored.get("format_version"), root)
    try:
        record = TypeAdapter(SearchRecord).validate_python(migrate.upgrade_search(stored))
    except (ValidationError, KeyError, TypeError, AttributeError):
        raise Refusal(
            f"{search_file(root)} is damaged, so the search cannot go on. `report` still compares its runs. "
            "Restore it from a backup, or search in another run.dir."
        ) from None
    files = migrate.upgrade_held_files(
        record.command.files,
        record.format_version,
        lambda: next(filter(None, map(readable_config, numbered_runs(root))), None),
    )
    return replace(record, command=replace(record.command, files=files), format_version=migrate.FORMAT_VERSION)


def write_search(root: Path, record: SearchRecord) -> None:
    write_json(search_file(root), asdict(record))
