"""A rank's memory under the diffusion backend, from the counts that the model's family gives. Imports no torch."""

import math
from dataclasses import dataclass

from primus.config.schema import RunConfig
from primus.costs.optimizer import Update
from primus.costs.terms import EAGER_CAST_SCRATCH_BYTES, ITEM_BYTES, Tensors, casts_eagerly
from primus.data.video.family import diffusion_family
from primus.training.checkpointing_policies import layer_policies


@dataclass(frozen=True)
class Sizes:
    """The sizes of one transformer, and of one rank's pass through it."""

    item: int
    """The bytes of one value, in the run's type."""
    shards: int
    """The ranks over which FSDP shards the weights."""
    uses_fsdp: bool
    tokens: int
    """The tokens of one pass on one rank."""
    block: int
    """The parameters of a block's FSDP unit, with its padding and any LoRA."""
    outer: int
    """The parameters of the FSDP unit of the layers outside the blocks."""
    trained_block: int
    trained_outer: int
    time_embedder: int
    """The parameters that are gathered apart from `outer`, in float32, under BF16."""
    replicated: int
    """The parameters that stay in float32 under BF16, and so are whole on every rank: the tables and the norms."""


def sizes_of(config: RunConfig) -> Sizes:
    model, layout, dtype, family = config.model, config.parallelism, config.precision.dtype, diffusion_family(config)
    counts, shards = family.parameter_counts(model), layout.dp_shard * layout.cp
    lora = config.lora.rank * sum(map(sum, family.block_linears(config)))
    if dtype == "float32":
        # FSDP shards by the first dimension, and pads a first dimension of 1 to its number of ranks.
        block = counts.block + (shards - 1) * counts.block_one_row
        outer = counts.outer + (shards - 1) * counts.outer_one_row
        time_embedder = replicated = 0
    else:
        block, outer = counts.block - counts.block_float32, counts.outer - counts.outer_float32 - counts.time_embedder
        time_embedder, replicated = counts.time_embedder, model.n_layers * counts.block_float32 + counts.outer_float32
    return Sizes(
        item=ITEM_BYTES[dtype],
        shards=shards,
        uses_fsdp=config.world_size > 1 or dtype != "float32",
        tokens=config.train.local_batch_size * -(-family.tokens_per_sample(config) // layout.cp),
        block=block + lora,
        outer=outer,
        trained_block=lora or block,
        trained_outer=0 if lora else outer,
        time_embedder=time_embedder,
        replicated=replicated,
    )


def tensors(config: RunConfig) -> Tensors:
    """Returns the peak. It is at the backward pass's start, with all activations, or at its end, with all gradients."""
    model, size, family = config.model, sizes_of(config), diffusion_family(config)
    experts, policies = len(family.weight_folders(model)), layer_policies(config)
    trained, in_float32 = trained_parameters(config, size), size.time_embedder / size.shards + size.replicated
    gradients = 4 * trained / size.shards + (0 if config.lora.rank else 4 * in_float32)
    update = Update(config, gradients / 4, trained_in_blocks(config, size))

    whole = family.block_pass(config, size.tokens, "none").kept_bytes
    kept = {policy: family.block_pass(config, size.tokens, policy).kept_bytes for policy in set(policies)}
    # A block recomputes what it did not keep. By then the output layer has freed two streams.
    recomputed = max(0, whole - min(kept.values()) - 2 * size.item * size.tokens * model.dim)
    in_flight = size.tokens * (size.item * model.ffn_dim + 4 * model.dim) + _outside_blocks(config, size)
    if casts_eagerly(config):
        in_flight += size.tokens * model.ffn_dim * EAGER_CAST_SCRATCH_BYTES

    whole_blocks = model.n_layers + 1 if config.train.keep_gathered else 2
    summed = ITEM_BYTES[config.precision.reduce_dtype]
    reduced, accumulates = (size.item + summed) * size.trained_block * size.uses_fsdp, config.train.grad_accum > 1
    last_blocks = whole_blocks if accumulates else 2
    earlier, unreduced = gradients * accumulates, 0.0
    if accumulates and config.train.defer_reduction == "all":
        earlier, unreduced = 0, summed * trained
    moments = [
        Tensors(
            weights=4 * experts * ((model.n_layers * size.block + size.outer) / size.shards + in_float32),
            gradients=held_gradients,
            optimizer=experts * update.state_bytes,
            gathered=size.item * (size.outer + gathered * size.block) * size.uses_fsdp + 4 * size.time_embedder + sent,
            activations=activations + recomputed + in_flight,
            slack=0.1 * whole,
        )
        for activations, gathered, held_gradients, sent in [
            (sum(map(kept.__getitem__, policies)), whole_blocks, earlier, unreduced),
            (kept[policies[0]], last_blocks, earlier if unreduced else gradients, reduced + unreduced),
        ]
    ]
    return update.peak(max(moments, key=lambda each: each.alive))


def trained_parameters(config: RunConfig, size: Sizes) -> int:
    """Returns the trained parameters of one transformer's FSDP units, before they are sharded."""
    return config.model.n_layers * size.trained_block + size.trained_outer


def trained_in_blocks(config: RunConfig, size: Sizes) -> float:
    """Returns one rank's part of the blocks' trained parameters."""
    return config.model.n_layers * size.trained_block / size.shards


def _outside_blocks(config: RunConfig, size: Sizes) -> float:
    """Returns the bytes of the latents with their noise, which every rank has whole, and of the outer activations."""
    family = diffusion_family(config)
    values = config.train.local_batch_size * math.prod(family.latent_shape(config))
    return 4 * 4 * values + family.outer_streams(config) * size.item * size.tokens * config.model.dim
