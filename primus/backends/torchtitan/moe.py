"""The mixture of experts that Primus puts in place of TorchTitan's, with its router, experts and weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.functional import silu
from torchtitan.models.moe import MoE, utils
from torchtitan.models.moe.moe import GroupedExperts, TokenChoiceTopKRouter

from primus.config.schema import RunConfig
from primus.kernels.all_to_all import RoundTrip, finished, grouped_by_expert, on_received_rows
from primus.kernels.deepep import DeepEp, deepep_for
from primus.kernels.expert_projection import Projection, project, project_together
from primus.kernels.grouped_mm import GroupedMm
from primus.kernels.routing import arrange, combine, spread, within_best_groups
from primus.training.expert_weights import projection_of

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
        if self.experts.deepep:
            scores, chosen = self.route(tokens, seen)
            # The shared experts come first, so that a recomputation can end before the routed outputs travel back.
            shared = None if self.shared_experts is None else self.shared_experts(tokens)
            out = self.experts(tokens, chosen, scores)
            return (out if shared is None else out + shared).view(x.shape)
        rows, counts, *routing = self.route(tokens, seen)
        rows = self.experts(rows, counts)
        shared = None if self.shared_experts is None else self.shared_experts(tokens)  # while the rows travel back
        return self.combine(finished(rows), shared, *routing).view(x.shape)

    def route(self, tokens: Tensor, seen: Seen | None) -> tuple[Tensor, ...]:
        """Returns the tokens sorted by expert, the number of each expert's rows, and then what `combine` needs.

        DeepEP sorts the tokens where they arrive, so for it this returns only the router's scores and choices.
        """
        scores, chosen, _ = self.router(tokens, self.expert_bias, seen)
        if self.experts.deepep:
            return scores, chosen
        _, choices, counts = self.reorderer(scores, chosen)
        alignment = None if self.exchanges_tokens else self.experts.alignment
        counts, choices, places = arrange(choices, counts, chosen.shape, alignment)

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
    rows. With DeepEP, they take the rank's own tokens, their choices in place of `counts`, and their scores.
    """

    multiply: GroupedMm
    takes_any_size: bool = False
    """Whether `multiply` needs no padding of an expert's rows."""
    deepep: DeepEp | None = None
    compiled: Callable[..., Tensor] | None = None
    """The compiled `compute`, if that is compiled apart from its block."""

    @property
    def alignment(self) -> int:
        return utils.TOKEN_GROUP_ALIGN_SIZE_M if self.use_grouped_mm and not self.takes_any_size else 1

    def forward(self, rows: Tensor, counts: Tensor, scores: Tensor | None = None) -> Tensor:
        gate, down, up = weights = [projection_of(self, name) for name in ("w1", "w2", "w3")]
        if self.deepep and scores is not None:
            return self.deepep(rows, scores, counts, Projection(torch.cat([gate.weight, up.weight], 1)), down)
        compute = self.compiled or self.compute
        if len(counts) == len(down.weight):
            return compute(rows, counts, *weights)
        return on_received_rows(compute, rows, counts, *weights, is_compiled=self.compiled is not None)

    def compute(self, rows: Tensor, counts: Tensor, *weights: Projection) -> Tensor:
        experts = len(weights[0].weight)
        if len(counts) == experts:
            return self._swiglu(rows, counts, *weights)
        grouped = counts.view(-1, experts)
        return grouped_by_expert(lambda *given: self._swiglu(*given, *weights), rows, grouped, self.alignment)

    def _swiglu(self, rows: Tensor, counts: Tensor, *weights: Projection) -> Tensor:
        gate, down, up = weights
        if self.use_grouped_mm:  # these kernels take only BF16, whatever `training.mixed_precision_param` is
            rows = rows.bfloat16()
        gates, ups = project_together(self.multiply, rows, counts, gate, up)
        return project(self.multiply, silu(gates) * ups, counts, down)


def divide_experts(_: Any, __: str, experts: nn.Module, mesh: DeviceMesh) -> None:
    """Gives each rank its own experts, as expert parallelism's partition function. TorchTitan's unfreezes them."""
    for name, whole in list(experts.named_parameters(recurse=False)):
        divided = distribute_tensor(whole.detach(), mesh, [Shard(0)])
        experts.register_parameter(name, nn.Parameter(divided, whole.requires_grad))


def use_deepep(part: nn.Module, config: RunConfig, mesh: DeviceMesh) -> None:
    """Makes DeepEP serve the model's experts, in place of the all-to-all. All ranks of the mesh call it together."""
    for module in part.modules():
        if isinstance(module, LeanExperts):
            module.deepep = deepep_for(config, mesh.get_group())


def send_to_experts(style: Any, experts: Any, inputs: tuple[Tensor, ...], mesh: DeviceMesh) -> tuple[Tensor, ...]:
    """Sends each row to its expert's rank, as expert parallelism's input hook. DeepEP does its own sending."""
    if experts.deepep:
        return inputs
    style.trip = RoundTrip(mesh.get_group())
    return style.trip.send(*inputs)


def send_back(style: Any, experts: Any, rows: Tensor, _: DeviceMesh) -> Tensor:
    return rows if experts.deepep else style.trip.send_back(rows)


def _sum_gradient(tensor: Tensor, mesh: DeviceMesh | None) -> Tensor:
    """Returns the tensor unchanged, and sums its gradient over the mesh."""
    if mesh is None:
        return tensor
    return DTensor.from_local(tensor, mesh, [Replicate()], run_check=False).to_local(grad_placements=[Partial()])
