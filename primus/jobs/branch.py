"""Copies what a branch needs from its parent's folder, so that it no longer depends on that folder."""

import contextlib
import dataclasses
import itertools
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from primus.config.schema import RunConfig
from primus.io.files import Record, atomic_folder, flush_to_disk, records, write_atomically
from primus.runs.checkpoints import (
    MANIFEST,
    checkpoint_config,
    checkpoint_dir,
    draft_dir,
    in_use,
    is_intact,
    listed_files,
)
from primus.runs.folder import CONFIG, RunFolder, stored_config_yaml
from primus.runs.metrics import Curve, steps_of
from primus.runs.result import Result, read_result
from primus.runs.tuning import Tuning, tuning_of

_DRAWN = ("step", "loss", "grad_norm", "lr", "tokens")


def inherited(result: Result, config: RunConfig) -> Result:
    """Returns a branch's first result. It keeps the parent's kernels, without which its numbers would differ."""
    source = read_result(RunFolder(Path(config.branch.parent or "")))
    parent = {"run_dir": source.run_dir, "run_id": source.run_id, "name": source.name, "step": config.branch.step}
    given = sorted({*source.given, *tuning_of(source).given})  # a back-off must leave them alone here too
    return dataclasses.replace(
        result,
        parent=parent,
        steps_done=config.branch.step,
        kernels=source.kernels,
        hardware=source.hardware,
        tuning=dataclasses.asdict(Tuning(given)),
    )


def take_from_parent(folder: RunFolder, config: RunConfig, note_new: Callable[[Path], None]) -> None:
    """Copies the parent's checkpoint, its curve and any reference scores into the branch's folder.

    `note_new` is called with each file before the file is written.
    """
    parent, step = RunFolder(Path(config.branch.parent or "")), config.branch.step
    note_new(folder.parent_curve_file)
    write_atomically(folder.parent_curve_file, "".join(f"{json.dumps(each)}\n" for each in _curve(parent, step)))
    source, target = checkpoint_dir(parent, step), checkpoint_dir(folder, step)
    for scores in parent.path.glob("reference/[!.]*"):
        note_new(copy := folder.path / scores.relative_to(parent.path))
        _link_or_copy(scores, copy)
    if not is_intact(source, CONFIG):
        write_atomically(folder.first_config_file, stored_config_yaml(checkpoint_config(parent, step)))
    names = [*(listed_files(source) or ()), MANIFEST]
    for name in names:
        note_new(target / name)
    with in_use(source), atomic_folder(target, draft=draft_dir(folder, step)) as draft:
        for name in names:
            _link_or_copy(source / name, draft / name)


def _link_or_copy(source: Path, target: Path) -> None:
    """Copies a file, or hard-links it if it holds tensors and the file system allows that.

    A link is safe because nothing ever writes in a checkpoint's files.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    if source.suffix == ".distcp":
        with contextlib.suppress(OSError):
            return os.link(source, target)
    flush_to_disk(Path(shutil.copyfile(source, target)))


def _curve(parent: RunFolder, step: int) -> list[Record]:
    """Returns as many of the parent's metrics up to the step as a chart can show."""
    curve, last = Curve(), list[Record]()
    lines = itertools.chain(records(parent.parent_curve_file), steps_of(parent))
    for line in itertools.takewhile(lambda each: each["step"] <= step, lines):
        curve.add(line)
        last = [line]
    drawn = curve.lines if curve.lines[-1:] == last else curve.lines + last
    return [{name: line[name] for name in _DRAWN if name in line} for line in drawn]
