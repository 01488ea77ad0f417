"""Checks `backend.overrides` against TorchTitan's options, without importing TorchTitan."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from primus.backends.options import check_kind, check_words
from primus.errors import Refusal, did_you_mean

# Options that the loop, the data or the layout checks also depend on, or that belong to parts of
# TorchTitan that Primus does not run. Set here alone, they would be wrong or ignored.
_SET_ELSEWHERE = {
    "training.steps": "train.steps",
    "training.seq_len": "train.seq_len",
    "training.local_batch_size": "train.local_batch_size",
    "training.global_batch_size": "train.global_batch_size",
    "training.gc_": "train.gc_every",
    "training.data": "data=text or data=hub",
    "parallelism.data_parallel_shard_degree": "parallelism.dp_shard",
    "parallelism.data_parallel_replicate_degree": "parallelism.dp_replicate",
    "parallelism.tensor_parallel_degree": "parallelism.tp",
    "parallelism.pipeline_parallel_degree": "parallelism.pp",
    "parallelism.context_parallel_degree": "parallelism.cp",
    "parallelism.expert_parallel_degree": "parallelism.ep",
    "debug.seed": "seed",
    "debug.moe_force_load_balance": "train.even_routing",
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
# TorchTitan types these as any text, and fails on another only as it builds the model.
WORDS = {
    "optimizer.name": ("Adam", "AdamW"),
    _SCHEDULE: (
        *("1F1B", "Interleaved1F1B", "GPipe", "LoopedBFS", "InterleavedZeroBubble", "ZBVZeroBubble", "DualPipeV"),
        *("PipelineScheduleSingle", "PipelineScheduleMulti"),
    ),
    "parallelism.context_parallel_load_balancer": ("headtail", "ptrr"),
    "activation_checkpoint.determinism_check": ("default", "none"),
    "compile.components": ("model", "loss"),
}
# A user's `experimental.custom_import` may register more.
_NEED_OWN_CODE = {
    "model.converters": (
        *("quantize.linear.float8", "quantize.grouped_mm.float8", "quantize.linear.mx", "quantize.grouped_mm.mx"),
        "primus_turbo.mxfp8",
    ),
    "compile.backend": ("inductor", "eager", "aot_eager", "aot_eager_decomp_partition", "cudagraphs"),
}


@functools.cache
def known_options() -> dict[str, list[str]]:
    """Each option's kinds of value; `=word` stands for that word alone."""
    return yaml.safe_load(Path(__file__).with_name("options.yaml").read_bytes())


def check_overrides(overrides: Mapping[str, Any]) -> None:
    for name, value in overrides.items():
        key = f"backend.overrides.{name}"
        if name not in known_options():
            hint = did_you_mean(name, known_options()) or " Its options are in torchtitan/config/job_config.py."
            raise Refusal(f"{key} is not an option of TorchTitan 0.2.2.{hint}")
        for prefix, instead in _SET_ELSEWHERE.items():
            if name.startswith(prefix):
                raise Refusal(f"{key} is for a part that Primus runs itself. Use {instead}.")
        check_kind(key, value, known_options()[name])
        if name in WORDS:
            check_words(key, value, WORDS[name], any_case=name == _SCHEDULE)
        if name == _SELECTIVE and not value.isdigit():
            check_words(key, value, ["op", "a number of layers"])
        if name in _NEED_OWN_CODE and "experimental.custom_import" not in overrides:
            check_words(key, value, _NEED_OWN_CODE[name])
