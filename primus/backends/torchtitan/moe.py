"""The mixture of experts that Primus puts in place of TorchTitan's."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.nn.functional import silu
from torchtitan.models.moe import MoE

from primus.config.schema import RunConfig
from primus.kernels.grouped_mm import grouped_mm_kernel


class LeanMoE(MoE):
    """TorchTitan's router, experts and weights, with a combine step that takes less memory.

    TorchTitan weighs the experts' outputs in float32, and so keeps a float32 copy of each for the
    backward pass. Here they stay in their own dtype; the GEMM still accumulates in float32.
    """

    tp_mesh: DeviceMesh | None = None
    splits_tokens: bool = False
    """With TP and EP together, each TP rank routes its own share of the tokens."""

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.view(-1, x.shape[-1])
        routed, counts, scores, order = self.route(tokens)
        return self.combine(tokens, self.experts(routed, counts), scores, order).view(x.shape)

    def route(self, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The tokens sorted by expert, how many each expert has, and their scores and places."""
        scores, chosen, counts = self.router(tokens, self.expert_bias)
        with torch.no_grad():
            self.tokens_per_expert.add_(counts)
        _, order, counts = self.reorderer(scores, chosen)

        # Under TP a rank computes a part of the output, so its gradients here are parts too.
        # TorchTitan takes them for the whole, and the router learns from one rank's part.
        scores = _sum_gradient(scores, self.tp_mesh)
        routed = _sum_gradient(tokens, self.tp_mesh if self.splits_tokens else None)[order // self.router.top_k]
        return routed, counts, scores, order

    def combine(self, tokens: Tensor, routed: Tensor, scores: Tensor, order: Tensor) -> Tensor:
        shared, top_k = self.shared_experts(tokens) if self.shared_experts is not None else None, self.router.top_k
        by_token = routed.new_zeros(len(tokens) * top_k, tokens.shape[1]).index_put_((order,), routed)
        out = torch.bmm(scores.to(routed.dtype).unsqueeze(1), by_token.view(len(tokens), top_k, -1)).squeeze(1)
        return out if shared is None else out + shared


def _sum_gradient(tensor: Tensor, mesh: DeviceMesh | None) -> Tensor:
    if mesh is None:
        return tensor
    return DTensor.from_local(tensor, mesh, [Replicate()], run_check=False).to_local(grad_placements=[Partial()])


def forget_routing(model: nn.Module) -> None:
    """Clears the counts that balance the experts, after a pass that was not training."""
    for module in model.modules():
        if isinstance(module, MoE):
            module.tokens_per_expert.zero_()


def run_experts(config: RunConfig, name: str) -> Callable[..., Tensor]:
    multiply = grouped_mm_kernel(name, config.precision.scaling)

    def run(w1: Tensor, w2: Tensor, w3: Tensor, x: Tensor, counts: Tensor) -> Tensor:
        if name == "loop":
            return multiply(silu(multiply(x, w1, counts)) * multiply(x, w3, counts), w2, counts)
        rows, w1, w2, w3 = (each.bfloat16() for each in (x, w1, w2, w3))  # autocast does not know these kernels
        return multiply(silu(multiply(rows, w1, counts)) * multiply(rows, w3, counts), w2, counts).type_as(x)

    return run
