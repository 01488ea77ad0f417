"""The optimizer's state, scratch, collectives and work, for every backend's cost model. Imports no torch."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from primus.config.schema import RunConfig
from primus.costs.terms import ITEM_BYTES, Collective, Tensors, Work
from primus.plugins import family_of

NEWTON_SCHULZ_STEPS = 5
ROUND_ELEMENTS = 2**27
"""The elements that a Muon rank orthogonalises between two all-to-alls, unless a single matrix is larger."""
CHUNK_ELEMENTS = 2**24
"""The elements of a weight that AdamW updates at once when its moments are in BF16."""
_MAX_REPLICAS = 8
_ADAM_BYTES = 40
"""The bytes that are read and written for each parameter, to clip its gradient and update it with AdamW."""
_BF16_ADAM_BYTES = {True: 32, False: 230}
"""The same traffic with BF16 moments, by whether the update is compiled into one kernel."""
_MUON_BYTES = 80
"""The same traffic for Muon, without its GEMMs."""
_CHUNK_SCRATCH_BYTES = 32
"""The float32 tensors that an uncompiled update holds at once, for each element of a chunk."""


class _Stack(NamedTuple):
    """Matrices of one shape that Muon orthogonalises in one batch."""

    depth: int
    short: int
    long: int
    is_shared: bool
    """Whether the stack is sent to one rank, its owner, to be orthogonalised. Otherwise one rank has all of it."""

    @property
    def elements(self) -> int:
        return self.depth * self.short * self.long

    @property
    def iteration_bytes(self) -> int:
        return 4 * self.elements + 2 * self.depth * self.short**2

    @property
    def flops(self) -> int:
        return NEWTON_SCHULZ_STEPS * self.depth * self.short**2 * (4 * self.long + 2 * self.short)


class Sharing(NamedTuple):
    """The consecutive ranks among which Muon's matrices are divided."""

    ranks: int
    replicated: bool = False
    """Whether each of those ranks has all of the weights and their state."""


def sharing_of(config: RunConfig) -> Sharing:
    """Returns the ranks that divide Muon's work: those of one replica of a pipeline stage.

    Under DDP they are a few replicas. Each replica keeps all the group's results, so the group is kept small.
    """
    layout = config.parallelism
    if layout.dp_replicate == config.world_size > 1:
        ranks = max(size for size in range(1, _MAX_REPLICAS + 1) if layout.dp_replicate % size == 0)
        return Sharing(ranks, replicated=ranks > 1)
    return Sharing(layout.dp_shard * layout.cp * layout.tp)


