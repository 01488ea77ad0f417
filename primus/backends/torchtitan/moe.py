"""The mixture of experts that Primus puts in place of TorchTitan's, with its router, experts and weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed._functional_collectives import (
    AsyncCollectiveTensor,
    all_to_all_single,
    all_to_all_single_autograd,
)
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.nn.functional import pad, silu
from torchtitan.models.moe import MoE, utils
from torchtitan.models.moe.moe import GroupedExperts, TokenChoiceTopKRouter

from primus.kernels.grouped_mm import GroupedMm
from primus.kernels.routing import by_expert, combine, inverse, spread, within_best_groups

Seen = list[tuple[Tensor, Tensor]]
"""A list to which a router appends every token's scores for all experts, and the experts that it chose."""


class OpenRouter(TokenChoiceTopKRouter):
    """TorchTitan's router, which can also show all its scores, and choose a group by its best score alone."""

    group_score = "best_two"

    def forward(self, x: Tensor, expert_bias: Tensor | None = None, seen: Seen | None = None) -> tuple[Tensor, ...]:
        logits = self.gate(x).float()
        scores = logits.sigmoid() if self.score_func == "sigmoid" else logits.softmax(1)
        if self._debug_force_load_balance:
            chosen, weights = self._debug_force_load_balance_routing(scores)
        else:
            biased = scores.detach() if expert_bias is None else scores.detach() + expert_bias
            chosen = self._within_best_groups(biased).topk(self.top_k, sorted=False).indices
            weights = scores.gather(1, chosen)
        if self.route_norm:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        if seen is not None:
            seen.append((scores, chosen))
        counts = torch.histc(chosen.view(-1), bins=self.num_experts, min=0, max=self.num_experts)
        return weights * self.route_scale, chosen, counts

    def _within_best_groups(self, scores: Tensor) -> Tensor:
        if self.num_expert_groups is None:
            return scores
        if self.group_score == "best_two":
            return self._get_node_limited_routing_scores(scores)
        return within_best_groups(scores, self.num_expert_groups, self.num_limited_groups)


