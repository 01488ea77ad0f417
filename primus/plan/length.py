"""Works out what a run takes from the size of its data: its steps under `train.epochs`, and for chats a sample's length
and the batch."""

import bisect
import contextlib
import math
from functools import partial
from typing import Any

from primus.config.convert import updated
from primus.config.schema import RunConfig
from primus.data.base import Limit
from primus.data.chat import Chat
from primus.data.chat.sources import chat_sources
from primus.errors import Refusal, counted, one_of
from primus.plan import batch
from primus.plan.contenders import leanest
from primus.plan.continuation import has_checkpoint
from primus.plan.holdout import require_unseen_holdout
from primus.plan.long_context import context_of
from primus.plan.memory import ROOMY, memory_of
from primus.plan.tunable import ACCUMULATION, BATCH, CHECKPOINT, open_keys
from primus.plugins import source_of, task_of
from primus.terminal import Output, tokenising

STEPS, SEQ_LEN = "train.steps", "train.seq_len"
_FEW_STEPS, _MULTIPLE = 10, 128
_WAYS_TO_ROOM = {CHECKPOINT: f"{CHECKPOINT}=auto", BATCH: f"a smaller {BATCH}"}
_ASSUMED_CONTEXT = 2**15
"""The context length that is assumed for a model that states none."""
_TEXT_RECORDS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")
"""The formats whose size says how much text they hold. The first two have a record on each line."""
_BYTES_PER_TOKEN = 4
_BYTES_HERE = 10**10
"""The most text that a login node is made to tokenise."""


def length_from_data(config: RunConfig, given: frozenset[str]) -> dict[str, Any]:
    """Returns the next key to change, if any. It fills the token cache, which a dry run does not."""
    if not (changes := _next_change(config, given)):
        require_unseen_holdout(config)  # what is held out follows from the length of a sample
    return changes


def require_countable(config: RunConfig) -> None:
    """Refuses `train.epochs` for data whose size is not known before the run."""
    if source_of(config).preprocesses_on != "host":
        raise Refusal(f"train.epochs needs local text, tokens or chats, and not data={config.data.name}. Give {STEPS}.")


def _next_change(config: RunConfig, given: frozenset[str]) -> dict[str, Any]:
    source, task = source_of(config), task_of(config)
    counts_epochs = config.train.epochs is not None and task.trains
    if counts_epochs:
        require_countable(config)
    fits = source.packs and task.reads_data and not (task.mirrors or SEQ_LEN in given or has_checkpoint(config))
    is_for_a_node = task.only_prepares and not config.uses_this_python
    if config.dry_run or is_for_a_node or not (counts_epochs or fits):
        return {}
    to_tokenise = [] if config.runs_here else source.missing_parts(config)
    if (size := sum(part.bytes for part in to_tokenise if not part.source.is_indexed)) > _BYTES_HERE:
        raise Refusal(
            f"train.epochs needs the data's size, and {size / 1e9:,.0f} GB are still to be tokenised, which is no work "
            "for this machine. Run task=preprocess on the cluster first, or give train.tokens."
        )
    with tokenising(Output(as_json=True)) as on_progress:
        if fits:
            least = updated(config, _smallest_batch(config) if batch.is_open(config, given) else {})
            seq_len = source.fitted_seq_len(least, partial(_limit, least, given), on_progress)
            if config.generate.every:
                seq_len = _with_room_for_prompts(config, seq_len)
            if seq_len != config.train.seq_len:
                return {SEQ_LEN: seq_len}
        summary = source.prepare(config, on_progress) if counts_epochs else None
    if not (summary and config.train.epochs):
        return {}
    changes = _for_samples(config, given, summary.samples)
    if batch.GLOBAL_BATCH in changes:  # the length that the samples were counted at must stay
        return changes | {SEQ_LEN: config.train.seq_len}
    return changes if changes[STEPS] != config.train.steps else {}