def stack_depth(rows: int, columns: int) -> int:
    """Returns how many experts' matrices are orthogonalised in one batch."""
    return max(1, ROUND_ELEMENTS // (rows * columns))


class Update:
    """The cost model of the optimizer's step on one rank."""

    def __init__(self, config: RunConfig, trained: float, in_blocks: float, sharing: Sharing | None = None) -> None:
        """Takes the number of parameters that the rank updates, and how many of them lie in blocks.

        Under Muon, all that lie in blocks count as Muon's, since the norms and routers among them are tiny.
        """
        self._config, self._trained, self._sharing = config, trained, sharing or sharing_of(config)
        self._of_muon = in_blocks if config.optimizer.algorithm == "muon" else 0
        self._stacks = _stacks(config, self._sharing)

    @property
    def state_bytes(self) -> float:
        """Returns the size of the optimizer's state. AdamW has two moments for each parameter, and Muon has one."""
        return ITEM_BYTES[self._config.optimizer.state_dtype] * (2 * self._trained - self._of_muon)

    def peak(self, of_passes: Tensors, gradients: float | None = None) -> Tensors:
        """Returns the peak of the passes, or the update's own peak if that is higher. Fused AdamW needs no scratch."""
        scratch, gradients = max(self._muon_scratch(), self._adam_scratch()), gradients or 4 * self._trained
        of_update = Tensors(of_passes.weights, gradients, of_passes.optimizer + scratch, slack=of_passes.slack)
        return of_update if scratch and of_update.alive > of_passes.alive else of_passes

    def added_to(self, work: Work) -> Work:
        """Returns the work of the passes with the update's added to it."""
        in_float32 = self._config.optimizer.state_dtype == "float32"
        adam = _ADAM_BYTES if in_float32 else _BF16_ADAM_BYTES[self._config.train.compile]
        streamed = adam * (self._trained - self._of_muon) + _MUON_BYTES * self._of_muon
        evenly = sum(count * each.flops for each, count in self._stacks.items()) / self._sharing.ranks
        flops = max([evenly, *(each.flops for each in self._stacks)])
        return replace(work, matmul_flops=work.matmul_flops + flops, streamed_bytes=work.streamed_bytes + streamed)

    def _adam_scratch(self) -> float:
        config, model = self._config, self._config.model
        if config.optimizer.state_dtype == "float32" or config.train.compile:
            return 0
        rows = config.lora.rank or max(model.vocab_size * family_of(config).reads_tokens, model.ffn_dim)
        shards = 1 if self._sharing.replicated else self._sharing.ranks
        return _CHUNK_SCRATCH_BYTES * min(CHUNK_ELEMENTS, rows * model.dim / shards)

    def _muon_scratch(self) -> float:
        """Returns the largest of Muon's three needs for scratch.

        They are a round's buffers; a round's matrices, with two iterates and a Gram matrix; and one update in float32.
        """
        (ranks, replicated), (_, in_round) = self._sharing, _rounds(self._stacks, self._sharing)
        advancing = 6 if self._config.optimizer.state_dtype == "float32" else 8
        peaks = [4 * in_round * (ranks if replicated else 1)]
        for each in self._stacks:
            peaks.append(2 * (in_round if each.is_shared else each.elements) + each.iteration_bytes)
            peaks.append(advancing * each.elements // (ranks if each.is_shared and not replicated else 1))
        return max(peaks)


def collectives(config: RunConfig, sharing: Sharing | None = None) -> list[Collective]:
    """Returns Muon's all-to-alls, which send each update to its owner and bring it back orthogonalised."""
    ranks, replicated = sharing = sharing or sharing_of(config)
    rounds, elements = _rounds(_stacks(config, sharing), sharing)
    group = "dp_replicate" if replicated else "dp_shard" if ranks > config.parallelism.tp else "tp"
    # A replica has the update already, and sends its result to all the others.
    elements, calls = (ranks * elements, rounds) if replicated else (elements, 2 * rounds)
    return [Collective("all_to_all", "Muon's updates", group, ranks, 1, "bfloat16", elements, calls)] if calls else []


def _rounds(stacks: Mapping[_Stack, float], sharing: Sharing) -> tuple[int, int]:
    """Returns the number of Muon's rounds of all-to-alls, and the elements that an owner has in each round."""
    if not (owned := [(each.elements, count / sharing.ranks) for each, count in stacks.items() if each.is_shared]):
        return 0, 0
    rounds = math.ceil(sum(count / max(1, ROUND_ELEMENTS // size) for size, count in owned))
    return rounds, round(max(sum(size * count for size, count in owned) / rounds, *(size for size, _ in owned)))


def _stacks(config: RunConfig, sharing: Sharing) -> dict[_Stack, float]:
    """Returns each kind of stack that Muon has in a pipeline stage, with the number of such stacks."""
    if config.optimizer.algorithm != "muon":
        return {}
    model, layout, (ranks, replicated) = config.model, config.parallelism, sharing
    shapes = Counter(_linear_shapes(config))
    found = {_Stack(1, *shape, ranks > 1): count / layout.pp for shape, count in shapes.items()}
    for short, long in _expert_shapes(config):
        # FSDP and EP give a rank whole experts while there are enough of them.
        cuts = layout.tp if layout.ep == 1 else max(1, ranks // model.moe.n_experts)
        held = model.moe.n_experts if replicated else -(-model.moe.n_experts * cuts // ranks)
        stack = _Stack(min(held, stack_depth(short, long)), short, long, ranks > 1 and (replicated or cuts > 1))
        found[stack] = found.get(stack, 0) + model.n_moe_layers * model.moe.n_experts / stack.depth / layout.pp
    return found


def _expert_shapes(config: RunConfig) -> list[list[int]]:
    """Returns the shapes of one routed expert's trained matrices, each with its shorter side first."""
    model, lora = config.model, config.lora
    shapes = [(model.dim, model.moe.ffn_dim)] * 3
    if lora.rank:
        sides = (model.dim, 2 * model.moe.ffn_dim, model.moe.ffn_dim, model.dim)
        shapes = [(lora.rank, side) for side in sides if lora.adapts_experts]
    return list(map(sorted, shapes)) if model.n_moe_layers else []


def _linear_shapes(config: RunConfig) -> list[tuple[int, int]]:
    """Returns the shapes of the trained matrices in all blocks' linear layers, each with its shorter side first."""
    shapes, rank = family_of(config).trained_linears(config), config.lora.rank
    if rank:
        shapes = [(rank, side) for shape in shapes for side in shape if config.lora.targets != "experts"]
    return [(min(shape), max(shape)) for shape in shapes]
