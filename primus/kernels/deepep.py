"""Expert parallelism by Primus-Turbo's DeepEP, in which the host never waits for the device.

A token travels once to each rank that has any of its experts, and that rank returns their weighted sum. The counts
stay on the device, so every buffer has room for the worst case, in which all ranks' tokens choose this rank's experts.
Only its first rows are written, and Turbo's kernels read no others.
"""

import re
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from primus.config.schema import RunConfig
from primus.errors import RunFailure
from primus.kernels import turbo
from primus.kernels.catalog import chosen_kernel
from primus.kernels.comparison import first_line
from primus.kernels.deepep_limits import pass_tokens
from primus.kernels.deepep_links import Link, link_for
from primus.kernels.expert_projection import Projection, project

_FIRST_SAFE_VERSION = (0, 4)
"""Before it, a race in `moe_permute` can lose rows (AMD-AGI/Primus-Turbo, pull request 435), which a check may miss."""


def why_unavailable() -> str | None:
    """Returns the reason that this rank's Primus-Turbo cannot serve, or None if it can. It calls no other rank."""
    try:
        import primus_turbo
        from primus_turbo.pytorch.deep_ep import Buffer  # noqa: F401
    except Exception as error:
        return f"loading it from Primus-Turbo raised {first_line(error)}"
    if tuple(map(int, re.findall(r"\d+", primus_turbo.__version__)[:2])) < _FIRST_SAFE_VERSION:
        return f"Primus-Turbo {primus_turbo.__version__} can lose rows as it sorts them by expert, which 0.4 mends"
    return None


class DeepEp:
    """The routed experts of a group of ranks. All of them build it together, and call it together."""

    def __init__(self, group: dist.ProcessGroup, dim: int, most_tokens: int, scaling: str | None) -> None:
        """Opens the link for training passes of up to `most_tokens`. Without `scaling`, the experts compute in BF16."""
        self._group, self._most_tokens, self._scaling = group, most_tokens, scaling
        self._link = link_for(group, dim)
        self._grouped_mm = turbo.grouped(scaling).multiply if scaling else turbo.grouped_without_clearing()

    def __call__(self, tokens: Tensor, scores: Tensor, chosen: Tensor, gate_up: Projection, down: Projection) -> Tensor:
        """Returns each token's sum over its `chosen` experts, weighted by its scores. The weights are this rank's."""
        from primus_turbo.pytorch.ops import moe_permute, moe_unpermute, swiglu_with_probs

        ranks, experts, top_k = self._group.size(), len(down.weight), chosen.shape[1]
        trip = _Trip(self._link, experts * ranks, self._bound(tokens) * ranks)
        rows, weights, choices = _Dispatch.apply(tokens.bfloat16(), scores.float(), chosen, trip)
        shape, most_rows = rows.shape, trip.most_tokens * min(top_k, experts)
        rows, places, counts, _, arrived, _, weights = moe_permute(
            rows, choices, num_local_experts=experts, num_topk=top_k, num_permuted_tokens=most_rows, probs=weights
        )
        is_written = (torch.arange(most_rows, device=counts.device) < counts.sum()).long()
        rows = project(self._multiply, rows, counts, gate_up)
        rows = swiglu_with_probs(rows, weights, is_written)
        rows = project(self._multiply, rows, counts, down)
        rows, _ = moe_unpermute(rows, places, arrived, restore_shape=shape, num_local_experts=experts)
        return _Combine.apply(rows, trip).type_as(tokens)

    def _bound(self, tokens: Tensor) -> int:
        """Returns a number of tokens that no rank exceeds in this pass.

        Outside training, the ranks must compare theirs, since prompts have no fixed size.
        """
        if not torch.is_grad_enabled():
            most = torch.full((), len(tokens), device=tokens.device)
            dist.all_reduce(most, dist.ReduceOp.MAX, self._group)
            return int(most)
        if len(tokens) > self._most_tokens:
            raise RunFailure(
                f"A training pass has {len(tokens):,} tokens, and DeepEP's buffers are for the {self._most_tokens:,} "
                "of train.local_batch_size and train.seq_len. Use kernels.dispatch=all_to_all."
            )
        return self._most_tokens

    def _multiply(self, rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
        """Multiplies by each expert's weight. A cast to FP8 reads every row, so the unwritten ones get zeros."""
        if not self._scaling:
            return self._grouped_mm(rows, weights, counts)
        from primus_turbo.triton.grouped_gemm.grouped_gemm_kernel import grouped_gemm_output_tail_kernel as clear_tail

        _, offsets = turbo.groups(counts)
        clear_tail(rows.detach(), offsets)
        out = self._grouped_mm(rows, weights, counts)
        if out.requires_grad:
            out.register_hook(lambda grad: clear_tail(grad, offsets))
        return out


def deepep_for(config: RunConfig, group: dist.ProcessGroup) -> DeepEp:
    """Returns DeepEP for one layer of the run. All ranks of the group call it together."""
    if reason := why_unavailable():
        raise RunFailure(f"DeepEP cannot be used: {reason}. Use AMD's image, or kernels.dispatch=all_to_all.")
    is_fp8 = chosen_kernel(config, "grouped_mm") == "turbo_fp8" and not config.lora.rank
    return DeepEp(group, config.model.dim, pass_tokens(config), config.precision.scaling if is_fp8 else None)


@dataclass
class _Trip:
    """What the exchanges of one layer share, through one forward pass and its backward pass."""

    link: Link
    experts: int
    most_tokens: int
    handle: Any = None


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, scores: Tensor, chosen: Tensor, trip: _Trip) -> tuple[Tensor, ...]:
        given = tokens.contiguous(), scores.contiguous(), chosen.contiguous()
        *received, trip.handle = trip.link.dispatch(*given, trip.experts, trip.most_tokens)
        ctx.trip = trip
        return tuple(received)

    @staticmethod
    def backward(ctx: Any, grad_rows: Tensor, grad_weights: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.trip.link.combine(grad_rows.contiguous(), ctx.trip.handle, grad_weights.contiguous()), None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, trip: _Trip) -> Tensor:
        ctx.trip = trip
        return trip.link.combine(rows, trip.handle)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.trip.link.dispatch_again(grad.contiguous(), ctx.trip.handle), None
