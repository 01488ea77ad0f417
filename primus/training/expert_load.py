"""Counts the tokens that each expert gets, and evens that load by a routing bias or by an auxiliary loss.

A backend makes a `Routing` for each forward pass, and gives it each router's choices and scores. Padding is never
counted.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor
from torch.distributed.tensor import DTensor

from primus.config.schema import RunConfig
from primus.data.batches import IGNORED, Batch
from primus.plugins import objective_of
from primus.training.tensors import copy_slice


def without_padding(batch: Batch) -> NDArray[np.bool_]:
    """Returns which of the inputs are tokens. What follows a sample's last label is padding."""
    return np.logical_or.accumulate(batch.labels[:, ::-1] != IGNORED, axis=1)[:, ::-1].copy()


class Sharing(NamedTuple):
    """How the ranks share the tokens that pass through a layer. A group is None where a rank has them all."""

    batch: dist.ProcessGroup | None = None
    """The ranks that route different tokens through the same layers."""
    sample: dist.ProcessGroup | None = None
    """The ranks within `batch` that hold parts of the same samples."""
    is_counted: bool = True
    """Whether this rank's counts are used. They are not if it only repeats another rank's routing."""
    averaged_over: int = 1
    """The number of ranks over which gradients are averaged, where a sum is needed."""


class ExpertLoad:
    """Holds a step's load. `counts` has a row for each router of the model, and may have empty ones."""

    def __init__(
        self,
        config: RunConfig,
        device: torch.device,
        sharing: Sharing,
        biases: Mapping[int, Tensor],
        *,
        routers: int | None = None,
        aux_weight: float | None = None,
    ) -> None:
        """Takes the routing biases that this rank holds, by their row in `counts`.

        Unless the number of `routers` is given, there is a row for each layer, and a dense layer's row stays empty.
        """
        model = config.model
        self.moe, self.sharing, self.routers = model.moe, sharing, routers or model.n_moe_layers
        self.aux_weight = (model.moe.aux_loss if aux_weight is None else aux_weight) or 0.0
        self.counts = torch.zeros(routers or model.n_layers, model.moe.n_experts, dtype=torch.int64, device=device)
        self.aux_loss, self.tokens = torch.zeros((), device=device), torch.ones((), device=device)
        self._copies = config.world_size // config.parallelism.dp
        # The biases stay fixed under a LoRA, whose files cannot hold them, and under an objective with a reference,
        # which would take their movement for something learnt.
        self._biases = {} if config.lora.rank or objective_of(config).has_reference else biases

    def begin_step(self, batches: Sequence[Batch]) -> None:
        """Clears the load, and counts the step's tokens for the auxiliary loss. All ranks call it together."""
        self.clear()
        if self.aux_weight:
            self.tokens.fill_(sum(int(without_padding(batch).sum()) for batch in batches) / self._copies)
            dist.all_reduce(self.tokens)

    def clear(self) -> None:
        self.counts.zero_()
        self.aux_loss.zero_()

    def reduce(self) -> None:
        """Sums the load and the auxiliary loss over all ranks, which call it together after a step's last pass."""
        if not self.sharing.is_counted:
            self.clear()
        dist.all_reduce(self.counts)
        if self.aux_weight:
            dist.all_reduce(self.aux_loss)

    @torch.no_grad()
    def move_biases(self) -> None:
        """Raises the bias of each expert below the mean load, and lowers the others', as DeepSeek V3 does."""
        if not (self._biases and self.moe.bias_rate):
            return
        tokens = self.counts.float()
        changes = self.moe.bias_rate * torch.sign(tokens.mean(1, keepdim=True) - tokens)
        changes -= changes.mean(1, keepdim=True)
        for row, bias in self._biases.items():
            change = changes[row].view(bias.shape)
            if isinstance(bias, DTensor):  # some classes of transformers make it a parameter, which FSDP shards
                copy_slice(shard := torch.empty_like(bias), change)
                change = shard
            bias.add_(change)

    def weighted_aux_loss(self) -> float:
        """Returns what the auxiliary loss adds to the step's loss."""
        return self.aux_weight and self.aux_weight * self.aux_loss.item()

    def metrics(self) -> dict[str, float]:
        """Returns the step's auxiliary loss, the busiest expert's load over the mean, and the fraction that were idle.

        Empty rows are left out. They belong to dense layers, or under `task=measure` to other pipeline stages.
        """
        counts = self.counts.cpu().double()
        if not len(counts := counts[counts.any(1)]):
            return {}
        return {
            **({"aux_loss": self.aux_loss.item()} if self.aux_weight else {}),
            "expert_load_max": (counts.amax(1) / counts.mean(1)).max().item(),
            "experts_idle": (counts == 0).double().mean().item(),
        }


