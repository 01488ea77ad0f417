"""The `checkpoints/` folder: which checkpoints are whole, and which may go.

A checkpoint is written under a hidden name, given a manifest of its files' checksums, and then renamed.
"""

import json
import re
import shutil
import time
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from primus.runs.files import flush_to_disk, write_json
from primus.runs.folder import RunFolder

MANIFEST = "manifest.json"
_DRAFT_PREFIX = ".draft-"


def checkpoint_dir(folder: RunFolder, step: int) -> Path:
    return folder.checkpoints / f"step-{step}"


def draft_dir(folder: RunFolder, step: int) -> Path:
    return folder.checkpoints / f"{_DRAFT_PREFIX}{step}"


def saved_steps(folder: RunFolder) -> list[int]:
    names = (re.fullmatch(r"step-([1-9]\d*)", path.name) for path in folder.checkpoints.glob("step-*"))
    return sorted(int(name[1]) for name in names if name)


def checksum(path: Path) -> dict[str, int]:
    size = crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            size, crc = size + len(block), zlib.crc32(block, crc)
    return {"bytes": size, "crc32": crc}


def publish(folder: RunFolder, step: int, files: dict[str, dict[str, int]], keep: int) -> None:
    """Makes a finished draft visible, and only then removes the oldest."""
    draft = draft_dir(folder, step)
    write_json(draft / MANIFEST, {"step": step, "files": files})
    flush_to_disk(draft)
    draft.rename(checkpoint_dir(folder, step))
    flush_to_disk(folder.checkpoints)
    for old in saved_steps(folder)[:-keep]:
        # Hidden first, so that a kill half-way leaves nothing that looks whole.
        shutil.rmtree(checkpoint_dir(folder, old).rename(draft_dir(folder, old)))


def remove_drafts(folder: RunFolder) -> None:
    for draft in folder.checkpoints.glob(f"{_DRAFT_PREFIX}*"):
        shutil.rmtree(draft, ignore_errors=True)


def set_aside(folder: RunFolder, step: int) -> Path:
    """Keeps a damaged checkpoint for inspection, under a name that no resume or pruning looks at."""
    return checkpoint_dir(folder, step).rename(folder.checkpoints / f"damaged-{step}-{int(time.time())}")


def find_damage(checkpoint: Path, share: int = 0, shares: int = 1) -> str | None:
    """What is wrong with a checkpoint, if anything. Ranks can each take a share of the files."""
    try:
        files: Iterable[tuple[str, Any]] = sorted(json.loads((checkpoint / MANIFEST).read_bytes())["files"].items())
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        return f"{MANIFEST} is missing or unreadable"
    for name, expected in list(files)[share::shares]:
        if not (checkpoint / name).is_file():
            return f"{name} is missing"
        if checksum(checkpoint / name) != expected:
            return f"{name} is not as it was written"
    return None
