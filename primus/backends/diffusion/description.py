"""What the diffusion backend can run, and a step's memory, collectives and work. Imports no torch."""

from dataclasses import dataclass
from statistics import fmean
from typing import Any

from primus.config.schema import RunConfig
from primus.costs import optimizer as optimizer_costs
from primus.costs import terms as costs
from primus.costs.terms import Collective, Tensors, Work
from primus.data.video.shapes import PATCH, TEXT_TOKENS
from primus.errors import Refusal, one_of
from primus.families import tokens_per_sample, wan
from primus.training.checkpointing_policies import layer_policies
from primus.weights.pipeline import pipeline_options, scheduler_config, transformer_config


def check(config: RunConfig) -> list[str]:
    model, layout, precision = config.model, config.parallelism, config.precision
    if model.architecture != "wan":
        raise Refusal(
            f"backend=diffusion has only Wan models, and {model.name} is a language model. Leave backend out."
        )
    for name in ("tp", "pp"):
        if getattr(layout, name) > 1:
            raise Refusal(f"backend=diffusion has no parallelism.{name}. Use parallelism=fsdp, with parallelism.cp.")
    if model.n_heads % layout.cp:
        usable = [each for each in range(1, min(model.n_heads, 64) + 1) if model.n_heads % each == 0]
        raise Refusal(
            f"parallelism.cp={layout.cp} does not divide {model.name}'s {model.n_heads} heads, which Ulysses "
            f"shares out. Use {one_of(usable)}."
        )
    if precision.scaling == "mx":
        raise Refusal(f"backend=diffusion has no precision={precision.name}. Use fp8 or fp8_rowwise.")
    if precision.scaling and (model.dim % 16 or model.ffn_dim % 16):
        raise Refusal(f"precision={precision.name} needs model.dim and model.ffn_dim to be multiples of 16.")
    for name in config.backend.overrides:
        raise Refusal(f"backend.overrides.{name} is not an option: backend=diffusion has none but Primus's own keys.")
    if "embeddings" in config.optimizer.undecayed:
        return [f"{model.name} has no embedding table, so `embeddings` in optimizer.no_decay has no effect."]
    return []


def native_options(config: RunConfig) -> dict[str, Any]:
    parts = {
        "transformer": transformer_config(config.model),
        "scheduler": scheduler_config(config),
        "pipeline": pipeline_options(config.model),
    }
    return {f"{part}.{name}": value for part, options in parts.items() for name, value in options.items()}


@dataclass(frozen=True)
class _Sizes:
    """Of one transformer, and of one rank's pass through it."""

    dtype: str
    item: int
    shards: int
    uses_fsdp: bool
    tokens: int
    block: int
    outer: int
    trained_block: int
    trained_outer: int
    time_embedder: int
    """Under BF16 it is gathered apart from `outer`, in float32."""
    replicated: int
    """Under BF16, the tables and norms stay in float32, and whole on every rank."""


