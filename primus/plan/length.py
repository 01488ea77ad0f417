"""What a run takes from the size of its data: its steps, from `train.epochs`, and the length of a sample of chats."""

import math
from typing import Any

from primus.config.schema import RunConfig
from primus.errors import Refusal, counted
from primus.plan.continuation import has_checkpoint
from primus.plugins import source_of, task_of
from primus.terminal import Output, tokenising
from primus.weights.architectures import context_length, stored_settings

STEPS, SEQ_LEN = "train.steps", "train.seq_len"
_FEW_STEPS, _ANY_LENGTH = 10, 2**20
_BYTES_HERE = 10**10


def length_from_data(config: RunConfig, given: frozenset[str]) -> dict[str, Any]:
    """The next key to change, if any. It fills the token cache, which a dry run does not."""
    source, task = source_of(config), task_of(config)
    counts_epochs = config.train.epochs is not None and task.trains
    if counts_epochs and source.preprocesses_on != "host":
        raise Refusal(f"train.epochs needs local text, tokens or chats, and not data={config.data.name}. Give {STEPS}.")
    fits = source.packs and task.reads_data and not (task.mirrors or SEQ_LEN in given or has_checkpoint(config))
    is_for_a_node = task.only_prepares and not config.uses_this_python
    if config.dry_run or is_for_a_node or not (counts_epochs or fits):
        return {}
    if not config.runs_here and (size := sum(part.bytes for part in source.missing_parts(config))) > _BYTES_HERE:
        raise Refusal(
            f"train.epochs needs the data's size, and {size / 1e9:,.0f} GB are still to be tokenised, which is no work "
            "for this machine. Run task=preprocess on the cluster first, or give train.tokens."
        )
    with tokenising(Output(as_json=True)) as on_progress:
        if fits:
            context = context_length(stored_settings(config.model)) or _ANY_LENGTH
            seq_len = min(source.fitted_seq_len(config, on_progress), max(context, config.train.seq_len))
            if config.generate.every:
                seq_len = _with_room_for_prompts(config, seq_len)
            if seq_len != config.train.seq_len:
                return {SEQ_LEN: seq_len}
        summary = source.prepare(config, on_progress) if counts_epochs else None
    if not (summary and config.train.epochs):
        return {}
    steps = config.branch.step + math.ceil(config.train.epochs * summary.samples / config.global_batch_size)
    return {STEPS: steps} if steps != config.train.steps else {}


def _with_room_for_prompts(config: RunConfig, seq_len: int) -> int:
    from primus.data.prompts import longest_prompt  # with numpy

    longest = longest_prompt(config)
    while seq_len < longest:
        seq_len *= 2
    return seq_len


def length_notes(config: RunConfig) -> list[str]:
    if config.train.epochs is None or not (task_of(config).trains or not task_of(config).starts):
        return []
    if config.dry_run or not task_of(config).starts:
        return [f"The data is not counted here, so {STEPS}={config.train.steps} stands in for train.epochs."]
    if (steps := config.train.steps - config.branch.step) >= _FEW_STEPS:
        return []
    return [f"The whole run is {counted(steps, 'step')}. Raise train.epochs, or use a smaller batch."]
