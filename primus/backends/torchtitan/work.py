"""The arithmetic and the memory traffic of one TorchTitan step. Imports no torch."""

from collections import Counter
from typing import NamedTuple

from primus.backends.protocol import ADAM_BYTES, EAGER_CAST_BYTES, Work, item_bytes
from primus.backends.torchtitan import placement
from primus.backends.torchtitan.activations import block_footprint
from primus.backends.torchtitan.placement import Kind
from primus.config.schema import RunConfig

_RECOMPUTED = {"none": 0.0, "selective": 0.5, "full": 1.0}
"""The share of a block's forward products that its backward pass does again."""
_LOGIT_BYTES = {"plain": 40, "compiled": 10, "fused": 10}
"""Read and written for each logit. Uncompiled, the loss makes about ten passes in float32."""
_UNFUSED_PASSES = 2
"""How much more traffic a block has when every operation is a kernel of its own."""


class _Cost(NamedTuple):
    """Of one layer and one microbatch."""

    matmul_flops: float = 0
    fp8_flops: float = 0
    attention_flops: float = 0
    streamed_bytes: float = 0


def work(config: RunConfig) -> Work:
    schedule, units = placement.schedule(config), placement.units(config.model, config.parallelism)
    costs = {kind: _cost(config, kind, schedule.tokens) for kind in units}
    passes = schedule.microbatches * config.train.grad_accum
    busy = schedule.microbatches / (schedule.microbatches + (config.parallelism.pp - 1) / schedule.chunks)

    def of_stage(counts: Counter[Kind]) -> Work:
        matmul, fp8, attention, streamed = (
            passes * sum(count * costs[kind][part] for kind, count in counts.items()) for part in range(4)
        )
        weights = sum(count * unit.elements / unit.ranks for kind, count in counts.items() for unit in units[kind])
        return Work(matmul, fp8, attention, streamed + ADAM_BYTES * weights, busy)

    stages = [of_stage(Counter(stage.layers)) for stage in schedule.stages]
    return max(stages, key=lambda stage: stage.matmul_flops + stage.fp8_flops + stage.attention_flops)


def _cost(config: RunConfig, kind: Kind, tokens: int) -> _Cost:
    model, layout, train = config.model, config.parallelism, config.train
    if kind == "embedding":
        return _Cost()
    if kind == "head":
        logits = tokens * model.vocab_size / layout.tp
        return _Cost(6 * logits * model.dim, streamed_bytes=logits * _LOGIT_BYTES[train.loss])

    passes = 3 + _RECOMPUTED[train.activation_checkpoint]  # the backward pass costs two forward ones
    linear = [each for each in placement.units(model, layout)[kind][0].weights if each.role == "linear"]
    products = 2 * passes * tokens * sum(weight.size for weight in linear)
    routed = 3 * model.dim * model.moe.ffn_dim * model.moe.top_k / layout.tp if kind == "moe" else 0
    # Causal attention skips half the scores, and its backward pass makes five products for the forward's two.
    scores = tokens * train.seq_len / 2 * model.n_heads / layout.tp
    attention = 2 * scores * sum(config.model.head_sizes) * (3.5 + (train.activation_checkpoint == "full"))

    # Each pass writes and reads what a block keeps; the casts of weights are in proportion to them.
    streamed = 2 * passes * tokens * block_footprint(config, moe=kind == "moe").whole
    streamed += sum(unit.elements for unit in placement.units(model, layout)[kind]) * 4 * item_bytes(config)
    streamed *= 1 if train.compile else _UNFUSED_PASSES
    if config.precision.scaling:
        operands = sum(tokens * (weight.rows + weight.columns) + weight.size for weight in linear)
        streamed += operands * _cast_bytes(config)
    experts = 2 * passes * tokens * routed
    if config.precision.scaling:
        return _Cost(experts, products, attention, streamed)
    return _Cost(experts + products, 0, attention, streamed)


def _cast_bytes(config: RunConfig) -> float:
    """An operand is read for its maximum, read again, and written in two layouts. Finer scales do so per layout."""
    if not config.train.compile:
        return EAGER_CAST_BYTES
    return (2 * item_bytes(config) + 2) * (1 if config.precision.scaling == "tensorwise" else 2)
