"""Checks `backend.overrides` against Megatron's options, without importing Megatron."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from primus.backends.options import check_kind, check_words
from primus.errors import Refusal, did_you_mean

_COUNTS = ("micro_batch_size", "recompute_num_layers", "bucket_size")
_LISTS_OF = {
    "recompute_modules": ("core_attn", "moe_act", "layernorm", "mla_up_proj", "mlp", "moe", "shared_experts"),
    "moe_router_load_balancing_type": ("aux_loss", "seq_aux_loss", "global_aux_loss", "none"),
}


@functools.cache
def known_options() -> dict[str, dict[str, list[str]]]:
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    return yaml.load(Path(__file__).with_name("options.yaml").read_bytes(), loader)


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


def _why_closed(name: str) -> str:
    options = known_options()
    for instead, names in options["set elsewhere"].items():
        if name in names:
            return f"follows from Primus's own keys. Use {instead}."
    for reason, names in options["not run"].items():
        if name in names:
            return f"is not supported: {reason}. Leave it out."
    hint = did_you_mean(name, options["open"]) or " Those that can be set are in primus/backends/megatron/options.yaml."
    return f"is not an option of Megatron Core 0.16.{hint}"
