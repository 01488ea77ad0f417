"""Checks DeepEP against the all-to-all, and times both, on one layer's routed experts with the real collectives.

Every pass is a collective, so the ranks agree on each result before they go on.
"""

import functools
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from primus.config.schema import RunConfig
from primus.kernels import deepep, routing, turbo
from primus.kernels.all_to_all import RoundTrip, finished, grouped_by_expert
from primus.kernels.benchmark import KernelTiming
from primus.kernels.catalog import chosen_kernel
from primus.kernels.comparison import TOLERANCES, Compute, first_line, forward_and_backward, relative_error
from primus.kernels.deepep_limits import pass_tokens
from primus.kernels.deepep_links import close_links, link_for
from primus.kernels.expert_projection import Projection
from primus.kernels.grouped_mm import swiglu

T = TypeVar("T")
_ROUNDS = 5
_WORST_CASE_TOKENS = 256
_FP8_TOLERANCE = 0.2
"""The two ways round different values to FP8: each is up to a tenth from the truth. BF16 is checked too."""
_RESULTS = ("output", *(f"gradient of {name}" for name in ("the tokens", "the scores", "w1", "w2", "w3")))


class _RuledOut(Exception):
    """DeepEP failed on some rank. Every rank raises this together."""


def time_dispatch(config: RunConfig, names: list[str], device: torch.device) -> dict[str, KernelTiming]:
    """Returns the timings of the named ways, which include `deepep`. Each is the same on all ranks."""
    is_whole = config.parallelism.ep == dist.get_world_size()
    group = dist.group.WORLD if is_whole else dist.new_subgroups(config.parallelism.ep)[0]  # as the engine's mesh
    try:
        seconds = _check_and_time(config, names, group, device)
    except _RuledOut as cause:
        return {"deepep": KernelTiming(problem=str(cause))} | {name: KernelTiming() for name in set(names) - {"deepep"}}
    finally:
        if not is_whole:
            dist.destroy_process_group(group)
    if min(names, key=seconds.__getitem__) != "deepep":
        close_links()
    return {name: KernelTiming(seconds[name]) for name in names}


def _check_and_time(config: RunConfig, names: list[str], group: Any, device: torch.device) -> dict[str, float]:
    scaling = config.precision.scaling if chosen_kernel(config, "grouped_mm") == "turbo_fp8" else None
    _require(deepep.why_unavailable)
    _on_all_ranks(lambda: link_for(group, config.model.dim))  # a link that only some ranks have cannot be closed
    try:
        worst = _on_all_ranks(lambda: _Layer(config, group, device, _WORST_CASE_TOKENS, None, is_worst_case=True))
        _require(worst.mismatch)
        layer = _on_all_ranks(lambda: _Layer(config, group, device, pass_tokens(config), scaling, is_worst_case=False))
        _require(layer.mismatch)
        ways = {"deepep": layer.by_deepep, "all_to_all": layer.by_all_to_all(compiled=config.train.compile)}
        seconds = {name: _on_all_ranks(functools.partial(layer.seconds, ways[name])) for name in names}
    except _RuledOut:
        close_links()
        raise
    return {name: max(_from_all_ranks(each)) for name, each in seconds.items()}


def _on_all_ranks(work: Callable[[], T]) -> T:
    """Returns the work's result. An error on any rank rules DeepEP out."""
    try:
        result = work()
    except Exception as error:
        _agree(f"it raised {first_line(error)}")
        raise
    _agree(None)
    return result


def _require(find_problem: Callable[[], str | None]) -> None:
    _agree(_on_all_ranks(find_problem))


def _agree(problem: str | None) -> None:
    """Rules DeepEP out if any rank has a problem."""
    problems = _from_all_ranks(problem)
    if any(problems):
        rank, first = next((rank, each) for rank, each in enumerate(problems) if each)
        raise _RuledOut(first if all(problems) else f"{first}, on rank {rank}")


def _from_all_ranks(value: Any) -> list[Any]:
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


