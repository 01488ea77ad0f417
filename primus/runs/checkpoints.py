"""The `checkpoints/` folder: which checkpoints are whole, and which may go.

A checkpoint is written under a hidden name, given a manifest of its files' checksums, and then renamed.
"""

import contextlib
import fcntl
import json
import os
import re
import shutil
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

from primus.config.schema import Config
from primus.errors import Refusal
from primus.runs.files import flush_to_disk, read_json, write_json
from primus.runs.folder import CONFIG, RunFolder, find_config_damage, read_config_file

MANIFEST = "manifest.json"
POSITION = "position.json"
TOKENIZER = "tokenizer"
BASE = "base"
"""The folder with the settings of the Hugging Face model that the weights descend from."""
FROZEN = "base.json"
"""Names the weights that a LoRA's checkpoint leaves out."""
TEMPLATE = "chat_template.jinja"
Checksums = dict[str, dict[str, int]]
_DRAFT_PREFIX = ".draft-"
_NAMES = (MANIFEST, POSITION, CONFIG, TOKENIZER, BASE, FROZEN, TEMPLATE)
_OURS = re.compile("|".join([r"\..*|.*\.distcp", *map(re.escape, _NAMES)]))


def checkpoint_dir(folder: RunFolder, step: int) -> Path:
    return folder.checkpoints / f"step-{step}"


def keep_mark(folder: RunFolder, step: int) -> Path:
    """While this file is there, the checkpoint is never retired."""
    return folder.checkpoints / f"keep-{step}"


def draft_dir(folder: RunFolder, step: int) -> Path:
    return folder.checkpoints / f"{_DRAFT_PREFIX}{step}"


def checkpoint_config(folder: RunFolder, step: int) -> Config:
    """The settings that trained up to the step, whatever was asked of the run afterwards."""
    for each in [each for each in reversed(folder.saved_steps()) if each <= step]:
        if is_intact(checkpoint_dir(folder, each), CONFIG):
            return read_config_file(checkpoint_dir(folder, each) / CONFIG, folder.path)
    if find_config_damage(folder.first_config_file):
        return folder.read_config()
    return read_config_file(folder.first_config_file, folder.path)


def trained_config(folder: RunFolder) -> Config:
    """That of the newest checkpoint, or of the run if it has none but its parent's."""
    steps = folder.saved_steps()
    with contextlib.suppress(Refusal):
        if steps and (own := folder.read_config()).branch.step == steps[-1]:
            return own
    return checkpoint_config(folder, steps[-1]) if steps else folder.read_config()


def is_intact(checkpoint: Path, name: str) -> bool:
    """Of one small file, without reading the others."""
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


def publish(folder: RunFolder, step: int, files: Checksums, keep: int, *, is_milestone: bool = False) -> None:
    """Makes a finished draft visible, and only then removes the oldest."""
    draft = draft_dir(folder, step)
    write_json(draft / MANIFEST, {"step": step, "files": files})
    flush_to_disk(draft)
    if is_milestone:
        keep_mark(folder, step).write_text("This step is a milestone. Remove this file to let it go.\n")
    draft.rename(checkpoint_dir(folder, step))
    flush_to_disk(folder.checkpoints)
    for old in [each for each in folder.saved_steps() if each <= step][:-keep]:
        if keep_mark(folder, old).exists():
            continue
        with contextlib.suppress(OSError):  # it is in use or write-protected; the next save tries again
            _retire(folder, old)


@contextlib.contextmanager
def in_use(checkpoint: Path) -> Iterator[None]:
    """Keeps a live run from retiring the checkpoint."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # `find_damage` reports one that has already gone
            fcntl.flock(stack.enter_context((checkpoint / MANIFEST).open("rb")), fcntl.LOCK_SH)
        yield


def _retire(folder: RunFolder, step: int) -> None:
    checkpoint = checkpoint_dir(folder, step)
    if checkpoint.is_symlink():  # what it leads to is the user's archive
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
        for theirs in [each for each in checkpoint.iterdir() if not _OURS.fullmatch(each.name)]:
            (kept := folder.checkpoints / f"files-from-step-{step}").mkdir(exist_ok=True)
            theirs.rename(kept / theirs.name)
        # Hidden first, so that a kill half-way leaves nothing that looks whole.
        hidden = checkpoint.rename(draft_dir(folder, step))
    shutil.rmtree(hidden)


def remove_drafts(folder: RunFolder) -> None:
    for draft in folder.checkpoints.glob(f"{_DRAFT_PREFIX}*"):
        if draft.is_symlink():
            draft.unlink()
        else:
            shutil.rmtree(draft, ignore_errors=True)


def set_aside(folder: RunFolder, step: int) -> Path:
    """Keeps a damaged checkpoint for inspection, under a name that no resume or pruning looks at."""
    return checkpoint_dir(folder, step).rename(folder.checkpoints / f"damaged-{step}-{int(time.time())}")


def find_damage(checkpoint: Path, files: Checksums | None = None) -> str | None:
    """What is wrong with a checkpoint, if anything; or with some of the files that its manifest lists."""
    if (files := listed_files(checkpoint) if files is None else files) is None:
        return f"{MANIFEST} is missing or unreadable"
    for name, expected in files.items():
        if not (checkpoint / name).is_file():
            return f"{name} is missing"
        if checksum(checkpoint / name) != expected:
            return f"{name} is not as it was written"
    return None


def listed_files(checkpoint: Path) -> Checksums | None:
    try:
        return dict(sorted(json.loads((checkpoint / MANIFEST).read_bytes())["files"].items()))
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        return None
