"""Refuses a branch that would evaluate on data which the runs before it have trained on."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from primus.config.convert import resolved
from primus.config.places import short_path
from primus.config.schema import RunConfig
from primus.errors import Refusal
from primus.plan.branch import is_new_branch
from primus.plugins import source_of
from primus.runs.checkpoints import checkpoint_config, checkpoint_dir, read_position
from primus.runs.folder import RunFolder


def require_unseen_holdout(config: RunConfig) -> None:
    """Refuses a new branch if an ancestor trained on its held-out data.

    The check may fill the token cache, so a dry run skips it.
    """
    if config.dry_run or config.data.eval_path or not (config.data.holdout and is_new_branch(config)):
        return
    for ancestor, position in _ancestors(config):
        if ancestor.data.kind == config.data.kind and source_of(config).would_hold_out_seen(config, ancestor, position):
            raise Refusal(
                f"{short_path(ancestor.folder)} has trained on data that the branch would hold out. Give data that "
                "neither trains on as data.eval_path, or evaluate nothing with eval.every=0 data.holdout=0."
            )


def _ancestors(config: RunConfig) -> Iterator[tuple[RunConfig, dict[str, Any]]]:
    """Yields the config and the position of each checkpoint that was branched from, as far back as they are kept."""
    while config.branch.parent:
        folder, step = RunFolder(Path(config.branch.parent)), config.branch.step
        if not (position := read_position(checkpoint_dir(folder, step))):
            return
        yield (config := resolved(checkpoint_config(folder, step))), position
        if config.branch.step >= step:  # folders that were renamed can make a run its own ancestor
            return
