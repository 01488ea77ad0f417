"""Lists what is in the caches and which runs use it, and removes the rest. It touches only what Primus wrote."""

import contextlib
import functools
import glob
import os
import re
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from primus.config.places import latents_cache, user_cache
from primus.config.schema import Config
from primus.config.schema.launch import listed
from primus.data.cache.store import (
    CHECKSUMS,
    FORMAT_VERSION,
    IN_PARTS,
    INDEX,
    PARTS,
    USED,
    Index,
    parts_listed,
    read_index,
)
from primus.data.video.listing import LISTING, listed_files
from primus.io.files import read_json
from primus.jobs.status import observe
from primus.plan import winners
from primus.plugins import family_of, source_of, task_of
from primus.runs.folder import RunFolder
from primus.runs.result import readable_config

IDLE_DAYS = 30
"""The age at which unused compiled kernels are pruned. Which run needs them cannot be told without torch."""
_KEY = re.compile(r"[0-9a-f]{32}(\.partial-[0-9a-f]{32})?")
_NEVER_PRUNED = {
    "measurements": "what task=measure found",
    "shapes": "sizes of models on the Hub",
    "digests": "hashes of large files",
    "tokenizers": "as transformers reads them",
    "revisions": "commits of datasets on the Hub",
    "home": "containers' HOME",
}


@dataclass(frozen=True)
class Entry:
    """One item in a cache, as the `cache` command lists it."""

    kind: str
    what: str
    path: Path
    bytes: int
    used_by: tuple[Path, ...] = ()
    """The folders of the runs that use the entry."""
    unused: tuple[Path, ...] = ()
    """The paths that pruning removes: the whole entry, or some of its files."""
    unused_bytes: int = 0
    is_awaited: bool = False
    """True if the entry is kept for a run that has yet to start."""


@dataclass(frozen=True)
class User:
    """A run that may use entries of the caches."""

    folder: RunFolder
    config: Config
    is_live: bool
    has_completed: bool
    token_folders: frozenset[str]
    """The names of the token cache's folders that the run's latest start read."""


def users_of(runs: Sequence[RunFolder]) -> list[User]:
    configs = ((seen, readable_config(seen.folder)) for seen in observe(runs))
    return [
        User(seen.folder, config, seen.is_live, seen.result.status == "completed", _token_folders(seen.folder))
        for seen, config in configs
        if config
    ]


def _token_folders(run: RunFolder) -> frozenset[str]:
    return frozenset(Path(each).name for each in (read_json(run.caches_file) or {}).get("folders", ()))


def entries(users: Sequence[User], cache_dir: Path | None, *, takes_prepared: bool = False) -> list[Entry]:
    """Returns the entries of a `data.cache_dir`, or else of the user's cache."""
    root = user_cache()
    found = list(_tokens(cache_dir or root / "tokens", users, takes_prepared=takes_prepared))
    found += _latents(cache_dir or root / "latents", users)
    if not cache_dir:
        found += [each for kind in ("kernels", "aiter") for each in _compiled(root / kind, users)]
        found += _winners(root / winners.FOLDER)
        kept = {name: what for name, what in _NEVER_PRUNED.items() if (root / name).is_dir()}
        found += [_entry(name, what, root / name) for name, what in kept.items()]
    return found


def prune(entry: Entry) -> bool:
    """Removes the entry's unused paths. Returns False, and removes nothing, if a job is writing the entry."""
    with contextlib.ExitStack() as held:
        if entry.kind == "tokens" and entry.unused:
            try:
                held.enter_context(_lock_of(entry.path))
            except Timeout:
                return False
            (entry.path / INDEX).unlink(missing_ok=True)  # so that an interruption leaves no valid cache
        for path in entry.unused:
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    return True


def _lock_of(folder: Path) -> BaseFileLock:
    """Returns the lock that a job holds while it writes a folder of tokens or its draft."""
    beside = folder.parent.parent if folder.parent.name == "drafts" else folder.parent
    return FileLock(beside / f"{folder.name[:32]}.lock", timeout=0)


def _is_being_written(folder: Path) -> bool:
    try:
        with _lock_of(folder):
            return False
    except OSError as error:  # another user's lock cannot be opened
        return isinstance(error, Timeout)


def _entry(kind: str, what: str, path: Path, users: Iterable[User] = (), unused: Iterable[Path] = ()) -> Entry:
    """Builds an entry. Another user's files never count as unused, since that user's runs are not known here."""
    removable = tuple(each for each in unused if each.lstat().st_uid == os.getuid() and not each.is_symlink())
    used_by = tuple(each.folder.path for each in users)
    return Entry(kind, what, path, _size(path), used_by, removable, sum(map(_size, removable)))


def _files(path: Path) -> list[Path]:
    return [Path(folder, name) for folder, _, names in os.walk(path) for name in names] if path.is_dir() else [path]


def _size(path: Path) -> int:
    total = 0
    for file in _files(path):
        with contextlib.suppress(FileNotFoundError):  # a job has just renamed its draft
            total += file.lstat().st_size
    return total


def _keyed(*folders: Path) -> list[Path]:
    return sorted(
        each for folder in folders for each in folder.glob("*") if _KEY.fullmatch(each.name) and each.is_dir()
    )


