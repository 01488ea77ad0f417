"""The bytes that a language model's step moves outside its GEMMs, attention and collectives. Imports no torch.

A block's traffic is nearly proportional to its operands: the elements that its linear layers take in and give out. The
bytes for each operand are counted on the software GPU, in Llama 8B and DeepSeek 16B, forward and backward together.
"""

import functools
from typing import NamedTuple

from primus.config.schema import RunConfig
from primus.config.schema.model import Model
from primus.costs.terms import EAGER_CAST_BYTES, item_bytes
from primus.families.adapter_sizes import active_adapter_parameters, lora_of
from primus.families.block_weights import block_weights
from primus.kernels.catalog import candidates
from primus.plugins import backend_of
from primus.weights.layers import Layer

_COMPILED_BYTES, _EAGER_BYTES = 5.5, 11.6
"""The traffic for each BF16 operand, of the norms, the rotary embedding, SwiGLU and the residual sums."""
_ROUTING_BYTES = 4.5
"""The further traffic for each operand of the routed experts, whose rows are permuted on the way in and out."""
_ADAPTER_BYTES = 7.8
"""The further traffic for each operand of a layer with a LoRA's adapter.

An adapter's GEMMs are so thin that memory bounds them. They account for 6.8 of these bytes, by arithmetic.
"""
_CAST_BYTES = {"tensorwise": 4.7, "rowwise": 10.9}
"""The further traffic for each operand that compiled code casts to FP8. A cast first reads it to find its maximum."""
_TRITON_CAST_BYTES = {False: 2.8, True: 0.5}
"""The same in a dense block on Primus's Triton kernels, without and with `precision.delayed`."""
_RECOMPUTED = {True: 0.15, False: 0.33}
"""The fraction of a block's traffic that recomputation repeats, compiled and not.

The compiler fuses much of it into the backward pass.
"""


class _Sizes(NamedTuple):
    """A block's operands for each token: of its linear layers, of its routed experts, and those that are cast."""

    dense: float
    routed: float
    cast: int
    weights: int


def block_bytes(config: RunConfig, tokens: int, *, moe: bool, recomputes: bool) -> float:
    """Returns the traffic of a block's forward and backward pass over one microbatch of that many tokens."""
    model, tp = config.model, config.parallelism.tp
    routed = 3 * model.moe.top_k * (model.dim + model.moe.ffn_dim) / tp * moe
    # TP splits the work between the GEMMs evenly, but every rank casts the whole of a gathered input.
    sizes = _Sizes(_linear_sizes(model, 1, moe)[0] / tp, routed, *_linear_sizes(model, tp, moe))
    return _bytes(config, tokens, sizes, recomputes=recomputes)


def layer_bytes(config: RunConfig, tokens: int, layer: Layer, *, recomputes: bool) -> float:
    """Returns what `block_bytes` does for a layer of any kind, without tensor parallelism."""
    operands, experts = sum(each.rows + each.columns for each in layer.linears), layer.experts
    gemms = experts.matrices[0].rows // experts.hidden + 1 if experts else 0
    routed = gemms * experts.top_k * (experts.width + experts.hidden) if experts else 0
    sizes = _Sizes(operands, routed, operands, sum(each.size for each in layer.linears))
    return _bytes(config, tokens, sizes, recomputes=recomputes)


def _bytes(config: RunConfig, tokens: int, sizes: _Sizes, *, recomputes: bool) -> float:
    model, (dense, routed, operands, weights), moe = config.model, sizes, bool(sizes.routed)
    is_fused = config.train.compile or backend_of(config).uses_transformer_engine
    between = (_COMPILED_BYTES if is_fused else _EAGER_BYTES) * item_bytes(config) / 2
    of_a_token = between * dense + (between + _ROUTING_BYTES) * routed
    if rank := config.lora.rank:  # with no gradient of the weight to make, a cast needs only one layout
        adapted = active_adapter_parameters(model, lora_of(config)) / rank / model.n_layers
        of_a_token += _cast_bytes(config) * operands / 2 + _ADAPTER_BYTES * adapted
    elif config.precision.scaling and not moe and "triton" in candidates(config, "fused"):
        of_a_token += _TRITON_CAST_BYTES[config.precision.delayed] * operands
    else:
        of_a_token += _cast_bytes(config) * operands
    return tokens * of_a_token * (1 + recomputes * _RECOMPUTED[is_fused]) + weights * _weight_cast_bytes(config)


@functools.lru_cache(maxsize=64)
def _linear_sizes(model: Model, tp: int, moe: bool) -> tuple[int, int]:
    """Returns the operands for each token, and the weights, of a block's linear layers on one TP rank."""
    linear = [each for each in block_weights(model, tp, moe=moe) if each.role == "linear"]
    return sum(each.rows + each.columns for each in linear), sum(each.size for each in linear)


def _cast_bytes(config: RunConfig) -> float:
    """Returns the traffic that scaling adds for each operand."""
    precision = config.precision
    if not precision.scaling:
        return 0
    # A library's own cast is a kernel that reads the operand and writes it in two layouts.
    one_pass = item_bytes(config) + 2 * precision.bits / 8
    if precision.scaling == "mx":
        return one_pass
    if backend_of(config).uses_transformer_engine:
        is_delayed = precision.delayed or config.backend.overrides.get("fp8_recipe") == "delayed"
        return one_pass + (0 if is_delayed else item_bytes(config))
    if not config.train.compile:
        return EAGER_CAST_BYTES
    return _CAST_BYTES[precision.scaling]


def _weight_cast_bytes(config: RunConfig) -> float:
    """Returns the traffic of scaling one weight, for each microbatch."""
    precision = config.precision
    if not precision.scaling:
        return 0
    if config.lora.rank:  # a frozen weight is cast as it loads, and only transposed for the backward pass
        return 2
    if backend_of(config).uses_transformer_engine or not config.train.compile or precision.scaling != "tensorwise":
        return _cast_bytes(config)
    # A weight that FSDP gathers in FP8 is only transposed, for the backward pass.
    gathers_fp8 = precision.all_gather and config.parallelism.dp_shard > 1 and not backend_of(config).uses_model_classes
    return 2 if gathers_fp8 else _CAST_BYTES["tensorwise"]