def _sizes(config: RunConfig) -> _Sizes:
    model, layout, dtype = config.model, config.parallelism, config.precision.dtype
    adapters, outer = wan.block_adapters(model, config.lora), wan.outer_parameters(model)
    shards = layout.dp_shard * layout.cp
    block, time_embedder, replicated = wan.block_parameters(model), 0, 0
    if dtype == "float32":
        # FSDP shards by the first dimension, and pads that of each modulation table from 1 to its ranks.
        block, outer = block + (shards - 1) * 6 * model.dim, outer + (shards - 1) * 2 * model.dim
    else:
        time_embedder = (model.video.freq_dim + model.dim + 2) * model.dim
        block, outer = block - 8 * model.dim, outer - 2 * model.dim - time_embedder
        replicated = (8 * model.n_layers + 2) * model.dim
    return _Sizes(
        dtype=dtype,
        item=costs.ITEM_BYTES[dtype],
        shards=shards,
        uses_fsdp=config.world_size > 1 or dtype != "float32",
        tokens=config.train.local_batch_size * -(-tokens_per_sample(config) // layout.cp),
        block=block + adapters,
        outer=outer,
        trained_block=adapters or block,
        trained_outer=0 if adapters else outer,
        time_embedder=time_embedder,
        replicated=replicated,
    )


def tensors(config: RunConfig) -> Tensors:
    """The peak is at the backward pass's start, with all activations, or at its end, with all gradients."""
    model, size, experts = config.model, _sizes(config), len(config.model.video.transformers)
    in_float32 = size.time_embedder / size.shards + size.replicated
    gradients = 4 * (model.n_layers * size.trained_block + size.trained_outer) / size.shards
    gradients += 0 if config.lora.rank else 4 * in_float32
    update = optimizer_costs.Update(config, gradients / 4, _trained_in_blocks(config, size))
    whole, rungs = _saved_by_block(config, size), layer_policies(config)
    kept = {rung: _kept_by_block(config, size, rung) for rung in set(rungs)}
    in_flight = size.tokens * (size.item * model.ffn_dim + 4 * model.dim) + _saved_outside(config, size)
    if costs.casts_eagerly(config):
        in_flight += size.tokens * model.ffn_dim * costs.EAGER_CAST_SCRATCH_BYTES
    recomputed = max(_recomputed_by_block(config, size, rung) for rung in kept)
    whole_blocks = model.n_layers + 1 if config.train.keep_gathered else 2
    reduced, accumulates = (size.item + 4) * size.trained_block * size.uses_fsdp, config.train.grad_accum > 1
    last_blocks = whole_blocks if accumulates else 2
    earlier, unreduced = gradients * accumulates, 0.0
    if accumulates and config.train.defer_reduction == "all":
        earlier, unreduced = 0, 4 * (model.n_layers * size.trained_block + size.trained_outer)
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
            (sum(map(kept.__getitem__, rungs)), whole_blocks, earlier, unreduced),
            (kept[rungs[0]], last_blocks, earlier if unreduced else gradients, reduced + unreduced),
        ]
    ]
    return update.peak(max(moments, key=lambda each: each.alive))


def _trained_in_blocks(config: RunConfig, size: _Sizes) -> float:
    return config.model.n_layers * size.trained_block / size.shards


def _has_token_timesteps(config: RunConfig) -> bool:
    return config.model.video.takes_images and config.flow.image_share > 0


def _saved_by_block(config: RunConfig, size: _Sizes) -> float:
    """For its backward pass, when it recomputes nothing."""
    model, item, trains_all = config.model, size.item, not config.lora.rank
    if config.train.compile:  # the norms, the modulation and the activation are recomputed from what is kept
        per_token: float = item * (17 * model.dim + model.ffn_dim * (1 + trains_all))
    else:
        in_float32 = 12.5 + (7 if _has_token_timesteps(config) else 0) - (0 if trains_all else 7.5)
        has_ffn_inputs = trains_all or config.lora.targets == "all"
        per_token = model.dim * (4 * in_float32 + item * 10) + item * model.ffn_dim * (1 + has_ffn_inputs)
    return size.tokens * per_token


def _kept_by_block(config: RunConfig, size: _Sizes, rung: str) -> float:
    if rung == "none":
        return _saved_by_block(config, size)
    # The input; both attentions' outputs; the six GEMMs around them that see every token; the feed-forward's two.
    streams = {"full": 1, "selective": 3, "attention": 3, "projections": 9, "gemms": 10}[rung]
    text = 2 * config.train.local_batch_size * TEXT_TOKENS * config.model.dim * (streams > 3)
    return size.item * (size.tokens * (streams * config.model.dim + config.model.ffn_dim * (rung == "gemms")) + text)


def _recomputed_by_block(config: RunConfig, size: _Sizes, rung: str) -> float:
    """Beyond what it kept. By then the output layer has freed two streams."""
    freed = 2 * size.item * size.tokens * config.model.dim
    return max(0, _saved_by_block(config, size) - _kept_by_block(config, size, rung) - freed)


