"""Resolves a `checkpoint.init_from` that names a run to one step of that run, once."""

from pathlib import Path
from typing import Any

from primus.config.convert import updated
from primus.config.places import name_or_absolute
from primus.config.schema import RunConfig
from primus.errors import Refusal
from primus.plan.continuation import has_checkpoint, is_done
from primus.runs.checkpoints import Lease
from primus.runs.folder import RunFolder
from primus.runs.steps import leased_step, split_checkpoint
from primus.weights.source import INIT_FROM, INIT_STEP


def run_and_step(source: Any, stated_step: Any) -> dict[str, Any]:
    """Splits a checkpoint's path into `checkpoint.init_from` and `checkpoint.init_step`. Other paths give no keys."""
    run, step = split_checkpoint(Path(name_or_absolute(source))) if isinstance(source, str) else (None, None)
    if step and stated_step not in (None, step):
        raise Refusal(f"{INIT_FROM}={source} and {INIT_STEP}={stated_step} name two steps. Leave one out.")
    return {INIT_FROM: str(run), INIT_STEP: step} if step else {}


def with_starting_step(config: RunConfig, given: frozenset[str]) -> tuple[RunConfig, Lease | None]:
    """Returns the config with its starting step, and a lease that keeps the step until the folder is claimed."""
    source, wanted = config.checkpoint.init_from, config.checkpoint.init_step
    if has_checkpoint(config):
        return config, None
    if not (source and (run := RunFolder(Path(name_or_absolute(source)))).holds_run()):
        if wanted and not (source and not Path(source).exists() and Path(source).is_absolute()):
            raise Refusal(f"{INIT_STEP} is for an {INIT_FROM} that names a run's folder. Leave it out.")
        return config, None
    if wanted and INIT_STEP not in given and wanted not in (saved := run.saved_steps()) and is_done(config):
        wanted = max(saved, default=None)  # nothing will start, so any step serves to compare the settings
    step, lease = leased_step(run, wanted, f"{INIT_STEP}=")
    return updated(config, {INIT_STEP: step}), lease