class LeanMoE(MoE):
    """A MoE layer that needs less memory and fewer copies than TorchTitan's.

    TorchTitan's copies the routed rows about twice as often, and keeps a float32 copy of each expert's outputs.
    """

    exchanges_tokens: bool = False
    """Whether tokens travel between ranks, as under EP. The experts then group and pad the rows that they receive."""
    tp_mesh: DeviceMesh | None = None
    splits_tokens: bool = False
    """Whether each TP rank routes only its own part of the tokens, as it does under TP and EP together."""

    def forward(self, x: Tensor, seen: Seen | None = None) -> Tensor:
        tokens = x.view(-1, x.shape[-1])
        rows, counts, *routing = self.route(tokens, seen)
        rows = self.experts(rows, counts)
        shared = None if self.shared_experts is None else self.shared_experts(tokens)  # while the rows travel back
        return self.combine(_finished(rows), shared, *routing).view(x.shape)

    def route(self, tokens: Tensor, seen: Seen | None) -> tuple[Tensor, ...]:
        """Returns the tokens sorted by expert, the number of each expert's rows, and then what `combine` needs."""
        scores, chosen, _ = self.router(tokens, self.expert_bias, seen)
        _, choices, counts = self.reorderer(scores, chosen)
        places = inverse(choices, chosen.numel())
        if not self.exchanges_tokens:
            padded, counts, length = by_expert(counts[None], len(choices), self.experts.alignment)
            places = padded[places]
            choices = inverse(places, length)
        places = places.view(chosen.shape)

        # Under TP a rank computes a part of the output, so its gradients here are parts too.
        # TorchTitan takes them for the whole gradients, so that its router learns from one rank's part only.
        tokens = _sum_gradient(tokens, self.tp_mesh if self.splits_tokens else None)
        rows = spread(tokens, choices // self.router.top_k, places)
        return rows, counts, _sum_gradient(scores, self.tp_mesh), choices, places

    def combine(self, rows: Tensor, shared: Tensor | None, scores: Tensor, choices: Tensor, places: Tensor) -> Tensor:
        out = combine(rows, scores.to(rows.dtype), choices, places)
        return out if shared is None else out + shared


class LeanExperts(GroupedExperts):
    """This rank's routed experts.

    Their `counts` argument has the number of each expert's rows. Under EP it has them once for each rank that sent
    rows.
    """

    multiply: GroupedMm
    compiled: Callable[..., Tensor] | None = None
    """The compiled `compute`, if that is compiled apart from its block."""

    @property
    def alignment(self) -> int:
        return utils.TOKEN_GROUP_ALIGN_SIZE_M if self.use_grouped_mm else 1

    def forward(self, rows: Tensor, counts: Tensor) -> Tensor:
        weights = [each.to_local() if isinstance(each, DTensor) else each for each in (self.w1, self.w2, self.w3)]
        if len(counts) == len(weights[0]):
            return (self.compiled or self.compute)(rows, counts, *weights)
        if len(rows) < 2:  # there would be nothing to gather from, and the compiler treats these sizes apart
            return self.forward(pad(rows, (0, 0, 0, 2)), torch.cat([counts[:-1], counts[-1:] + 2]))[:-2]
        if self.compiled:
            torch._dynamo.mark_dynamic(rows, 0)  # the number of rows changes with each step
        return (self.compiled or self.compute)(rows, counts, *weights)

    def compute(self, rows: Tensor, counts: Tensor, *weights: Tensor) -> Tensor:
        experts = len(weights[0])
        if len(counts) == experts:
            return self._swiglu(rows, counts, *weights)
        places, sizes, length = by_expert(counts.view(-1, experts), rows.shape[0], self.alignment)
        sources = inverse(places, length)
        return spread(self._swiglu(spread(rows, sources, places[:, None]), sizes, *weights), places, sources[:, None])

    def _swiglu(self, x: Tensor, counts: Tensor, w1: Tensor, w2: Tensor, w3: Tensor) -> Tensor:
        rows, multiply = x, self.multiply
        if self.use_grouped_mm:  # these kernels take only BF16, whatever `training.mixed_precision_param` is
            rows, w1, w2, w3 = (each.bfloat16() for each in (x, w1, w2, w3))
        return multiply(silu(multiply(rows, w1, counts)) * multiply(rows, w3, counts), w2, counts)


def send_to_experts(style: Any, _: nn.Module, inputs: tuple[Tensor, Tensor], mesh: DeviceMesh) -> tuple[Tensor, Tensor]:
    """Sends each row to its expert's rank, as expert parallelism's input hook.

    Reading the all-to-all's sizes is the layer's only wait for the device.
    """
    rows, counts = inputs
    received = _finished(all_to_all_single(counts, None, None, mesh.get_group()))
    style.input_splits, style.output_splits = torch.stack([counts, received]).view(2, mesh.size(), -1).sum(2).tolist()
    return _finished(_all_to_all(rows, style.output_splits, style.input_splits, mesh)), received


def send_back(style: Any, _: nn.Module, rows: Tensor, mesh: DeviceMesh) -> Tensor:
    return _all_to_all(rows, style.input_splits, style.output_splits, mesh)


def _all_to_all(rows: Tensor, received: list[int], sent: list[int], mesh: DeviceMesh) -> Tensor:
    return all_to_all_single_autograd(rows, received, sent, mesh.get_group())


def _finished(tensor: Tensor) -> Tensor:
    """Waits for the collective that makes the tensor, outside compiled code.

    Compiled code would wait with the interpreter's lock held, which gloo can need in order to finish.
    """
    return _Wait.apply(tensor) if isinstance(tensor, AsyncCollectiveTensor) else tensor


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: AsyncCollectiveTensor) -> Tensor:
        return tensor.trigger_wait().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def _sum_gradient(tensor: Tensor, mesh: DeviceMesh | None) -> Tensor:
    """Returns the tensor unchanged, and sums its gradient over the mesh."""
    if mesh is None:
        return tensor
    return DTensor.from_local(tensor, mesh, [Replicate()], run_check=False).to_local(grad_placements=[Partial()])