def _recomputed_share(config: RunConfig, rung: str) -> float:
    """Of a block's GEMMs. The gates' gradients read the last one's output too."""
    feed_forward = config.model.ffn_dim / (config.model.ffn_dim + 3 * config.model.dim)
    return {"none": 0, "gemms": 0, "projections": feed_forward}.get(rung, 1)


def _saved_outside(config: RunConfig, size: _Sizes) -> float:
    """The latents with their noise, which every rank has whole; and the timesteps' embeddings with their gradient."""
    values = config.train.local_batch_size * tokens_per_sample(config) * config.model.video.latent_channels * PATCH**2
    streams = 22 if _has_token_timesteps(config) else 2
    return 4 * 4 * values + streams * size.item * size.tokens * config.model.dim


def collectives(config: RunConfig) -> list[Collective]:
    model, layout, size, passes = config.model, config.parallelism, _sizes(config), config.train.grad_accum
    trains_all = not config.lora.rank
    units = [
        ("time embedder", "float32", size.time_embedder, size.time_embedder * trains_all, 1, False),
        ("block", size.dtype, size.block, size.trained_block, model.n_layers, not config.train.keep_gathered),
        ("embedding", size.dtype, size.outer, size.trained_outer, 1, False),
    ]
    shared: dict[str, Any] = {
        "passes": passes,
        "shards": (size.shards, 1),
        "replicas": (layout.dp_replicate, size.shards),
    }
    shared |= {"stays_gathered": config.train.keep_gathered, "deferred": config.train.defer_reduction}
    found = []
    for unit, dtype, weights, trained, count, reshards in units:
        found += costs.fsdp_traffic(unit, dtype, weights, trained, units=count, reshards=reshards, **shared)
    if trains_all:
        everyone = ("dp_shard", config.world_size, 1)
        found.append(Collective("all_reduce", "tables' gradients", *everyone, "float32", size.replicated, 1))
    # Queries, keys, values and the output: forward, backward, and forward again where a block is recomputed.
    calls = 4 * sum(2 if rung == "none" else 3 for rung in layer_policies(config)) * passes
    found.append(Collective("all_to_all", "heads", "cp", layout.cp, 1, size.dtype, size.tokens * model.dim, calls))
    return [each for each in found if each.ranks > 1 and each.elements] + optimizer_costs.collectives(config)


def work(config: RunConfig) -> Work:
    train, size = config.train, _sizes(config)
    samples = train.local_batch_size * train.grad_accum / config.parallelism.cp
    matmul, attention = wan.forward_flops(config.model, tokens_per_sample(config))
    rungs = layer_policies(config)
    gemms = samples * matmul * (2 + (not config.lora.rank) + fmean(_recomputed_share(config, each) for each in rungs))
    trained = (config.model.n_layers * size.trained_block + size.trained_outer) / size.shards
    streamed = train.grad_accum * config.model.n_layers * _saved_by_block(config, size) * (6 if train.compile else 10)
    streamed *= 4 / 3 - rungs.count("none") / len(rungs) / 3  # a checkpoint's elementwise work is done again
    if costs.casts_eagerly(config):
        # Six layers of `dim` by `dim` see every token, and so do the two of the feed-forward.
        operands = size.tokens * (14 * config.model.dim + 2 * config.model.ffn_dim) + size.block
        streamed += train.grad_accum * config.model.n_layers * operands * costs.EAGER_CAST_BYTES
    passes = Work(
        matmul_flops=0 if config.precision.scaling else gemms,
        fp8_flops=gemms if config.precision.scaling else 0,
        attention_flops=samples * attention * (3 + rungs.count("full") / len(rungs)),
        streamed_bytes=streamed,
    )
    return optimizer_costs.Update(config, trained, _trained_in_blocks(config, size)).added_to(passes)
