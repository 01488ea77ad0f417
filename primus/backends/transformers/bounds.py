"""Carries the documents' bounds to a model's recurrent layers, to which few blocks pass their keyword arguments on."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

BOUNDS = "primus_bounds"
"""The attribute under which a model and its recurrent layers share their `Bounds`, and the keyword under which that
model's forward pass takes the positions."""


@dataclass
class Bounds:
    """The documents of the pass that is being computed. Compiled code takes `positions` as one of its inputs."""

    positions: Tensor | None = None
    """Each token's place in its document, for whole samples. It is None if every sample is one document."""

    def follow(self, model: nn.Module, blocks: Iterable[nn.Module]) -> None:
        """Takes the positions from each call of the model, and restores them before a block's backward pass.

        Another batch may have gone through the model by the time that a checkpointed block is computed again.
        """
        setattr(model, BOUNDS, self)
        model.register_forward_pre_hook(self._take, with_kwargs=True)
        for block in blocks:
            block.register_forward_hook(self._restore_for_backward)

    def _take(self, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        self.positions = kwargs.pop(BOUNDS, None)
        return args, kwargs

    def _restore_for_backward(self, _: nn.Module, __: Any, output: Any) -> None:
        hidden, positions = output[0] if isinstance(output, tuple) else output, self.positions
        if hidden.requires_grad:
            hidden.register_hook(lambda _: setattr(self, "positions", positions))
