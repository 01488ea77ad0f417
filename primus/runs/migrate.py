"""Gives a stored config the keys that did not exist yet, with the values by which its run was trained."""

import json

from primus.config.keys import Tree

_AUX_WEIGHT = "router_aux_loss_coef"


def upgraded(stored: Tree) -> Tree:
    flat = {"data.reader_version": 1} | stored
    if flat.get("model.moe.n_experts") and "model.moe.aux_scope" not in flat:
        flat |= _earlier_balancing(flat)
    return flat


def _earlier_balancing(flat: Tree) -> Tree:
    """Until format version 2, only `backend=transformers` had an auxiliary loss, and it never moved a routing bias."""
    balancing: Tree = {"model.moe.aux_scope": "model", "model.moe.aux_loss": 0.0}
    if flat.get("backend.name") != "transformers":
        return balancing
    settings, family = json.loads(flat.get("model.hf.config") or "{}"), flat.get("model.family")
    is_stated = family == "qwen3" or settings.get("model_type") == "gpt_oss"
    weight = settings.get(_AUX_WEIGHT) if is_stated else 0.0 if family == "deepseek_v3" else None
    return balancing | {"model.moe.bias_rate": 0.0, "model.moe.aux_loss": weight}
