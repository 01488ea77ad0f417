"""Chooses the global batch of a fine-tune that gives none. On a CPU, each rank takes one sample instead."""

from collections.abc import Collection

from primus.config.schema import Config, RunConfig
from primus.plan.packing import packing_defaults
from primus.plugins import source_of

GLOBAL_BATCH = "train.global_batch_size"
STEP_TOKENS = 65536
"""The tokens in a fine-tune's step. AMD's 70B LoRAs take as many, and so do TRL's defaults on eight GPUs, at most."""
STEP_CONVERSATIONS = 64
"""The samples in a step if each is one conversation or pair, as TRL's defaults have on eight GPUs."""
PASS_TOKENS = 8192
"""The tokens that a GPU takes in one forward pass, until tuning finds a better number."""
FEW_STEPS = 100
"""The steps of an epoch below which the batch is made smaller."""
_LARGE_FINE_TUNE, _LARGE_STEP = 2**19, 2**24


def is_fine_tune(config: Config) -> bool:
    """Returns whether the run trains a language model on chats or pairs, or trains its LoRA."""
    return config.unit == "tokens" and bool(config.lora.rank or source_of(config).packs)


def is_open(config: Config, given: Collection[str]) -> bool:
    """Returns whether Primus chooses the run's global batch as a fine-tune's."""
    is_given = any(key in given for key in (GLOBAL_BATCH, "train.local_batch_size", "train.grad_accum"))
    return is_fine_tune(config) and not (config.on_cpu or is_given or config.plan.auto_batch)


def usual_batch(config: Config, dp: int) -> int:
    """Returns a fine-tune's global batch. It does not grow with the job, until every rank has only one sample."""
    is_packed = packing_defaults(config).get("data.pack", True)
    return dp * max(1, (STEP_TOKENS // config.train.seq_len if is_packed else STEP_CONVERSATIONS) // dp)


def batch_for(samples: float, usual: int, least: int) -> int:
    """Returns the usual global batch, halved until that many samples make enough steps. It is a multiple of `least`."""
    times = usual // least
    while times > 1 and samples < FEW_STEPS * times * least:
        times //= 2
    return max(1, times) * least


def batch_notes(config: RunConfig) -> list[str]:
    """Returns a note if a step is far larger than is usual only because the job has many ranks."""
    tokens, ranks = config.units_per_step, f"{config.parallelism.dp:,} data-parallel ranks"
    if is_fine_tune(config) and config.global_batch_size == config.parallelism.dp > 1 and tokens > _LARGE_FINE_TUNE:
        return [
            f"A step has {tokens / 1e6:,.1f}M tokens, which is many for a fine-tune, since each of the {ranks} takes "
            "a sample. Fewer nodes, or parallelism.cp, give smaller steps and more of them."
        ]
    if config.unit != "tokens" or tokens <= _LARGE_STEP:
        return []
    return [
        f"A step has {tokens / 1e6:,.0f}M tokens, since the global batch grows with the {ranks}. "
        "Llama 3 405B trained on at most 16M. Set train.global_batch_size to choose it."
    ]
