"""Decides which of the host's files a container needs.

Each keeps its path, so that the config means the same inside.
"""

import glob
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from primus.config.places import absolute
from primus.config.schema import RunConfig
from primus.config.schema.launch import listed
from primus.errors import Refusal
from primus.plugins import family_of, source_of, task_of
from primus.weights.base import sources_below

_THE_IMAGES_OWN = {"/", "/bin", "/etc", "/lib", "/lib64", "/opt", "/sbin", "/usr", "/usr/bin", "/usr/lib", "/usr/local"}


@dataclass(frozen=True)
class Mount:
    source: Path
    target: Path
    writable: bool = False

    @classmethod
    def at(cls, path: Path, *, writable: bool = False) -> "Mount":
        return cls(path, path, writable)

    @classmethod
    def parse(cls, text: str) -> "Mount":
        """Parses an entry of `container.mounts`."""
        parts = text.split(":")
        mode = parts.pop() if parts[1:] and parts[-1] in ("ro", "rw") else "rw"
        if len(parts) > 2 or not parts[0] or not all(inside.startswith("/") for inside in parts[1:]):
            raise Refusal(f"container.mounts has {text!r}. Give PATH or PATH:/INSIDE, and add :ro for read-only.")
        return cls(Path(absolute(parts[0])), Path(absolute(parts[-1])), mode == "rw")

    def __str__(self) -> str:
        return f"{self.source}:{self.target}{'' if self.writable else ':ro'}"

    def covers(self, other: "Mount") -> bool:
        """Returns whether this mount already shows the other's files at the same place, with enough access."""
        if not other.target.is_relative_to(self.target) or (other.writable and not self.writable):
            return False
        return self.source / other.target.relative_to(self.target) == other.source


def run_mounts(config: RunConfig) -> list[Mount]:
    """Returns the mounts for the inputs that the config names, and for `container.mounts`."""
    task = task_of(config)
    inputs = source_of(config).inputs(config) if task.reads_data else []
    inputs += [config.data.tokenizer] if config.generates else []
    prompts = [config.generate.prompts, config.generate.image, config.data.chat_template] if task.builds_model else []
    return [*_readable([*inputs, *prompts]), *export_mounts(config)]


def export_mounts(config: RunConfig, ancestor: str | None = None) -> list[Mount]:
    """Returns the mounts that an export needs: the weights, but not the data, which may be gone by then.

    `ancestor` is the model that the weights descend from.
    """
    encoders = family_of(config).encoder_files(config)
    weights = [config.checkpoint.init_from, ancestor, encoders.source if encoders else None, *sources_below(config)]
    weights = weights if task_of(config).builds_model else []
    code = [config.model.hf.source] if config.model.trust_remote_code else []
    return [*_readable([*weights, *code]), *map(Mount.parse, listed(config.container.mounts))]


def fewest(mounts: Iterable[Mount]) -> list[Mount]:
    """Returns the mounts with outer ones first, and without any that another already covers."""
    wanted = {each for mount in mounts for each in _with_real_paths(mount)}
    kept: list[Mount] = []
    for mount in sorted(wanted, key=lambda each: (each.target.parts, not each.writable, str(each))):
        if any(each.covers(mount) for each in kept):
            continue
        if str(mount.target) in _THE_IMAGES_OWN:
            raise Refusal(f"Mounting {mount.target} would hide the image's own. Keep the files in a folder below it.")
        if kept and kept[-1].target == mount.target:
            raise Refusal(
                f"Both {kept[-1].source} and {mount.source} would be mounted at {mount.target}. "
                "Change container.mounts."
            )
        kept.append(mount)
    return kept


def _with_real_paths(mount: Mount) -> list[Mount]:
    """Adds a mount for the resolved path, since a symlink on the way may lie in another mount and lead out of it."""
    if mount.source != mount.target:
        return [mount]
    parts, real = mount.source.parts, Mount.at(mount.source.resolve(), writable=mount.writable)
    if ".." not in parts:
        return [mount, real]
    # `a/../b` is found only where `a` is.
    return [Mount.at(Path(*parts[: parts.index("..")])), real]


def _readable(names: Iterable[str | None]) -> Iterator[Mount]:
    """Yields read-only mounts for paths and globs. A name that is not absolute is on the Hub, and needs none."""
    seen: set[Path] = set()
    for name in names:
        if not name or not name.startswith("/"):
            continue
        matches = [name] if os.path.lexists(name) else glob.glob(name, recursive=True)  # noqa: PTH207 (absolute)
        paths = list(map(Path, matches))
        # One mount for each folder of a glob's files, since there may be thousands.
        deeper = set(paths) if len(paths) == 1 else _links_and_folders({path.parent for path in paths}) & set(paths)
        places = (
            paths if len(paths) == 1 else {each if each in deeper and each.is_dir() else each.parent for each in paths}
        )
        linked = [place for path in sorted(deeper) for place in _linked_from(path, seen)]
        yield from (Mount.at(place) for place in {*places, *linked} if place.exists())


def _linked_from(path: Path, seen: set[Path]) -> Iterator[Path]:
    """Yields the folders that the symlinks at or under a path lead to, as those of a Hugging Face snapshot do."""
    if path in seen or not path.exists():
        return
    seen.add(path)
    if path.is_symlink():
        target = Path(os.path.normpath(path.parent.resolve() / path.readlink()))
        yield target if target.is_dir() else target.parent
        yield from _linked_from(target, seen)
    elif path.is_dir() and os.access(path, os.R_OK):
        for each in sorted(_links_and_folders([path])):
            yield from () if each.name.startswith(".") else _linked_from(each, seen)


def _links_and_folders(folders: Iterable[Path]) -> set[Path]:
    """Returns the symlinks and subfolders in the folders. Every rank asks, so it makes no call for each file."""
    found: set[Path] = set()
    for folder in (each for each in folders if os.access(each, os.R_OK)):
        with os.scandir(folder) as entries:
            found |= {Path(each.path) for each in entries if each.is_symlink() or each.is_dir()}
    return found
