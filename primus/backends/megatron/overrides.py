"""Checks `backend.overrides` against Megatron's options. Imports no torch."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from primus.backends.checks import check_kind, check_words
from primus.backends.megatron.placement import uses_fsdp
from primus.config.limits import FAST_YAML
from primus.config.schema import RunConfig
from primus.errors import Refusal, did_you_mean

_OF_THE_DISTRIBUTED_OPTIMIZER = (
    *("average_in_collective", "bucket_size", "check_for_", "grad_reduce_in_fp32", "gradient_accumulation_fusion"),
    *("overlap_grad_reduce", "overlap_param_gather", "pad_buckets_"),
)
_COUNTS = ("micro_batch_size", "recompute_num_layers", "bucket_size")
_LISTS_OF = {
    "recompute_modules": ("core_attn", "moe_act", "layernorm", "mla_up_proj", "mlp", "moe", "shared_experts"),
    "moe_router_load_balancing_type": ("aux_loss", "seq_aux_loss", "global_aux_loss", "none"),
}


@functools.cache
def known_options() -> dict[str, dict[str, list[str]]]:
    return yaml.load(Path(__file__).with_name("options.yaml").read_bytes(), FAST_YAML)


def check_overrides(overrides: Mapping[str, Any]) -> None:
    for name, value in overrides.items():
        key, kinds = f"backend.overrides.{name}", known_options()["open"].get(name)
        if kinds is None:
            raise Refusal(f"{key} {_why_closed(name)}")
        check_kind(key, value, kinds)
        if name in _LISTS_OF:
            check_words(key, value, _LISTS_OF[name])
        if name in _COUNTS and value < 1:
            raise Refusal(f"{key}={value} is not valid: it must be 1 or more.")


def set_elsewhere(name: str) -> str | None:
    """Returns the keys of Primus that an option follows from, or None if it follows from none."""
    return next((instead for instead, names in known_options()["set elsewhere"].items() if name in names), None)


def _why_closed(name: str) -> str:
    if instead := set_elsewhere(name):
        return f"follows from Primus's own keys. Use {instead}."
    options = known_options()
    for reason, names in options["not run"].items():
        if name in names:
            return f"is not supported: {reason}. Leave it out."
    hint = did_you_mean(name, options["open"]) or " Those that can be set are in primus/backends/megatron/options.yaml."
    return f"is not an option of Megatron Core 0.16.{hint}"


def idle_overrides(config: RunConfig) -> list[str]:
    """Returns a note on each override that has no effect in this run.

    A recipe may have set it, so it is not refused.
    """
    mode, layout, overrides = config.train.activation_checkpoint, config.parallelism, config.backend.overrides
    idle = {
        ("recompute_num_layers",): mode != "full" and "without train.activation_checkpoint=full",
        ("recompute_modules",): mode != "selective" and "without train.activation_checkpoint=selective",
        ("micro_batch_size",): layout.pp == 1 and "without parallelism.pp",
        ("use_torch_fsdp2",): overrides.get("use_torch_fsdp2") and layout.dp_shard == 1 and "with dp_shard=1",
        ("moe_",): not config.model.n_moe_layers and "without experts",
        ("cross_entropy_fusion_impl",): config.train.loss != "compiled" and "without train.loss=compiled",
        _OF_THE_DISTRIBUTED_OPTIMIZER: uses_fsdp(config) and "under FSDP; it is for parallelism=ddp",
    }
    return [
        f"backend.overrides.{name} has no effect {reason}."
        for name in overrides
        for prefixes, reason in idle.items()
        if reason and name.startswith(prefixes)
    ]
