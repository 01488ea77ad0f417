"""Shows the routing of a Megatron model to `ExpertLoad`, which balances the experts in Megatron's place."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.transformer.moe.router import Router
from torch import Tensor, nn

from primus.config.schema import RunConfig
from primus.plugins import source_of
from primus.training.expert_load import ExpertLoad, Routing, Sharing
from primus.training.patching import replace


class Routers:
    """Balances the routers of one pipeline stage.

    With sequence parallelism, each tensor-parallel rank routes its own part of every sample.
    """

    def __init__(self, config: RunConfig, stage: nn.Module, device: torch.device) -> None:
        layout, self._score, self._has_padding = config.parallelism, config.model.moe.score, source_of(config).packs
        self._tp = layout.tp
        self._routing: Routing | None = None
        routers: dict[int, Any] = {each.layer_number - 1: each for each in stage.modules() if isinstance(each, Router)}
        for row, router in routers.items():
            replace(router, "routing", partial(self._route, row, router.routing))
        sharing = Sharing(
            batch=parallel_state.get_tensor_and_data_parallel_group() if layout.dp * layout.tp > 1 else None,
            sample=parallel_state.get_tensor_model_parallel_group() if layout.tp > 1 else None,
            averaged_over=layout.dp,
        )
        biases = {row: router.expert_bias for row, router in routers.items() if router.expert_bias is not None}
        self.load = ExpertLoad(config, device, sharing, biases)

    def watch(self, forward: Callable[[], Tensor], is_token: Tensor) -> Tensor:
        """Runs a microbatch's forward pass. Its backward pass may recompute layers, after other microbatches."""
        rank_is_token = is_token.chunk(self._tp, 1)[parallel_state.get_tensor_model_parallel_rank()]
        self._routing = routing = Routing(self.load, rank_is_token)
        output = forward()
        routing.finish()
        output.register_hook(lambda _: setattr(self, "_routing", routing))
        return output

    def stop(self) -> None:
        """Ends a step, so that evaluation does not count."""
        self._routing = None

    def _route(self, row: int, stock: Callable[..., Any], logits: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
        """Routes with Megatron's `stock` function, counts its choices, and attaches any auxiliary loss.

        Megatron's tensors have the tokens first and then the samples, so they are transposed for `Routing`.
        """
        if (routing := self._routing) is None:
            return stock(logits, **options)
        if self._has_padding:  # for Megatron's own auxiliary losses, which `backend.overrides` can ask for
            options["padding_mask"] = ~routing.is_token[..., 0].T
        weights, is_chosen = stock(logits, **options)
        routing.count_map(row, is_chosen.view(logits.shape).transpose(0, 1))
        if routing.has_aux_loss:
            scores = logits.float().sigmoid() if self._score == "sigmoid" else logits.float().softmax(-1)
            weights = routing.attach(weights, row, scores.transpose(0, 1))
        return weights, is_chosen
