"""Manages a run's `checkpoints/` folder: which checkpoints are intact, and which are in use.

A checkpoint is written under a hidden name, given a manifest of its files' checksums, and then renamed.
"""

import contextlib
import fcntl
import json
import shutil
import time
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path

from primus.config.schema import Config
from primus.errors import Refusal
from primus.io.files import Record, publish_folder, read_json, write_json
from primus.runs import migrate
from primus.runs.config_file import find_config_damage
from primus.runs.folder import CONFIG, RunFolder

MANIFEST = "manifest.json"
POSITION = "position.json"
HEALTH = "health"
MADE_TOKENS = "made_tokens"
"""The key of a position that counts the tokens trained on so far, if the objective made the batches."""
"""The key in `position.json` of the recent losses and the spikes."""
TOKENIZER = "tokenizer"
BASE = "base"
"""The folder with the settings of the Hugging Face model that the weights descend from."""
FROZEN = "base.json"
"""The file that names the frozen weights, which a LoRA's checkpoint leaves out."""
TEMPLATE = "chat_template.jinja"
Checksums = dict[str, dict[str, int]]
_DRAFT_PREFIX = ".draft-"
SMALL_FILES = (MANIFEST, POSITION, CONFIG, TOKENIZER, BASE, FROZEN, TEMPLATE)
"""The files and folders that Primus writes in a checkpoint beside its tensors."""


def checkpoint_dir(folder: RunFolder, step: int) -> Path:
    return folder.checkpoints / f"step-{step}"


def keep_mark(folder: RunFolder, step: int) -> Path:
    """Returns the path of the file that keeps the step's checkpoint from ever being pruned."""
    return folder.checkpoints / f"keep-{step}"


def draft_dir(folder: RunFolder, step: int) -> Path:
    return folder.checkpoints / f"{_DRAFT_PREFIX}{step}"


def checkpoint_config(folder: RunFolder, step: int) -> Config:
    """Returns the settings that the run trained with up to the step, even if a later start changed them."""
    for each in [each for each in reversed(folder.saved_steps()) if each <= step]:
        with in_use(checkpoint := checkpoint_dir(folder, each)):
            if is_intact(checkpoint, CONFIG):
                return folder.read_config(checkpoint / CONFIG)
    if find_config_damage(folder.first_config_file):
        return folder.read_config()
    return folder.read_config(folder.first_config_file)


def trained_config(folder: RunFolder) -> Config:
    """Returns the config of the run's newest checkpoint.

    A run without a checkpoint, or a branch that has only its parent's, gives its `config.yaml`.
    """
    steps = folder.saved_steps()
    with contextlib.suppress(Refusal):
        if steps and (config := folder.read_config()).branch.step == steps[-1]:
            return config
    return checkpoint_config(folder, steps[-1]) if steps else folder.read_config()


def read_position(checkpoint: Path) -> Record:
    """Returns the loader's position and the recent losses. The record is empty if `position.json` cannot be read."""
    return migrate.upgrade_position(read_json(checkpoint / POSITION) or {})


def is_intact(checkpoint: Path, name: str) -> bool:
    """Checks one small file of a checkpoint against the manifest, without reading the other files."""
    try:
        return checksum(checkpoint / name) == (read_json(checkpoint / MANIFEST) or {})["files"][name]
    except (OSError, KeyError, TypeError):
        return False


def checksum(path: Path) -> dict[str, int]:
    size = crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            size, crc = size + len(block), zlib.crc32(block, crc)
    return {"bytes": size, "crc32": crc}


def publish(folder: RunFolder, step: int, files: Checksums, *, is_milestone: bool = False) -> None:
    """Writes the manifest of a finished draft, and renames the draft to the step's checkpoint."""
    draft = draft_dir(folder, step)
    write_json(draft / MANIFEST, {"step": step, "files": files})
    if is_milestone:
        keep_mark(folder, step).write_text("This step is a milestone. Remove this file to let it go.\n")
    publish_folder(draft, checkpoint_dir(folder, step))


@contextlib.contextmanager
def in_use(checkpoint: Path) -> Iterator[None]:
    """Keeps a live run from pruning the checkpoint while the block runs."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # `find_damage` reports a checkpoint that is already gone
            fcntl.flock(stack.enter_context((checkpoint / MANIFEST).open("rb")), fcntl.LOCK_SH)
        yield


class Lease:
    """Keeps a checkpoint `in_use` until it is released, or until nothing refers to the lease any more."""

    def __init__(self, checkpoint: Path) -> None:
        stack = contextlib.ExitStack()
        stack.enter_context(in_use(checkpoint))
        self.release = weakref.finalize(self, stack.close)


_leases: weakref.WeakValueDictionary[Path, Lease] = weakref.WeakValueDictionary()


def lease(checkpoint: Path) -> Lease:
    """Returns a lease on the checkpoint.

    All callers share one lease, since a sweep may have more points than a process may have open files.
    """
    if not ((taken := _leases.get(checkpoint)) and taken.release.alive):
        _leases[checkpoint] = taken = Lease(checkpoint)
    return taken


def remove_drafts(folder: RunFolder) -> None:
    for draft in folder.checkpoints.glob(f"{_DRAFT_PREFIX}*"):
        if draft.is_symlink():
            draft.unlink()
        else:
            shutil.rmtree(draft, ignore_errors=True)


def set_aside(folder: RunFolder, step: int) -> Path:
    """Renames a damaged checkpoint, so that it can be inspected and neither a resume nor pruning looks at it."""
    return checkpoint_dir(folder, step).rename(folder.checkpoints / f"damaged-{step}-{int(time.time())}")


def find_damage(checkpoint: Path, files: Checksums | None = None) -> str | None:
    """Returns what is wrong with a checkpoint, or None. `files` limits the check to a part of its manifest."""
    if (files := listed_files(checkpoint) if files is None else files) is None:
        return f"{MANIFEST} is missing or unreadable"
    for name, expected in files.items():
        if not (checkpoint / name).is_file():
            return f"{name} is missing"
        if checksum(checkpoint / name) != expected:
            return f"{name} is not as it was written"
    return None


def listed_files(checkpoint: Path) -> Checksums | None:
    """Returns the checksums in a checkpoint's manifest, or None if the manifest is missing or damaged."""
    try:
        return dict(sorted(json.loads((checkpoint / MANIFEST).read_bytes())["files"].items()))
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        return None
