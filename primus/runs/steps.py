"""Finds the checkpoint that a command means: a numbered one, the best one, or the newest."""

import re
from pathlib import Path
from typing import Literal, NamedTuple

from primus.config.places import short_path
from primus.errors import Refusal, one_of
from primus.runs import migrate
from primus.runs.checkpoints import (
    HEALTH,
    POSITION,
    Lease,
    checkpoint_dir,
    is_intact,
    lease,
    listed_files,
    read_position,
)
from primus.runs.folder import RunFolder
from primus.runs.metrics import steps_of

Wanted = int | Literal["best"] | None
EVAL_SET = "eval_set"
"""The key in a line of metrics that names the held-out set. Losses on different sets do not compare."""
_STEPS_SHOWN = 12


class Score(NamedTuple):
    eval_loss: float
    step: int


def split_checkpoint(path: Path) -> tuple[Path, Wanted]:
    """Returns the run and the step of `RUN/checkpoints/step-N` or `RUN/checkpoints/best`. Other paths have no step."""
    named = re.fullmatch(r"step-([1-9]\d{0,11})|best", path.name)
    if named and path.parent.name == "checkpoints" and RunFolder(path.parent.parent).holds_run():
        return path.parent.parent, int(named[1]) if named[1] else "best"
    return path, None


def best_scores(run: RunFolder, current_set: str = "") -> dict[str, Score]:
    """Returns the best checkpoint on each held-out set, by the set's name, with the latest set last."""
    saved, best = set(run.saved_steps()), dict[str, Score]()
    lines = steps_of(run) if saved else ()
    evaluated = [line for line in lines if line["step"] in saved and line.get("eval_loss") is not None]
    for line in migrate.upgrade_evaluations(evaluated, current_set):
        score = Score(line["eval_loss"], line["step"])
        best[line[EVAL_SET]] = min(score, best.pop(line[EVAL_SET], score))
    return best


def best_score(run: RunFolder) -> Score | None:
    return next(reversed(best_scores(run).values()), None)


def step_meant(run: RunFolder, wanted: Wanted, option: str) -> int:
    """Returns the saved step that `wanted` stands for, or refuses.

    `option` is how the user names a step, such as `checkpoint.init_step=`.
    """
    name = short_path(run.path)
    if not (steps := run.saved_steps()):
        raise Refusal(f"{name} has no checkpoint. Train it with checkpoint.every set.")
    if wanted is None:
        _refuse_diverged(run, steps, option)
        return steps[-1]
    if wanted == "best":
        if not (best := best_score(run)):
            raise Refusal(f"{name} has evaluated none of its checkpoints, so none is the best. Train with eval.every.")
        return best.step
    if wanted not in steps:
        nearest = sorted(sorted(steps, key=lambda each: abs(each - wanted))[:_STEPS_SHOWN])
        raise Refusal(
            f"{name} has no checkpoint of step {wanted}. Use {option}{one_of(nearest)}; "
            "checkpoint.keep_every keeps milestones."
        )
    return wanted


def leased_step(run: RunFolder, wanted: Wanted, option: str) -> tuple[int, Lease]:
    """Returns the step that is meant, and a lease that keeps a live run from removing it."""
    while True:
        checkpoint = checkpoint_dir(run, step := step_meant(run, wanted, option))
        taken = lease(checkpoint)
        if step in run.saved_steps():  # otherwise the run has just pruned it for a newer step
            break
    sizes = {checkpoint / name: each["bytes"] for name, each in (listed_files(checkpoint) or {}).items()}
    if not is_intact(checkpoint, POSITION) or any(not at.is_file() or at.stat().st_size != sizes[at] for at in sizes):
        raise Refusal(
            f"{short_path(checkpoint)} is damaged. Restore it from a backup, or give another {option.rstrip(' =')}."
        )
    return step, taken


def diverged_after(run: RunFolder, step: int) -> tuple[bool, int | None]:
    """Returns whether the run had diverged by that checkpoint, and its last healthy step if that is still saved."""
    health = read_position(checkpoint_dir(run, step)).get(HEALTH, {})
    healthy = health.get("healthy_step")
    return health.get("peak") is not None, healthy if healthy in run.saved_steps() else None


def _refuse_diverged(run: RunFolder, steps: list[int], option: str) -> None:
    has_diverged, healthy = diverged_after(run, steps[-1])
    if has_diverged:
        before = f"{option}{healthy} for the last from before that, or " if healthy else ""
        raise Refusal(
            f"{short_path(run.path)} had diverged by its newest checkpoint. "
            f"Give {before}{option}{steps[-1]} for the newest all the same."
        )
