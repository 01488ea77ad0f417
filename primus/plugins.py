"""Finds what a config names: its task, model family, data source, launcher, objective and backend.

Primus's own are the modules `primus.KIND.NAME`. Another package's are its entry points in the group `primus.KIND`.
"""

from __future__ import annotations

import importlib.metadata
import importlib.util
import pkgutil
from functools import cache
from importlib import import_module
from importlib.metadata import EntryPoint
from pathlib import Path
from typing import TYPE_CHECKING, Any

from primus.errors import Refusal, did_you_mean

if TYPE_CHECKING:
    from primus.config.schema import Config
    from primus.data import DataSource
    from primus.families import Family
    from primus.launchers import Launcher
    from primus.objectives import Objective
    from primus.tasks import Task

KEYS = {
    "tasks": "task",
    "families": "model.family",
    "data": "data.kind",
    "launchers": "launcher.name",
    "objectives": "objective",
    "backends": "backend.name",
}
"""Each kind of plug-in, and the key that names one."""


def task_of(config: Config) -> Task:
    return find("tasks", config.task)


def family_of(config: Config) -> Family:
    return find("families", config.model.family)


def source_of(config: Config) -> DataSource:
    return find("data", config.data.kind)


def launcher_of(config: Config) -> Launcher:
    return find("launchers", config.launcher.name)


def objective_of(config: Config) -> Objective:
    return find("objectives", config.objective or family_of(config).objective)


@cache
def find(kind: str, name: str) -> Any:
    """The one instance of the class with that name."""
    if built_in := _built_in(kind, name):
        return built_in()
    if entry := installed().get((kind, name)):
        return _load(entry)()
    known = [each.name for each in pkgutil.iter_modules(import_module(f"primus.{kind}").__path__)]
    known = [each for each in known if _built_in(kind, each)] + [each for of, each in installed() if of == kind]
    raise Refusal(
        f"{KEYS[kind]}={name} is not one of {', '.join(known)}.{did_you_mean(name, known)} "
        f"If it is a plug-in's, install the package that has it among its primus.{kind} entry points."
    )


def backend_package(name: str) -> str:
    """A backend is a package of two modules, so that its description loads without torch."""
    if (
        name.isidentifier()
        and (spec := importlib.util.find_spec(f"primus.backends.{name}"))
        and spec.parent == spec.name
    ):
        return spec.name
    if entry := installed().get(("backends", name)):
        return _load(entry).__name__
    raise Refusal(f"backend={name} has a config file but no code. Use another backend.")


@cache
def installed() -> dict[tuple[str, str], EntryPoint]:
    """Other packages' entry points, by kind and name. Of two with one name, the first on the path counts."""
    entries = importlib.metadata.entry_points()
    return {(kind, each.name): each for kind in KEYS for each in list(entries.select(group=f"primus.{kind}"))[::-1]}


def package_path(entry: EntryPoint) -> Path | None:
    """The folder, or the single file, of the top-level package that has it. This imports nothing."""
    spec = importlib.util.find_spec(entry.module.partition(".")[0])
    if spec and spec.submodule_search_locations:
        return Path(next(iter(spec.submodule_search_locations)))
    return Path(spec.origin) if spec and spec.origin else None


def _built_in(kind: str, name: str) -> type | None:
    if not name.isidentifier() or name.startswith("_") or not importlib.util.find_spec(f"primus.{kind}.{name}"):
        return None
    members = vars(import_module(f"primus.{kind}.{name}")).values()
    return next((each for each in members if isinstance(each, type) and vars(each).get("name") == name), None)


def _load(entry: EntryPoint) -> Any:
    try:
        return entry.load()
    except Exception as error:
        raise Refusal(
            f"The plug-in {entry.name} ({entry.value}) cannot be loaded: {type(error).__name__}: {error}. "
            "Mend its package, or install what it needs."
        ) from error