class Routing:
    """Records one forward pass of this rank's layers. Tensors are `[samples, tokens, ...]`, or flattened from that.

    The auxiliary loss is linear in the scores, with slopes that follow from the load. They are known only once the
    pass has ended, so `attach` leaves a node in the graph that reads them in the backward pass. That needs no
    collective within a layer, and works where a pipeline or a checkpoint keeps the scores from the loss.
    """

    def __init__(self, load: ExpertLoad, is_token: Tensor) -> None:
        rows, experts = load.counts.shape
        self._load, self.is_token, self._is_open = load, is_token[..., None], True
        self._votes = self.is_token.expand(-1, -1, load.moe.top_k).flatten(1).long()
        self._counts = load.counts.new_zeros(rows, len(is_token), experts)
        self._terms: dict[int, tuple[Tensor, Tensor]] = {}
        self._gradients: dict[int, Tensor] = {}
        self.has_aux_loss = bool(load.aux_weight)

    def count(self, row: int, chosen: Tensor, is_expert: Tensor | None = None) -> None:
        """Counts a router's choices, given as each token's expert numbers. `is_expert` marks the choices that count."""
        votes = self._votes if is_expert is None else self._votes * is_expert.reshape(self._votes.shape)
        self._counts[row].scatter_add_(1, chosen.reshape(votes.shape), votes)

    def count_map(self, row: int, is_chosen: Tensor) -> None:
        """Counts a router's choices, given as a flag for each token and expert. A recomputed layer is not counted."""
        if self._is_open:
            self._counts[row] += (is_chosen & self.is_token).sum(1)

    def attach(self, carrier: Tensor, row: int, scores: Tensor, *, by_scores: bool = False) -> Tensor:
        """Returns `carrier`, whose backward pass then gives the scores their gradient from the auxiliary loss.

        With `by_scores`, that loss takes the load that the scores alone would give, whatever the router chose.
        """
        if not self.has_aux_loss:
            return carrier
        scores = scores.reshape(*self.is_token.shape[:2], -1)
        if self._load.moe.score == "sigmoid":
            scores = scores / scores.sum(-1, keepdim=True)
        summed = (scores * self.is_token).sum(1)
        if self._is_open:
            counts = self._counts[row]
            if by_scores:
                best = scores.detach().topk(self._load.moe.top_k).indices.flatten(1)
                counts = torch.zeros_like(counts).scatter_add_(1, best, self._votes)
            self._terms[row] = summed.detach(), counts
        return _Attach.apply(carrier, summed, self._gradients, row)

    def finish(self) -> None:
        """Adds the pass to the step's load, and computes the gradients of the auxiliary loss.

        The ranks of `Sharing.batch` call it together, before the backward pass.
        """
        load, self._is_open = self._load, False
        load.counts += self._counts.sum(1)
        if self._terms:
            scores, counts = map(torch.stack, zip(*self._terms.values(), strict=True))
            slopes = self._slopes(counts) / load.tokens
            load.aux_loss += (slopes * scores).sum()
            gradients = (slopes * (load.aux_weight * load.sharing.averaged_over)).expand_as(scores)
            self._gradients.update(zip(self._terms, gradients, strict=True))

    def _slopes(self, counts: Tensor) -> Tensor:
        """Returns the derivative of the auxiliary loss by each expert's mean score.

        The Switch Transformer's loss is the number of experts times the sum, over experts, of load times mean score.
        DeepSeek V2 and Qwen3 add up the layers' losses, with loads that sum to 1. transformers has one loss for all
        layers, with loads that sum to the number of experts that a token is sent to.
        """
        moe, sharing = self._load.moe, self._load.sharing
        if moe.aux_scope != "sample":
            counts = counts.sum((0, 1) if moe.aux_scope == "model" else 1, keepdim=True)
        if (group := sharing.sample if moe.aux_scope == "sample" else sharing.batch) is not None:
            dist.all_reduce(counts, group=group)
        factor = moe.top_k / self._load.routers if moe.aux_scope == "model" else 1
        return moe.n_experts * factor * counts / counts.sum(-1, keepdim=True).clamp(min=1)


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, carrier: Tensor, _: Tensor, gradients: dict[int, Tensor], row: int) -> Tensor:
        ctx.gradients, ctx.row = gradients, row
        return carrier.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, ctx.gradients[ctx.row], None, None