def _for_samples(config: RunConfig, given: frozenset[str], samples: float) -> dict[str, Any]:
    """Returns the steps of `train.epochs` over that many samples, and a smaller batch if a fine-tune would have few."""
    size, layout = config.global_batch_size, config.parallelism
    if batch.is_open(config, given) and not has_checkpoint(config):
        size = batch.batch_for(samples, size, layout.dp * layout.pp)
    steps = config.branch.step + math.ceil((config.train.epochs or 1) * samples / size)
    return {STEPS: steps} | ({batch.GLOBAL_BATCH: size} if size != config.global_batch_size else {})


def _smallest_batch(config: RunConfig) -> dict[str, int]:
    stages = config.parallelism.pp
    return {BATCH: stages, ACCUMULATION: 1, batch.GLOBAL_BATCH: stages * config.parallelism.dp}


def guessed_length(config: RunConfig, given: frozenset[str]) -> dict[str, Any]:
    """Returns the steps and the batch that chats are likely to get, for a plan or a dry run, which count no data."""
    samples = _guessed_samples(config)
    return _for_samples(config, given, samples) if samples else {}


def _guessed_samples(config: RunConfig) -> float | None:
    """Returns the samples in local, uncompressed chats, going by the size of their files, or None for other data."""
    is_counted = task_of(config).starts and not config.dry_run
    if is_counted or not (config.train.epochs and isinstance(source_of(config), Chat)) or has_checkpoint(config):
        return None
    with contextlib.suppress(Refusal, OSError):
        sources = chat_sources(config.data)
        files = [file for source in sources for file in source.files]
        formats = _TEXT_RECORDS if config.data.pack else _TEXT_RECORDS[:2]
        if not all(source.files for source in sources) or any(file.suffix not in formats for file in files):
            return None
        size = sum(file.stat().st_size for file in files)
        if config.data.pack:
            return size / _BYTES_PER_TOKEN / config.train.seq_len
        with files[0].open("rb") as file:
            start = file.read(2**20)
        return size * max(1, start.count(b"\n")) / max(1, len(start))
    return None


def _limit(config: RunConfig, given: frozenset[str]) -> Limit:
    """Returns the longest sample that the model's context and the memory allow. It is no less than the usual one."""
    usual, stated = config.train.seq_len, context_of(config)
    context = stated or _ASSUMED_CONTEXT
    lengths = [usual, *range((usual // _MULTIPLE + 1) * _MULTIPLE, context, _MULTIPLE), max(usual, context)]
    keys = open_keys(config, given)
    smallest = leanest(config, keys)

    def overflows(seq_len: int) -> bool:
        return not memory_of(updated(smallest, {SEQ_LEN: seq_len})).within(ROOMY)

    if not (task_of(config).trains and config.plan.enforce and overflows(lengths[-1])):
        advice = (
            "That is all of the model's context. Extend it with model.context_len; shorten them"
            if stated
            else f"Give a longer {SEQ_LEN}; shorten them"
        )
        return Limit(lengths[-1], advice)
    ways = [way for key, way in _WAYS_TO_ROOM.items() if key not in keys]
    return Limit(
        lengths[bisect.bisect_left(lengths[1:], True, key=overflows)],
        f"The memory allows no more. Make room with {one_of([*ways, 'more GPUs'])}",
    )


def _with_room_for_prompts(config: RunConfig, seq_len: int) -> int:
    from primus.data.chat.prompts import longest_prompt  # with numpy

    longest = longest_prompt(config)
    while seq_len < longest:
        seq_len *= 2
    return seq_len


def length_notes(config: RunConfig) -> list[str]:
    if config.train.epochs is None or not (task_of(config).trains or not task_of(config).starts):
        return []
    if config.dry_run or not task_of(config).starts:
        note = f"The data is not counted here, so {STEPS}={config.train.steps} stands in for train.epochs"
        guess = ", going by the size of its files. A launch fits the steps and the samples to the data"
        return [f"{note}{guess * bool(_guessed_samples(config))}."]
    if (steps := config.train.steps - config.branch.step) >= _FEW_STEPS:
        return []
    return [f"The whole run is {counted(steps, 'step')}. Raise train.epochs, or use a smaller batch."]
