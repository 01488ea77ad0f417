"""The collectives and the work of one step under the diffusion backend. Imports no torch."""

from statistics import fmean
from typing import Any

from primus.backends.diffusion.memory import sizes_of, trained_in_blocks, trained_parameters
from primus.config.schema import RunConfig
from primus.costs import optimizer
from primus.costs.terms import EAGER_CAST_BYTES, Collective, Work, casts_eagerly, exchanges_gradients, fsdp_traffic
from primus.data.video.family import diffusion_family
from primus.training.checkpointing_policies import layer_policies


def collectives(config: RunConfig) -> list[Collective]:
    model, layout, size, passes = config.model, config.parallelism, sizes_of(config), config.train.grad_accum
    trains_all, run_dtype = not config.lora.rank, config.precision.dtype
    units = [
        ("time embedder", "float32", size.time_embedder, size.time_embedder * trains_all, 1, False),
        ("block", run_dtype, size.block, size.trained_block, model.n_layers, not config.train.keep_gathered),
        ("embedding", run_dtype, size.outer, size.trained_outer, 1, False),
    ]
    shared: dict[str, Any] = {
        "passes": passes,
        "shards": (size.shards, 1),
        "replicas": (layout.dp_replicate, size.shards),
        "stays_gathered": config.train.keep_gathered,
        "deferred": config.train.defer_reduction,
    }
    reduction: dict[str, Any] = {"reduced_as": config.precision.reduce_dtype, "exchanges": exchanges_gradients(config)}
    found = []
    for unit, dtype, weights, trained, count, reshards in units:
        in_bf16 = {} if dtype == "float32" else reduction
        found += fsdp_traffic(unit, dtype, weights, trained, units=count, reshards=reshards, **shared, **in_bf16)
    if trains_all:
        everyone = ("dp_shard", config.world_size, 1)
        found.append(Collective("all_reduce", "tables' gradients", *everyone, "float32", size.replicated, 1))
    # Ulysses exchanges queries, keys, values and the output: forward, backward, and again where a block is recomputed.
    calls = 4 * sum(2 if policy == "none" else 3 for policy in layer_policies(config)) * passes
    found.append(Collective("all_to_all", "heads", "cp", layout.cp, 1, run_dtype, size.tokens * model.dim, calls))
    return [each for each in found if each.ranks > 1 and each.elements] + optimizer.collectives(config)


def work(config: RunConfig) -> Work:
    model, train, size, family = config.model, config.train, sizes_of(config), diffusion_family(config)
    samples, policies = train.local_batch_size * train.grad_accum / config.parallelism.cp, layer_policies(config)
    by_policy = {policy: family.block_pass(config, size.tokens, policy) for policy in {"none", *policies}}
    matmul, attention = family.forward_flops(model, family.tokens_per_sample(config))
    recomputed = fmean(by_policy[policy].recomputed_gemms for policy in policies)
    gemms = samples * matmul * (2 + (not config.lora.rank) + recomputed)
    streamed = train.grad_accum * model.n_layers * by_policy["none"].kept_bytes * (6 if train.compile else 10)
    streamed *= 4 / 3 - policies.count("none") / len(policies) / 3  # a checkpoint's elementwise work is done again
    if casts_eagerly(config):
        operands = size.tokens * family.cast_values(model) + size.block
        streamed += train.grad_accum * model.n_layers * operands * EAGER_CAST_BYTES
    passes = Work(
        matmul_flops=0 if config.precision.scaling else gemms,
        fp8_flops=gemms if config.precision.scaling else 0,
        attention_flops=samples * attention * (3 + policies.count("full") / len(policies)),
        streamed_bytes=streamed,
    )
    trained = trained_parameters(config, size) / size.shards
    return optimizer.Update(config, trained, trained_in_blocks(config, size)).added_to(passes)
