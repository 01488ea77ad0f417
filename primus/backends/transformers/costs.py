"""The collectives and the work of a step with the classes of `transformers`. This module imports no torch."""

import functools
from collections.abc import Iterator

from primus.backends.transformers import memory
from primus.backends.transformers.activations import exchanged
from primus.backends.transformers.memory import blocks, pass_tokens, tensors
from primus.config.schema import RunConfig
from primus.costs import deepep
from primus.costs import lora as lora_costs
from primus.costs import optimizer as optimizer_costs
from primus.costs import terms as costs
from primus.costs.terms import Collective, Work
from primus.costs.traffic import layer_bytes
from primus.families.network import network_of
from primus.weights.layers import Attention, Layer, Recurrence

__all__ = ["collectives", "tensors", "work"]

_KEEP_EXPERTS = ("none", "gemms")
_KEEP_PROJECTIONS = (*_KEEP_EXPERTS, "projections")


def collectives(config: RunConfig) -> list[Collective]:
    found = [each for each in (*_of_weights(config), *_of_activations(config)) if each.ranks > 1 and each.elements]
    found = lora_costs.collectives(config, found) if config.lora.rank else found
    return found + optimizer_costs.collectives(config)


def _of_weights(config: RunConfig) -> list[Collective]:
    """Returns FSDP's collectives, for blocks of the mean size. Under `ep`, a layer's experts are their own unit."""
    layout, train, network = config.parallelism, config.train, network_of(config.model)
    shards, layers, dtype = layout.dp_shard * layout.cp, len(network.layers), config.precision.dtype
    traffic = functools.partial(
        costs.fsdp_traffic,
        reduced_as=config.precision.reduce_dtype,
        exchanges=costs.exchanges_gradients(config),
        passes=train.grad_accum,
        shards=(shards, 1),
        replicas=(layout.dp_replicate, shards),
        stays_gathered=train.keep_gathered,
        deferred=train.defer_reduction,
        reshards=not train.keep_gathered,
    )
    block = (network.in_layers - network.routed * (layout.ep > 1)) // layers
    found = traffic("embedding", dtype, network.outer, network.outer, reshards=False)
    found += traffic("block", dtype, block, block, units=layers)
    if layout.ep > 1:
        own, units = network.routed // network.expert_layers // layout.ep, network.expert_layers
        found += traffic("expert", dtype, own, own, units=units, shards=(shards // layout.ep, layout.ep))
    return found


def _of_activations(config: RunConfig) -> Iterator[Collective]:
    """Yields the all-to-alls of expert and context parallelism, each of the mean size. Recomputation repeats them."""
    layout, tokens = config.parallelism, pass_tokens(config)
    sent: dict[tuple[str, str], list[tuple[int, int]]] = {("ep", "routed tokens"): [], ("cp", "heads"): []}
    for (layer, policy), count in blocks(config).items():
        if layer.experts:
            calls = 2 * count * (2 if policy in _KEEP_EXPERTS else 3)
            sent["ep", "routed tokens"].append((layer.experts.top_k * layer.experts.width, calls))
        if layer.mixer:
            calls = count * (2 if policy in _KEEP_PROJECTIONS else 3)
            sent["cp", "heads"] += [(size, calls) for size in exchanged(config, layer.mixer) if size]
    for (group, carries), messages in sent.items():
        if calls := sum(calls for _, calls in messages):
            size = tokens * sum(size * calls for size, calls in messages) // calls
            ranks, calls = getattr(layout, group), calls * config.train.grad_accum
            yield Collective("all_to_all", carries, group, ranks, 1, config.precision.dtype, size, calls)


def work(config: RunConfig) -> Work:
    tokens, network, model = pass_tokens(config), network_of(config.model), config.model
    of_a_pass = costs.output_work(config, tokens * model.vocab_size, costs.LOGIT_BYTES[config.train.loss])
    beside_output = network.multiplied - model.vocab_size * model.dim
    of_a_pass = of_a_pass.plus(Work(matmul_flops=2 * costs.gemm_passes(config) * tokens * beside_output))
    for (layer, policy), count in blocks(config).items():
        of_a_pass = of_a_pass.plus(_block_work(config, layer, policy, tokens), count)
    whole = Work().plus(of_a_pass, config.train.grad_accum)
    return lora_costs.work(config, whole) if config.lora.rank else memory.update(config).added_to(whole)


def _block_work(config: RunConfig, layer: Layer, policy: str, tokens: int) -> Work:
    """Returns a block's work in one forward and backward pass over that many tokens."""
    passes, dense = costs.gemm_passes(config), sum(each.size for each in layer.linears) + layer.unexplained
    # A recomputation ends before the last GEMM of its checkpoint, whose output the backward pass does not read.
    repeated = 0 if policy in _KEEP_EXPERTS or not layer.linears else max(0, dense - layer.linears[-1].size)
    if policy == "projections":
        repeated = max(0, repeated - sum(each.size for each in layer.attention_linears))
    chosen, repeats_experts = layer.routed - layer.idle, policy not in _KEEP_EXPERTS
    recomputes = policy != "none" and not (policy == "gemms" and config.train.compile)
    spare = deepep.spare_row_bytes(config, recomputes=repeats_experts) if layer.experts else 0
    rest = Work(
        attention_flops=tokens * _mixing_flops(config, layer.mixer, policy) if layer.mixer else 0,
        expert_flops=2 * tokens * chosen * (passes + repeats_experts),
        streamed_bytes=layer_bytes(config, tokens, layer, recomputes=recomputes) + tokens * spare,
    )
    return costs.linear_work(config, 2 * tokens * max(0, passes * dense + repeated)).plus(rest)


def _mixing_flops(config: RunConfig, mixer: Attention | Recurrence, policy: str) -> float:
    """Returns the FLOPs that attention's kernel or a scan really spends on a token, in both passes."""
    if isinstance(mixer, Recurrence):  # its backward pass repeats the forward one, and no policy keeps its output
        return mixer.flops(0) / 3 * (4 + (policy != "none"))
    length, cp = config.train.seq_len, config.parallelism.cp
    # A causal kernel skips half the scores, and those outside a window. A selection of tokens is only a mask.
    window = min(length, mixer.window or length)
    scores = cp * length if mixer.selects and length > mixer.selects else window - window**2 / (2 * length)
    heads = exchanged(config, mixer)[1] / mixer.value  # with any that are padding
    # The backward pass has five GEMMs to the forward's two.
    return 2 * scores * heads * (mixer.key + mixer.value) * (3.5 + (policy == "full"))
