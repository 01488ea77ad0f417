"""The arithmetic and the memory traffic of one Megatron step. Imports no torch."""

from primus.backends.megatron import placement
from primus.backends.megatron.activations import footprint
from primus.backends.megatron.placement import Stage
from primus.backends.protocol import ADAM_BYTES, Work
from primus.config.schema import RunConfig

_LOGIT_BYTES = {"plain": 40, "compiled": 16, "fused": 10}
"""Read and written for each logit."""
_ACCUMULATION_BYTES = 12
"""For each weight and microbatch: a gradient is written, read, and added to the float32 sum."""


def work(config: RunConfig) -> Work:
    stages = [_of_stage(config, stage) for stage in set(placement.stages(config))]
    return max(stages, key=lambda stage: stage.matmul_flops + stage.fp8_flops + stage.attention_flops)


def _of_stage(config: RunConfig, stage: Stage) -> Work:
    model, layout, train = config.model, config.parallelism, config.train
    count, recomputed = placement.microbatches(config), placement.recomputed_blocks(config, stage)
    tokens = count * placement.tokens(config)
    # Causal attention skips half the scores, and its backward pass makes five products for the forward's two.
    scores = train.seq_len * model.n_heads / layout.tp * sum(model.head_sizes)
    kinds = {moe: (placement.block(config, moe=moe), footprint(config, moe=moe)) for moe in set(stage.moe)}
    products = attention = streamed = 0.0
    for index, moe in enumerate(stage.moe):
        block, kept = kinds[moe]
        passes = 3 + (index < recomputed)  # the backward pass costs two forward ones
        routed = 3 * model.dim * model.moe.ffn_dim * model.moe.top_k / layout.tp * moe
        products += 2 * tokens * passes * (block.attention + block.replicated / layout.tp)
        products += 2 * tokens * (passes + (train.activation_checkpoint == "selective")) * (block.feed_forward + routed)
        attention += tokens * scores * (passes + 0.5)
        streamed += 2 * tokens * passes * kept.whole * (2 if config.precision.scaling else 1)  # FP8's casts

    logits = stage.is_last * tokens * model.vocab_size / layout.tp
    weights = stage.weights + stage.experts
    updated = weights / (layout.dp_shard if placement.uses_fsdp(config) else layout.dp)
    streamed += logits * _LOGIT_BYTES[train.loss] + ADAM_BYTES * updated + _ACCUMULATION_BYTES * weights * count
    in_fp8 = products if config.precision.scaling else 0
    busy = count / (count + layout.pp - 1)
    return Work(products - in_fp8 + 6 * logits * model.dim, in_fp8, attention, streamed, busy)
