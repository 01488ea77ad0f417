"""Checks `backend.overrides` against TorchTitan's options. Imports no torch."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from primus.backends.checks import check_kind, check_words
from primus.errors import Refusal, did_you_mean

RENAMED = {
    "training.steps": "train.steps",
    "training.seq_len": "train.seq_len",
    "training.local_batch_size": "train.local_batch_size",
    "training.global_batch_size": "train.global_batch_size",
    "parallelism.data_parallel_shard_degree": "parallelism.dp_shard",
    "parallelism.data_parallel_replicate_degree": "parallelism.dp_replicate",
    "parallelism.tensor_parallel_degree": "parallelism.tp",
    "parallelism.pipeline_parallel_degree": "parallelism.pp",
    "parallelism.context_parallel_degree": "parallelism.cp",
    "parallelism.expert_parallel_degree": "parallelism.ep",
    "debug.seed": "seed",
    "debug.moe_force_load_balance": "train.even_routing",
}
"""The options that are set only through a key of Primus's, which takes the same values."""
# Options that the loop, the data or the layout checks also depend on, or that belong to parts of
# TorchTitan that Primus does not run. Set only in TorchTitan, they would be wrong or ignored.
_SET_ELSEWHERE = {
    **RENAMED,
    "training.gc_": "train.gc_every",
    "training.data": "data=text or data=hub",
    "model.name": "model=",
    "model.flavor": "model=",
    "model.hf_assets_path": "data.tokenizer",
    "model.tokenizer_path": "data.tokenizer",
    "checkpoint.": "checkpoint.every, .keep and .init_from",
    "validation.": "eval.every",
    "metrics.": "wandb.mode, or the run's metrics.jsonl",
    "comm.": "train.timeout_seconds",
    "job.": "run.dir and run.name",
    "fault_tolerance.": "checkpoint.every",
    "memory_estimation.": "task=plan",
    "profiling.": "profile.steps",
}
_SCHEDULE = "parallelism.pipeline_parallel_schedule"
_SELECTIVE = "activation_checkpoint.selective_ac_option"
# TorchTitan accepts any text for these options, and fails on an unknown word only as it builds the model.
_WORDS = {
    "optimizer.name": ("Adam", "AdamW"),
    _SCHEDULE: (
        *("1F1B", "Interleaved1F1B", "GPipe", "LoopedBFS", "InterleavedZeroBubble", "ZBVZeroBubble", "DualPipeV"),
        *("PipelineScheduleSingle", "PipelineScheduleMulti"),
    ),
    "parallelism.context_parallel_load_balancer": ("headtail", "ptrr"),
    "activation_checkpoint.determinism_check": ("default", "none"),
    "compile.components": ("model", "loss"),
}
# These options take other words too, if a user's `experimental.custom_import` registers them.
_NEED_OWN_CODE = {
    "model.converters": (
        *("quantize.linear.float8", "quantize.grouped_mm.float8", "quantize.linear.mx", "quantize.grouped_mm.mx"),
        "primus_turbo.mxfp8",
    ),
    "compile.backend": ("inductor", "eager", "aot_eager", "aot_eager_decomp_partition", "cudagraphs"),
}


@functools.cache
def known_options() -> dict[str, list[str]]:
    """Returns the kinds of value that each option takes. `=word` stands for that word alone."""
    return yaml.safe_load(Path(__file__).with_name("options.yaml").read_bytes())


def set_elsewhere(name: str) -> str | None:
    """Returns what to use in place of an option that `backend.overrides` does not take, or None if it takes it."""
    return next((instead for prefix, instead in _SET_ELSEWHERE.items() if name.startswith(prefix)), None)


def check_overrides(overrides: Mapping[str, Any]) -> None:
    """Refuses an unknown option, an option that Primus sets itself, and a value of the wrong kind."""
    for name, value in overrides.items():
        key = f"backend.overrides.{name}"
        if name not in known_options():
            hint = did_you_mean(name, known_options()) or " Its options are in torchtitan/config/job_config.py."
            raise Refusal(f"{key} is not an option of TorchTitan 0.2.2.{hint}")
        if instead := set_elsewhere(name):
            raise Refusal(f"{key} is for a part that Primus runs itself. Use {instead}.")
        check_kind(key, value, known_options()[name])
        if name in _WORDS:
            check_words(key, value, _WORDS[name], any_case=name == _SCHEDULE)
        if name == _SELECTIVE and not value.isdigit():
            check_words(key, value, ["op", "a number of layers"])
        if name in _NEED_OWN_CODE and "experimental.custom_import" not in overrides:
            check_words(key, value, _NEED_OWN_CODE[name])
