"""Keeps a run from pruning the step that another run starts from."""

import os
from collections.abc import Callable
from pathlib import Path

from primus.config.places import short_path
from primus.config.schema import RunConfig
from primus.errors import Refusal
from primus.plugins import objective_of, task_of
from primus.runs.checkpoints import checkpoint_dir, keep_mark
from primus.runs.folder import RunFolder
from primus.runs.result import read_result
from primus.runs.retention import hold, hold_mark
from primus.weights.base import base_of


def hold_starting_step(config: RunConfig, holder: Path, before_writing: Callable[[Path], None]) -> bool:
    """Marks the starting step as needed, in its run's folder. Returns False if that folder is read-only."""
    step = config.checkpoint.init_step
    if not isinstance(step, int) or RunFolder(holder).saved_steps():
        return True
    source = RunFolder(Path(config.checkpoint.init_from or ""))
    lasting_need = _lasting_need(config, checkpoint_dir(source, step))
    if not os.access(source.checkpoints, os.W_OK):
        _require_safe_without_mark(source, step, lasting_need)
        return False
    if not lasting_need:
        if not (mark := hold_mark(source, step, holder)).exists():
            before_writing(mark)
        hold(source, step, holder)
    elif not (mark := keep_mark(source, step)).exists():
        before_writing(mark)
        mark.write_text(f"{lasting_need}. Remove this file to let it go.\n")
    return True


def _lasting_need(config: RunConfig, checkpoint: Path) -> str | None:
    """Returns why the run will need the starting checkpoint even after its first save, or None if it will not."""
    if not task_of(config).trains:
        return None
    if config.lora.rank and not base_of(checkpoint):
        return "A LoRA has this step as its base"
    if objective_of(config).has_reference:
        return "A run has this step as its reference"
    named = filter(None, (config.data.tokenizer, config.data.chat_template))
    if any(Path(each).is_relative_to(checkpoint) for each in named):
        return "A run reads this step's tokenizer or chat template"
    return None


def _require_safe_without_mark(source: RunFolder, step: int, lasting_need: str | None) -> None:
    if lasting_need and not keep_mark(source, step).exists() and read_result(source).status != "completed":
        raise Refusal(
            f"{lasting_need}, but {short_path(source.path)} will remove step {step} as it goes on, and you cannot "
            f"write there. Ask its owner to create {keep_mark(source, step)}, or start from an export of that step."
        )
