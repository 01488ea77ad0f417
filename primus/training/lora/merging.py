"""Adds a LoRA into the weights of its base, for a language model and a diffusion model alike."""

import functools
from collections.abc import Callable, Mapping

from torch import Tensor

from primus.errors import RunFailure
from primus.kernels.fused_loss import RowChanges
from primus.training.lora.token_rows import is_of_token_rows, saved_changes
from primus.weights.adapter import Adapter

Change = Callable[[Tensor], Tensor]
"""A function that takes one of the base's weights, and returns it in float32 with the adapter added in."""
PEFT_PREFIX, DOWN, UP = "base_model.model.", ".lora_A.weight", ".lora_B.weight"
WHOLE_ROWS = ".token_adapter.trainable_tokens_delta"
"""peft's suffix for a layer's trained token rows. Despite the name, peft stores the rows themselves."""


def merged_weight(weights: Mapping[str, Tensor], name: str, scale: float) -> Tensor:
    """Returns the weight of that name, with its layer's LoRA added in if `weights` has one."""
    layer = name.removesuffix(".weight")
    if layer + DOWN not in weights:
        return weights[name]
    return _add_product(layer, weights[layer + DOWN], weights[layer + UP], weights[name], scale=scale)


def weight_changes(weights: Mapping[str, Tensor], adapter: Adapter) -> dict[str, Change]:
    """Returns what an adapter, of peft or of a run, does to each weight that it changes, by that weight's name."""
    changes: dict[str, Change] = {}
    add_product = functools.partial(_add_product, scale=adapter.scale, is_transposed=adapter.is_transposed)
    for name in (name for name in weights if not is_of_token_rows(name)):
        if name.endswith(DOWN):
            layer = name.removesuffix(DOWN)
            changes[layer] = functools.partial(add_product, layer, weights[name], weights[layer + UP])
        elif name.endswith(WHOLE_ROWS):
            layer = name.removesuffix(WHOLE_ROWS)
            changes[layer] = functools.partial(_replace_rows, layer, adapter.tokens_of(layer), weights[name])
        elif not name.endswith(UP):
            raise RunFailure(f"the adapter has {name}, which is no LoRA of a layer. Merge it with peft, and give that.")
    changes |= {layer: functools.partial(_add_rows, rows) for layer, rows in saved_changes(weights).items()}
    return {f"{layer.removeprefix(PEFT_PREFIX)}.weight": change for layer, change in changes.items()}


def _add_product(
    layer: str, down: Tensor, up: Tensor, weight: Tensor, *, scale: float, is_transposed: bool = False
) -> Tensor:
    product = up.float() @ down.float()
    product = product.T if is_transposed else product
    if product.shape != weight.shape:
        raise RunFailure(f"the adapter's {layer} does not fit its base's, which is {list(weight.shape)}.")
    return weight.float() + product * scale


def _replace_rows(layer: str, tokens: list[int], rows: Tensor, weight: Tensor) -> Tensor:
    if rows.shape != (len(tokens), weight.shape[1]) or max(tokens) >= len(weight):
        raise RunFailure(f"the adapter's tokens of {layer} do not fit its base's, which is {list(weight.shape)}.")
    weight = weight.float().clone()
    weight[tokens] = rows.float()
    return weight


def _add_rows(rows: RowChanges, weight: Tensor) -> Tensor:
    return weight.float().index_add(0, rows.tokens, rows.values)
