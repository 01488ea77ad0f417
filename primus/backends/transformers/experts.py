"""Computes a layer's routed experts with Primus's routing, exchange and grouped GEMMs."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from primus.config.schema import RunConfig
from primus.errors import RunFailure
from primus.kernels import routing
from primus.kernels.all_to_all import RoundTrip, finished, grouped_by_expert, on_received_rows
from primus.kernels.catalog import chosen_kernel
from primus.kernels.deepep import DeepEp, deepep_for
from primus.kernels.expert_projection import Projection, project
from primus.kernels.grouped_mm import PADDING_ROWS, grouped_mm_kernel
from primus.training.expert_weights import projection_of

Weights = tuple[Projection, Projection, Tensor | None, Tensor | None]
"""This rank's two projections, and then their biases."""


class RoutedExperts(nn.Module):
    """A base class that goes before the library's class of a layer's experts, and takes over its forward pass.

    The module keeps its weights, their names and its activation. Its attributes are those of the library's experts
    interface.
    """

    num_experts: int
    has_gate = True
    has_bias = has_post_expert_norm = False
    scales_inputs = False
    """Whether a token's score multiplies its input to an expert, in place of the expert's output."""
    recomputes = False
    """Whether a pass keeps only the tokens and their routing, and the backward pass repeats the rest."""
    _apply_gate: Any
    _apply_post_expert_norm: Any
    act_fn: Any

    _group: ProcessGroup | None = None
    _deepep: DeepEp | None = None
    _is_compiled = False

    def use_kernels(self, config: RunConfig) -> None:
        name = chosen_kernel(config, "grouped_mm")
        self._multiply = grouped_mm_kernel(name, None if config.lora.rank else config.precision.scaling)
        self._needs_bf16, self._alignment = name != "loop", PADDING_ROWS if name == "torch" else 1
        self._routes_evenly = config.train.even_routing

    def exchange_within(self, group: ProcessGroup, config: RunConfig) -> None:
        """Sends tokens to the ranks of the group, each of which holds its part of the experts. All call it together."""
        self._group = group
        if config.kernels.dispatch == "deepep":
            if self.has_bias or self.scales_inputs or not self.has_gate:
                raise RunFailure(f"DeepEP cannot compute {type(self).__name__}. Use kernels.dispatch=all_to_all.")
            self._deepep = deepep_for(config, group)

    def compile_in_pieces(self) -> None:
        """Compiles what lies before, between and after the exchanges, which no compiled frame may enclose."""
        self._is_compiled = True
        vars(self).update({name: torch.compile(getattr(self, name)) for name in ("_sort", "_compute", "_combine")})

    def projections(self) -> list[tuple[nn.Module, str]]:
        """Returns the module that holds each of the two projections, and the weight's name there."""
        return [(self, "gate_up_proj" if self.has_gate else "up_proj"), (self, "down_proj")]

    def choose(self, chosen: Tensor) -> Tensor:
        """Returns the experts that each token is sent to: the router's choice, unless `train.even_routing` is set."""
        if not self._routes_evenly:
            return chosen
        return torch.arange(chosen.numel(), device=chosen.device).view(chosen.shape) % self.num_experts

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Returns each token's sum over its chosen experts, weighted by its scores."""
        tokens = hidden_states.bfloat16() if self._needs_bf16 else hidden_states
        inputs = tokens, self.choose(top_k_index).long(), top_k_weights
        if self.recomputes and torch.is_grad_enabled():
            out = checkpoint(self._through_experts, *inputs, use_reentrant=False, preserve_rng_state=False)
        else:
            out = self._through_experts(*inputs)
        return out.to(hidden_states.dtype)

    def _through_experts(self, tokens: Tensor, chosen: Tensor, scores: Tensor) -> Tensor:
        weights = self._weights()
        if self._deepep:
            return self._deepep(tokens, scores, chosen, *weights[:2])
        rows, counts, choices, places = self._sort(tokens, chosen, scores if self.scales_inputs else None)
        if self._group is None:
            rows = self._compute(rows, counts, weights)
        else:
            trip = RoundTrip(self._group)
            rows = on_received_rows(self._compute, *trip.send(rows, counts), weights, is_compiled=self._is_compiled)
            rows = finished(trip.send_back(rows))
        return self._combine(rows, torch.ones_like(scores) if self.scales_inputs else scores, choices, places)

    def _weights(self) -> Weights:
        (first, up), (second, down) = self.projections()
        biases = [getattr(self, f"{name}_bias") if self.has_bias else None for name in (up, down)]
        up_bias, down_bias = (each.to_local() if isinstance(each, DTensor) else each for each in biases)
        return projection_of(first, up), projection_of(second, down), up_bias, down_bias

    def _sort(self, tokens: Tensor, chosen: Tensor, scales: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Returns the tokens sorted by expert, the number of each expert's rows, and then what `_combine` needs."""
        alignment = self._alignment if self._group is None else None
        counts, choices, places = routing.arrange(*routing.sort(chosen, self.num_experts), chosen.shape, alignment)
        if scales is None:
            return routing.spread(tokens, choices // chosen.shape[1], places), counts, choices, places
        scaled = (tokens[:, None] * scales[..., None].to(tokens.dtype)).flatten(0, 1)
        return routing.spread(scaled, choices, places.view(-1, 1)), counts, choices, places

    def _compute(self, rows: Tensor, counts: Tensor, weights: Weights) -> Tensor:
        """Returns the outputs of this rank's experts. Rows that were exchanged come with counts from each sender."""
        if self._group is None:
            return self._network(rows, counts, weights)
        by_sender = counts.view(-1, len(weights[0].weight))
        return grouped_by_expert(partial(self._network, weights=weights), rows, by_sender, self._alignment)

    def _network(self, rows: Tensor, counts: Tensor, weights: Weights) -> Tensor:
        up, down, up_bias, down_bias = weights
        if self.has_bias or self.has_post_expert_norm:
            counts, experts = routing.expert_of_each_row(counts, rows.shape[0])
        hidden = project(self._multiply, rows, counts, up)
        hidden = hidden if up_bias is None else routing.add_biases(hidden, up_bias, experts)
        hidden = self._apply_gate(hidden) if self.has_gate else self.act_fn(hidden)
        out = project(self._multiply, hidden.to(rows.dtype), counts, down)
        out = out if down_bias is None else routing.add_biases(out, down_bias, experts)
        return self._apply_post_expert_norm(out, experts) if self.has_post_expert_norm else out

    def _combine(self, rows: Tensor, scores: Tensor, choices: Tensor, places: Tensor) -> Tensor:
        return routing.combine(rows, scores, choices, places)


def routed_experts(model: nn.Module) -> dict[str, RoutedExperts]:
    """Returns the modules of routed experts that Primus computes, by name."""
    return {name: each for name, each in model.named_modules() if isinstance(each, RoutedExperts)}
