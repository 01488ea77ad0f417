"""Watches the routers in the library's many kinds of MoE layer: their scores, their choices and their bias."""

import contextlib
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from primus.backends.transformers.expert_layouts import extend
from primus.backends.transformers.experts import RoutedExperts
from primus.config.schema import RunConfig
from primus.errors import RunFailure
from primus.training.expert_load import Routing
from primus.training.patching import replaced
from primus.weights.balancing import AUX_WEIGHT, USUAL_AUX_WEIGHT

ROUTERS = ("gate", "router")
_EXPERTS = ("experts", "input_linear")
_BIAS = re.compile(r"(correction_bias|expert_bias|balancing_biases)$")


Seen = tuple[Tensor | None, Tensor | None]
"""A router's logits and the experts that its layer chose, if they were seen."""


class Notes:
    """Holds the first logits and the last choices that pass through one layer, until its block returns them.

    A router may go on to normalise its logits, and its layer may choose again. Every pass takes notes, so that a
    recomputed block runs the same compiled code.
    """

    def __init__(self, layer: Any, config: RunConfig) -> None:
        self._experts, self._top_k = config.model.moe.n_experts, config.model.moe.top_k
        self.logits: Tensor | None = None
        self.chosen: Tensor | None = None
        self.report: Callable[[Seen], None] | None = None
        router, experts = _child(layer, ROUTERS), layer if isinstance(layer, RoutedExperts) else _child(layer, _EXPERTS)
        for module in (each for each in router.modules() if each is router or isinstance(each, nn.Linear)):
            extend(module, _Noted)
            vars(module)["notes"] = self
        if isinstance(experts, RoutedExperts):
            vars(experts)["choose"] = partial(self.after, experts.choose)
        else:
            experts.forward = partial(self._before, False, experts.forward)
        if choose := getattr(layer, "route_tokens_to_experts", None):  # the layer may apply the router's weight itself
            layer.route_tokens_to_experts = partial(self._before, True, choose)

    def after(self, function: Callable[..., Any], *inputs: Any, **named: Any) -> Any:
        out = function(*inputs, **named)
        self._note(out if isinstance(out, tuple) else [out])
        return out

    def _before(self, takes_logits: bool, function: Callable[..., Any], *inputs: Any, **named: Any) -> Any:
        self._note([each for each in (*inputs, *named.values()) if _is_float(each) == takes_logits])
        return function(*inputs, **named)

    def _note(self, values: Sequence[Any]) -> None:
        for each in [each for each in reversed(values) if isinstance(each, Tensor) and each.ndim > 1]:
            if each.is_floating_point() and each.shape[-1] == self._experts and self.logits is None:
                self.logits = each
            elif not each.is_floating_point() and each.shape[-1] == self._top_k:
                self.chosen = each


class _Noted:
    """Notes a router's output. With a hook, or a `forward` set on the module, each layer would be compiled anew."""

    notes: Notes

    def forward(self, *inputs: Any, **named: Any) -> Any:
        return self.notes.after(super().forward, *inputs, **named)  # type: ignore[misc]


def watched(block: Any, config: RunConfig, wrap: Callable[[nn.Module], nn.Module]) -> nn.Module:
    """Returns `wrap(block)`, which may checkpoint and compile it, with its routers watched.

    Nothing can leave a checkpoint or a compiled graph but as an output. So the block returns its notes, and a hook
    outside takes them off again.
    """
    layers = [each for each in block.modules() if _is_sparse(each)] if config.model.n_moe_layers else []
    if not layers:
        return wrap(block)
    for layer in layers:
        vars(layer)["router_notes"] = Notes(layer, config)
    notes, forward = [layer.router_notes for layer in layers], block.forward

    def with_notes(*inputs: Any, **named: Any) -> tuple[Any, list[Seen]]:
        try:
            return forward(*inputs, **named), [(each.logits, each.chosen) for each in notes]
        finally:  # a recomputation ends by an exception, once it has what the backward pass needs
            for each in notes:
                each.logits = each.chosen = None

    block.forward = with_notes
    (wrapped := wrap(block)).register_forward_hook(partial(_take_notes, notes))
    return wrapped


def _take_notes(notes: list[Notes], _: nn.Module, __: Any, outputs: tuple[Any, list[Seen]]) -> Any:
    for each, seen in zip(notes, outputs[1], strict=True):
        if each.report:
            each.report(seen)
    return outputs[0]


class Routers:
    """The routers of the blocks that are `watched`."""

    def __init__(self, blocks: nn.ModuleList, config: RunConfig) -> None:
        self._config, self._moe = config, config.model.moe
        self.layers: list[Any] = [each for each in blocks.modules() if "router_notes" in vars(each)]

    def biases(self) -> dict[int, Tensor]:
        """Returns each layer's routing bias, unless it also covers choices that are not experts."""
        return {row: bias for row, bias in self._all_biases() if bias.numel() == self._moe.n_experts}

    def aux_weight(self, model: Any) -> float:
        """Returns the weight of the auxiliary loss: as the run gives it, or else as the model's class has it."""
        config, fields = self._config, model.config.get_text_config()
        if (given := config.backend.overrides.get(AUX_WEIGHT, self._moe.aux_loss)) is not None:
            return given
        if hasattr(sys.modules[type(model).__module__], "load_balancing_loss_func"):
            return getattr(fields, AUX_WEIGHT, getattr(fields, "aux_loss_coef", 0.0))
        lacks_the_bias = self._moe.bias_rate and not any(self._all_biases())
        return USUAL_AUX_WEIGHT if lacks_the_bias and not config.model.trust_remote_code else 0.0

    @contextlib.contextmanager
    def watching(self) -> Iterator[dict[int, Seen]]:
        """Encloses a forward pass, and yields the routers' logits and choices, which `record` takes."""
        seen: dict[int, Seen] = {}
        with contextlib.ExitStack() as undo:
            for row, layer in enumerate(self.layers):
                undo.enter_context(replaced(layer.router_notes, report=partial(seen.__setitem__, row)))
            yield seen

    def record(self, seen: dict[int, Seen], routing: Routing, loss: Tensor) -> Tensor:
        """Counts the pass's choices, and returns the loss with the auxiliary one attached."""
        for row, (logits, chosen) in seen.items():
            if chosen is None and logits is not None:
                chosen = logits.detach().topk(self._moe.top_k).indices
            if chosen is not None:  # a number past the last expert stands for one that computes nothing
                routing.count(row, chosen.long().clamp(max=self._moe.n_experts - 1), chosen < self._moe.n_experts)
            if routing.has_aux_loss:
                if logits is None:
                    raise RunFailure(
                        f"{self._config.model.name}'s routers do not return their scores, which an auxiliary loss "
                        "needs. Use model.moe.aux_loss=0."
                    )
                scores = logits.float().sigmoid() if self._moe.score == "sigmoid" else logits.float().softmax(-1)
                loss = routing.attach(loss, row, scores, by_scores=self._moe.aux_scope == "model")  # as in transformers
        routing.finish()
        return loss

    def _all_biases(self) -> Iterator[tuple[int, Tensor]]:
        for row, layer in enumerate(self.layers):
            for name, tensor in (*layer.named_buffers(), *layer.named_parameters()):
                if _BIAS.search(name) and not tensor.requires_grad:
                    yield row, tensor


def _child(module: nn.Module, names: tuple[str, ...]) -> Any:
    return next((each for name, each in module.named_children() if name in names), None)


def _is_sparse(module: nn.Module) -> bool:
    return _child(module, ROUTERS) is not None and _child(module, _EXPERTS) is not None


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()
