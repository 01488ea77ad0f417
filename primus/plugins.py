"""Finds what a config names: its task, model family, data source, launcher, objective and backend.

Primus's own are the modules `primus.KIND.NAME`. Another package's are its entry points in the group `primus.KIND`.
"""

from __future__ import annotations

import importlib.metadata
import importlib.util
import pkgutil
import sys
from functools import cache
from importlib import import_module
from importlib.metadata import EntryPoint
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from primus.errors import Refusal, did_you_mean

if TYPE_CHECKING:
    from primus.backends.base import Backend
    from primus.config.schema import Config
    from primus.data.base import DataSource
    from primus.families import Family
    from primus.launchers import Launcher
    from primus.objectives import Objective
    from primus.tasks import Task

KEYS = {"tasks": "task", "families": "model.family", "data": "data.kind", "launchers": "launcher.name"}
KEYS |= {"objectives": "objective", "backends": "backend.name"}
"""Each kind of plug-in, and the key that names one."""
MAX_PACKAGE_BYTES = 64 * 2**20
_DISTRIBUTION = "primus_run_plugins"


def task_of(config: Config) -> Task:
    return find("tasks", config.task)


def family_of(config: Config) -> Family:
    return family_named(config.model.family)


@cache
def family_named(name: str) -> Family:
    """One without code is taken for a plain decoder, so that its stored runs can be shown. A backend refuses it."""
    if exists("families", name):
        return find("families", name)
    return type("Unknown", (import_module("primus.families.decoder").Decoder,), {"name": name, "architecture": name})()


def source_of(config: Config) -> DataSource:
    return find("data", config.data.kind)


def launcher_of(config: Config) -> Launcher:
    return find("launchers", config.launcher.name)


def backend_of(config: Config) -> Backend:
    return find("backends", config.backend.name)


def objective_of(config: Config) -> Objective:
    return find("objectives", _objective_name(config))


def _objective_name(config: Config) -> str:
    of_data = source_of(config).objective if exists("data", config.data.kind) else None
    return config.objective or of_data or family_of(config).objective


@cache
def find(kind: str, name: str) -> Any:
    """The one instance of the class with that name."""
    if built_in := _built_in(kind, name):
        return built_in()
    if entry := installed().get((kind, name)):
        return _load(entry)()
    known = built_in_names(kind) + [each for of, each in installed() if of == kind]
    raise Refusal(
        f"{KEYS[kind]}={name} is not one of {', '.join(known)}.{did_you_mean(name, known)} "
        f"If it is a plug-in's, install the package that has it among its primus.{kind} entry points."
    )


def built_in_names(kind: str) -> list[str]:
    modules = pkgutil.iter_modules(import_module(f"primus.{kind}").__path__)
    return [each.name for each in modules if _built_in(kind, each.name)]


def exists(kind: str, name: str) -> bool:
    return bool(_built_in(kind, name)) or (kind, name) in installed()


def plugins_in_use(config: Config) -> list[EntryPoint]:
    """The entry points of other packages that the run needs."""
    named = {kind: attrgetter(key)(config) for kind, key in KEYS.items()}
    named["objectives"] = _objective_name(config)
    return [entry for (kind, name), entry in installed().items() if named[kind] == name and not _built_in(kind, name)]


def native_key_hint(key: str) -> str | None:
    """For a key that is an engine's own, a sentence on what to type for it."""
    hints = (find("backends", name).native_key_hint(key) for name in sorted(built_in_names("backends"), reverse=True))
    return next(filter(None, hints), None)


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


def package_files(config: Config) -> dict[str, bytes]:
    """The packages that the run needs, by path, with the entry points to find them by.

    A run's folder reaches every node and container, and a later edit to the package does not change a queued run.
    """
    entries, files = plugins_in_use(config), dict[str, bytes]()
    for package in {path for entry in entries if (path := package_path(entry))}:
        found = [each for each in [package, *package.rglob("*")] if each.is_file() and "__pycache__" not in each.parts]
        if (size := sum(each.stat().st_size for each in found)) > MAX_PACKAGE_BYTES:
            raise Refusal(
                f"The plug-in package {package} holds {size / 2**20:,.0f} MiB, and each run keeps a copy of it. "
                f"Keep it under {MAX_PACKAGE_BYTES // 2**20} MiB, with its data elsewhere."
            )
        files |= {str(each.relative_to(package.parent)): each.read_bytes() for each in found}
    if entries:
        groups = "".join(f"[{each.group}]\n{each.name} = {each.value}\n" for each in entries)
        files[f"{_DISTRIBUTION}-0.dist-info/METADATA"] = f"Name: {_DISTRIBUTION}\nVersion: 0\n".encode()
        files[f"{_DISTRIBUTION}-0.dist-info/entry_points.txt"] = groups.encode()
    return files


def use_copies(folder: Path) -> None:
    """Of `package_files`, in place of whatever is installed. Call it before anything is looked up."""
    if folder.is_dir():
        sys.path.insert(0, str(folder))
        sys.dont_write_bytecode = True
        installed.cache_clear()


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
