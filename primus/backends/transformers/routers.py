"""Watches the routers in the library's many kinds of MoE layer: their scores, their choices and their bias."""

import contextlib
import re
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from primus.config.schema import RunConfig
from primus.errors import RunFailure
from primus.training.expert_load import Routing
from primus.weights.balancing import AUX_WEIGHT, USUAL_AUX_WEIGHT

ROUTERS = ("gate", "router")
_EXPERTS = ("experts", "input_linear")
_BIAS = re.compile(r"(correction_bias|expert_bias|balancing_biases)$")


class Routers:
    """Hooks each router. The hooks only keep what they see, so a recomputed block runs the same operators."""

    def __init__(self, blocks: nn.ModuleList, config: RunConfig) -> None:
        self._config, self._moe = config, config.model.moe
        self.layers = [each for each in blocks.modules() if _is_sparse(each)]
        self._seen: dict[tuple[str, int], Tensor] | None = None
        for row, layer in enumerate(self.layers):
            self._watch(row, layer)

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
    def watching(self) -> Iterator[dict[tuple[str, int], Tensor]]:
        """Encloses a forward pass, and yields the routers' logits and choices, which `record` takes."""
        self._seen = {}
        try:
            yield self._seen
        finally:
            self._seen = None

    def record(self, seen: dict[tuple[str, int], Tensor], routing: Routing, loss: Tensor) -> Tensor:
        """Counts the pass's choices, and returns the loss with the auxiliary one attached."""
        for row in range(len(self.layers)):
            logits, chosen = seen.get(("logits", row)), seen.get(("chosen", row))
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

    def _watch(self, row: int, layer: Any) -> None:
        """Hooks a layer's router and experts, to note the first logits and the last choices that pass.

        A router may go on to normalise its logits, and its layer may choose again.
        """
        note = partial(self._note, row)
        router = _child(layer, ROUTERS)
        for module in (each for each in router.modules() if each is router or isinstance(each, nn.Linear)):
            module.register_forward_hook(lambda _, __, out: note(*(out if isinstance(out, tuple) else [out])))
        _child(layer, _EXPERTS).register_forward_pre_hook(
            lambda _, inputs, named: note(*(each for each in (*inputs, *named.values()) if not _is_float(each))),
            with_kwargs=True,
        )
        if choose := getattr(layer, "route_tokens_to_experts", None):  # the layer may apply the router's weight itself
            layer.route_tokens_to_experts = lambda logits, *more: note(logits) or choose(logits, *more)

    def _note(self, row: int, *values: Any) -> None:
        if self._seen is None:
            return
        for each in (each for each in reversed(values) if isinstance(each, Tensor) and each.ndim > 1):
            if each.is_floating_point() and each.shape[-1] == self._moe.n_experts:
                self._seen.setdefault(("logits", row), each)
            elif not each.is_floating_point() and each.shape[-1] == self._moe.top_k:
                self._seen["chosen", row] = each


def _child(module: nn.Module, names: tuple[str, ...]) -> Any:
    return next((each for name, each in module.named_children() if name in names), None)


def _is_sparse(module: nn.Module) -> bool:
    return _child(module, ROUTERS) is not None and _child(module, _EXPERTS) is not None


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()
