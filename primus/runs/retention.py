"""Decides which checkpoints a run keeps, and removes the others."""

import contextlib
import fcntl
import hashlib
import os
import re
import shutil
import time
from collections.abc import Collection
from pathlib import Path

from primus.errors import Refusal
from primus.runs.checkpoints import MANIFEST, SMALL_FILES, checkpoint_dir, draft_dir, keep_mark
from primus.runs.folder import RunFolder
from primus.runs.result import read_result

_WRITTEN_BY_PRIMUS = re.compile("|".join([r"\..*|.*\.distcp", *map(re.escape, SMALL_FILES)]))
_HELD = "held-"
_UNSEEN_SECONDS = 7 * 24 * 3600
"""How long a step is held for a run whose folder cannot be seen, for example from inside a container."""


def prune(folder: RunFolder, step: int, keep: int, spared: Collection[int] = ()) -> None:
    """Removes the checkpoints before the `keep` newest up to that step, unless they are spared, marked or held."""
    kept = {*spared, *release_holds(folder)}
    for old in [each for each in folder.saved_steps() if each <= step][:-keep]:
        if old not in kept and not keep_mark(folder, old).exists():
            with contextlib.suppress(OSError):  # it is in use or write-protected; the next save tries again
                _remove(folder, old)


def hold_mark(source: RunFolder, step: int, holder: Path) -> Path:
    """Returns the path of the file that keeps a step of `source` while the run in `holder` needs it."""
    return source.checkpoints / f"{_HELD}{step}" / hashlib.sha256(os.fsencode(holder)).hexdigest()[:16]


def hold(source: RunFolder, step: int, holder: Path) -> None:
    """Keeps `source` from pruning the step while the run in `holder` needs it."""
    mark = hold_mark(source, step, holder)
    if not mark.parent.exists():  # this machine may see runs that the source's ranks cannot
        release_holds(source)
    mark.parent.mkdir(exist_ok=True)
    mark.write_bytes(os.fsencode(holder))


def release_holds(source: RunFolder) -> set[int]:
    """Removes the marks that are no longer needed. Returns the steps that are still held."""
    held = set()
    for marks in source.checkpoints.glob(f"{_HELD}[1-9]*/"):
        with contextlib.suppress(OSError):
            for mark in marks.iterdir():
                if _is_needed(mark):
                    break
                mark.unlink()
            marks.rmdir()
        if marks.exists() and (step := marks.name.removeprefix(_HELD)).isdecimal():
            held.add(int(step))
    return held


def _is_needed(mark: Path) -> bool:
    """Returns whether the run that made a mark still needs the step.

    A run needs its starting weights until it has saved a checkpoint, or will not start again.
    """
    holder = RunFolder(Path(os.fsdecode(mark.read_bytes())))
    with contextlib.suppress(Refusal):
        if holder.path.is_absolute() and holder.holds_run():
            result = read_result(holder)
            has_ended = result.status in ("completed", "skipped") or (result.is_final and not result.steps)
            return not (has_ended or holder.saved_steps())
    return time.time() - mark.stat().st_mtime < _UNSEEN_SECONDS


def _remove(folder: RunFolder, step: int) -> None:
    checkpoint = checkpoint_dir(folder, step)
    if checkpoint.is_symlink():  # its target is the user's archive, so only the link is removed
        checkpoint.unlink()
        return
    if not os.access(checkpoint, os.W_OK):
        return
    with contextlib.ExitStack() as stack:
        try:
            fcntl.flock(stack.enter_context((checkpoint / MANIFEST).open("r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise
        except OSError:
            pass  # it has no manifest, or the file system has no locks
        if keep_mark(folder, step).exists() or (folder.checkpoints / f"{_HELD}{step}").exists():
            return  # a launch marked the step after `prune` looked, and has released its lease since
        for foreign in [each for each in checkpoint.iterdir() if not _WRITTEN_BY_PRIMUS.fullmatch(each.name)]:
            (kept := folder.checkpoints / f"files-from-step-{step}").mkdir(exist_ok=True)
            foreign.rename(kept / foreign.name)
        # The folder is hidden first, so that a kill half-way leaves nothing that looks like a checkpoint.
        hidden = checkpoint.rename(draft_dir(folder, step))
    shutil.rmtree(hidden)
