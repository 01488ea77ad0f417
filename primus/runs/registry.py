"""Remembers where this user's runs are, so that pruning a cache can spare what they use."""

import contextlib
import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from primus.config.places import user_cache
from primus.runs.folder import RunFolder


def register(folder: RunFolder) -> None:
    """Links the run from the user's cache. It ignores a read-only cache, which cannot be pruned either."""
    with contextlib.suppress(OSError):
        (links := user_cache() / "runs").mkdir(parents=True, exist_ok=True)
        (links / hashlib.sha256(bytes(folder.path)).hexdigest()[:32]).symlink_to(folder.path)


def known_runs(places: Sequence[Path]) -> list[RunFolder]:
    """Returns the registered runs that are still where they started, and all runs under `places`."""
    registered = (RunFolder(link.readlink()) for link in user_cache().glob("runs/*") if link.is_symlink())
    found = [*filter(RunFolder.holds_run, registered), *(run for place in places for run in _runs_under(place))]
    return list({run.path.resolve(): run for run in found}.values())


def _runs_under(place: Path) -> Iterator[RunFolder]:
    for path, folders, _ in os.walk(place):
        if (run := RunFolder(Path(path))).holds_run():
            folders.clear()
            yield run
        yield from filter(RunFolder.holds_run, (RunFolder(each) for each in Path(path).iterdir() if each.is_symlink()))