def _is_a_token_cache(folder: Path) -> bool:
    """Returns whether Primus wrote the folder.

    Other libraries also name their folders by a hash, and put an `index.json` inside.
    """
    if (index := read_json(folder / INDEX)) is None:
        return "." in folder.name or (folder / CHECKSUMS).exists()
    return index.get("format_version") in (FORMAT_VERSION, IN_PARTS) and index.keys() >= {"tokenizer", "sha256"}


def _tokens(root: Path, users: Sequence[User], *, takes_prepared: bool) -> Iterator[Entry]:
    folders = _keyed(root, root / PARTS, root / PARTS / "drafts")
    indexes = {each: read_index(each) for each in folders if _is_a_token_cache(each)}
    finished = {folder: index for folder, index in indexes.items() if index and "." not in folder.name}
    using = {each: [user for user in users if _reads(user, index, each)] for each, index in finished.items()}
    is_gone = functools.cache(_is_gone)
    awaited = {
        folder
        for folder, index in finished.items()
        if not (takes_prepared or (folder / USED).exists() or is_gone(index.source) or _is_outdated(index, folder))
    }
    for folder, index in finished.items():  # a part serves every source that lists it
        for part in parts_listed(folder, index):
            using.setdefault(part, []).extend(using[folder])
            awaited.update([part] if folder in awaited else [])
    for folder in indexes:
        if folder not in finished and _is_being_written(folder):
            yield _entry("tokens", "being written", folder)
            continue
        known = finished.get(folder)
        what = f"{known.source}, by {known.tokenizer}" if known else "unfinished or damaged"
        readers = list({user.folder: user for user in using.get(folder, ())}.values())
        entry = _entry("tokens", what, folder, readers, [] if readers or folder in awaited else [folder])
        yield replace(entry, is_awaited=folder in awaited and not readers)


def _reads(user: User, index: Index, folder: Path) -> bool:
    """Returns whether a run reads a token cache, or may read it.

    A run that has not listed the caches that it read is matched by the names of its text and its tokenizer.
    """
    data = user.config.data
    is_named = index.source in (*listed(data.path or ()), data.eval_path) and index.tokenizer == data.tokenizer
    return (is_named or folder.name in user.token_folders) and (user.is_live or not _is_outdated(index, folder))


def _is_outdated(index: Index, folder: Path) -> bool:
    """Returns whether the source is one file, and has been written since it was tokenised."""
    source = Path(index.source)
    return os.path.isfile(source) and (folder / INDEX).stat().st_mtime < source.stat().st_mtime < time.time()  # noqa: PTH113


def _is_gone(source: str) -> bool:
    """Returns whether a cache's source files are gone, without which it cannot be found. A Hub name is never gone."""
    matches = glob.iglob(source, recursive=True)  # noqa: PTH207 (Path.glob takes no absolute pattern)
    return Path(source).is_absolute() and not os.path.lexists(source) and next(matches, None) is None


def _latents(root: Path, users: Sequence[User]) -> Iterator[Entry]:
    """Yields the entries of the latents cache.

    A run that is still encoding has listed no files, so it keeps them all.
    """
    of_video = [each for each in users if family_of(each.config).reads_latents]
    listings = [(each, listed_files(each.folder.path)) for each in of_video]
    here = [each for each in of_video if latents_cache(each.config).resolve() == root.resolve()]
    encoding = [each for each in here if each.is_live or _was_cut_off(each)]
    for folder in _keyed(root):
        if files := [each for each in folder.glob("??/*.npy") if _KEY.fullmatch(each.stem.lstrip("."))]:
            names = {each.name for each in files}
            using = [(user, kept) for user, kept in listings if user in encoding or not kept.isdisjoint(names)]
            used = names if encoding else set().union(*(kept for _, kept in using))
            unused = [each for each in files if each.name not in used]
            yield _entry("latents", f"{len(files):,} clips and captions", folder, [user for user, _ in using], unused)


def _was_cut_off(user: User) -> bool:
    """Returns whether the run's latest start ended before it had listed its clips."""
    if source_of(user.config).is_synthetic or not task_of(user.config).reads_data or user.has_completed:
        return False
    listing = user.folder.path / LISTING
    return not listing.is_file() or listing.stat().st_mtime < user.folder.config_file.stat().st_mtime


def _winners(root: Path) -> Iterator[Entry]:
    for file in sorted(root.glob("*.json")):
        job, winner = file.stem.rpartition("-")[0], winners.read_winner(file)
        how = "expired" if not winner else "backed off to" if winner.backed_off else "timed fastest"
        yield _entry(root.name, f"settings for {job}, {how}", file, unused=[] if winner else [file])


def _compiled(root: Path, users: Sequence[User]) -> Iterator[Entry]:
    live = [each for each in users if each.is_live and (each.config.train.compile or not each.config.on_cpu)]
    for path in sorted(root.glob("*")):
        times = [max(each.lstat().st_atime, each.lstat().st_mtime) for each in _files(path)]
        days = int((time.time() - max(times, default=path.lstat().st_mtime)) / 86400)
        is_idle = days >= IDLE_DAYS and not live
        yield _entry(
            root.name, f"idle for {IDLE_DAYS} days" if is_idle else "in recent use", path, live, [path] * is_idle
        )