class _Layer:
    """Random tokens and experts. In the worst case, every token chooses the first rank's experts before any other."""

    def __init__(
        self, config: RunConfig, group: Any, device: torch.device, tokens: int, scaling: str | None, is_worst_case: bool
    ) -> None:
        dim, moe, generator = config.model.dim, config.model.moe, torch.Generator().manual_seed(dist.get_rank())
        self._group, self._scaling, self._experts = group, scaling, moe.n_experts
        appeal = torch.rand(tokens, moe.n_experts, generator=generator)
        appeal[:, : (local := moe.n_experts // group.size())] += is_worst_case
        self._chosen = appeal.topk(moe.top_k).indices.to(device)
        options: dict[str, Any] = {"device": device, "generator": torch.Generator(device).manual_seed(dist.get_rank())}
        shapes = (local, moe.ffn_dim, dim), (local, dim, moe.ffn_dim), (local, moe.ffn_dim, dim)
        self._inputs = [
            torch.randn(tokens, dim, dtype=torch.bfloat16, **options),
            torch.rand(tokens, moe.top_k, dtype=torch.bfloat16, **options),
            *(torch.randn(shape, dtype=torch.bfloat16, **options).mul_(shape[-1] ** -0.5) for shape in shapes),
        ]

    def by_deepep(self, tokens: Tensor, scores: Tensor, *weights: Tensor) -> Tensor:
        experts = deepep.DeepEp(self._group, tokens.shape[1], len(tokens), self._scaling)
        w1, w2, w3 = weights
        return experts(tokens, scores, self._chosen, Projection(torch.cat([w1, w3], 1)), Projection(w2))

    def by_all_to_all(self, *, compiled: bool) -> Compute:
        """Returns the all-to-all's way, compiled in the same three pieces as a run's if `compiled`."""
        multiply, experts, ranks = turbo.grouped(self._scaling).multiply, self._experts, self._group.size()

        def route(tokens: Tensor, chosen: Tensor) -> tuple[Tensor, ...]:
            counts, choices, places = routing.arrange(*routing.sort(chosen, experts), chosen.shape, None)
            return routing.spread(tokens, choices // chosen.shape[1], places), counts, choices, places

        def compute(rows: Tensor, counts: Tensor, *weights: Tensor) -> Tensor:
            return grouped_by_expert(lambda *grouped: swiglu(multiply, *grouped, *weights), rows, counts, 1)

        def combine(*inputs: Tensor) -> Tensor:
            return routing.combine(*inputs)

        piece: Callable[[Any], Any] = functools.partial(torch.compile, dynamic=False, disable=not compiled)
        first, second, third = piece(route), piece(compute), piece(combine)

        def run(tokens: Tensor, scores: Tensor, *weights: Tensor) -> Tensor:
            trip = RoundTrip(self._group)
            rows, counts, choices, places = first(tokens, self._chosen)
            rows, counts = trip.send(rows, counts)
            # A rank that gets no rows still takes part in the backward pass's all-to-all.
            rows = second(rows, counts.view(ranks, -1), *weights) if len(rows) else rows
            return third(finished(trip.send_back(rows)), scores, choices, places)

        return run

    def mismatch(self) -> str | None:
        """Returns what DeepEP computes differently from the all-to-all in eager code, or None."""
        expected = forward_and_backward(self.by_all_to_all(compiled=False), self._inputs)
        errors = map(relative_error, forward_and_backward(self.by_deepep, self._inputs), expected)
        for name, error in zip(_RESULTS, errors, strict=True):
            if not error <= (_FP8_TOLERANCE if self._scaling else TOLERANCES[torch.bfloat16]):
                return f"its {name} is off by {error:.2g} of the all-to-all's"
        return None

    def seconds(self, way: Compute) -> float:
        """Returns the mean time of passes that follow each other, as layers do, so that the host's waits count."""
        run, synchronize = (
            functools.partial(forward_and_backward, way, self._inputs),
            torch.get_device_module(self._chosen.device).synchronize,
        )
        run()
        synchronize()
        dist.barrier(self._group)
        started = time.perf_counter()
        for _ in range(_ROUNDS):
            run()
        synchronize()
        return (time.perf_counter() - started) / _ROUNDS
