"""Finds what a config names: its task, model family, data source, launcher, objective, backend and callbacks.

The built-in ones are the modules `primus.KIND.NAME`. Another package's are its entry points in the group `primus.KIND`.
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
from typing import TYPE_CHECKING, Any, NamedTuple

from primus.errors import Refusal, did_you_mean

if TYPE_CHECKING:
    from primus.backends.base import Backend
    from primus.config.schema import Config
    from primus.data.base import DataSource
    from primus.families import Family
    from primus.launchers import Launcher
    from primus.objectives import Objective
    from primus.tasks import Task


class Kind(NamedTuple):
    """A kind of plug-in."""

    key: str
    """The config key that names a plug-in of this kind."""
    base_class: str
    """The class that it must derive from, as `module:name`."""


KINDS = {
    "tasks": Kind("task", "primus.tasks:Task"),
    "families": Kind("model.family", "primus.families:Family"),
    "data": Kind("data.kind", "primus.data.base:DataSource"),
    "launchers": Kind("launcher.name", "primus.launchers:Launcher"),
    "objectives": Kind("objective", "primus.objectives:Objective"),
    "backends": Kind("backend.name", "primus.backends.base:Backend"),
    "callbacks": Kind("callbacks", "primus.callbacks:Callback"),
}
MAX_PACKAGE_BYTES = 64 * 2**20
_DISTRIBUTION = "primus_run_plugins"


def task_of(config: Config) -> Task:
    return find("tasks", config.task)


def family_of(config: Config) -> Family:
    return family_named(config.model.family)


@cache
def family_named(name: str) -> Family:
    """Returns the family with that name.

    A family whose plug-in is missing is taken for a plain decoder, so that its stored runs can still be shown. A
    backend refuses to build it.
    """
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
    """Returns the one instance of the plug-in with that name. A built-in one beats another package's."""
    if built_in := _built_in(kind, name):
        return built_in()
    if entry := installed().get((kind, name)):
        return _load(kind, entry)()
    if kind == "callbacks" and "," in name:
        raise Refusal(f"callbacks={name} is one name. For several, write 'callbacks=[{name}]'.")
    known = built_in_names(kind) + [each for of, each in installed() if of == kind]
    raise Refusal(
        f"{KINDS[kind].key}={name} is not one of {', '.join(known)}.{did_you_mean(name, known)} "
        f"If it is a plug-in's, install the package that has it among its primus.{kind} entry points."
    )


def built_in_names(kind: str) -> list[str]:
    modules = pkgutil.iter_modules(import_module(f"primus.{kind}").__path__)
    return [each.name for each in modules if _built_in(kind, each.name)]


def exists(kind: str, name: str) -> bool:
    return bool(_built_in(kind, name)) or (kind, name) in installed()


def plugins_in_use(config: Config) -> list[EntryPoint]:
    """Returns the entry points of other packages that the run needs."""
    named = {kind: attrgetter(each.key)(config) for kind, each in KINDS.items()}
    named["objectives"] = _objective_name(config)
    used = {(kind, name) for kind, names in named.items() for name in ([names] if isinstance(names, str) else names)}
    return [entry for key, entry in installed().items() if key in used and not _built_in(*key)]


def plugin_of(entry: EntryPoint) -> Any:
    """Returns the instance of the plug-in that an entry point names."""
    return find(entry.group.removeprefix("primus."), entry.name)


def native_key_hint(key: str) -> str | None:
    """Returns a sentence on what to type in place of a key of TorchTitan or Megatron, or None for any other key."""
    hints = (find("backends", name).native_key_hint(key) for name in sorted(built_in_names("backends"), reverse=True))
    return next(filter(None, hints), None)


@cache
def installed() -> dict[tuple[str, str], EntryPoint]:
    """Returns other packages' entry points, by kind and name. If two have one name, the first on the path counts."""
    entries = importlib.metadata.entry_points()
    return {(kind, each.name): each for kind in KINDS for each in list(entries.select(group=f"primus.{kind}"))[::-1]}


def package_path(entry: EntryPoint) -> Path | None:
    """Returns the folder, or the single file, of the entry point's top-level package, without importing it."""
    spec = importlib.util.find_spec(entry.module.partition(".")[0])
    if spec and spec.submodule_search_locations:
        return Path(next(iter(spec.submodule_search_locations)))
    return Path(spec.origin) if spec and spec.origin else None


def package_files(config: Config) -> dict[str, bytes]:
    """Returns the files of the run's plug-in packages by path, with the entry points to find them by.

    They are copied into the run's folder, which reaches every node and container. So a later edit to a package does
    not change a queued run.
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
    """Puts a run's copy of its `package_files` before whatever is installed. Call it before anything is looked up."""
    if folder.is_dir():
        sys.path.insert(0, str(folder))
        sys.dont_write_bytecode = True
        installed.cache_clear()


def _built_in(kind: str, name: str) -> type | None:
    if not name.isidentifier() or name.startswith("_") or not importlib.util.find_spec(f"primus.{kind}.{name}"):
        return None
    members = vars(import_module(f"primus.{kind}.{name}")).values()
    return next((each for each in members if isinstance(each, type) and vars(each).get("name") == name), None)


def _load(kind: str, entry: EntryPoint) -> Any:
    """Returns the class that an entry point names, or refuses an entry point that cannot serve as that kind."""
    plug_in, base = f"The plug-in {entry.name} ({entry.value})", pkgutil.resolve_name(KINDS[kind].base_class)
    try:
        loaded = entry.load()
    except Exception as error:
        raise Refusal(
            f"{plug_in} cannot be loaded: {type(error).__name__}: {error}. Mend its package, or install what it needs."
        ) from error
    if not (isinstance(loaded, type) and issubclass(loaded, base)):
        raise Refusal(
            f"{plug_in} is not a subclass of primus.api.{base.__name__}, as an entry point in primus.{kind} must be. "
            "Derive a class from that, and name it in the entry point as MODULE:CLASS."
        )
    if missing := sorted(getattr(loaded, "__abstractmethods__", ())):
        raise Refusal(f"{plug_in} lacks methods that every {base.__name__} needs. Add {', '.join(missing)}.")
    if not hasattr(loaded, "name"):
        raise Refusal(f'{plug_in} has no name. Add name = "{entry.name}" to its class.')
    return loaded
