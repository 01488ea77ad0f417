"""Finds the experts' matrices that the library has joined, so that an optimizer can take them apart."""

from collections.abc import Mapping

from torch import Tensor, nn

from primus.training.tensors import plain_name


def gates_and_ups(model: nn.Module) -> set[str]:
    """Returns the names of the weights in which the library has joined an expert's gate and up projections."""
    return {
        f"{plain_name(path)}.gate_up_proj"
        for path, module in model.named_modules()
        if hasattr(module, "gate_up_proj") and not getattr(module, "is_transposed", True)
    }


def separate(joined: set[str], name: str, weight: Tensor) -> Mapping[str, Tensor]:
    """Returns views of the gate and the up projection of a joined weight, and any other weight as it is."""
    if name not in joined:
        return {name: weight}
    return dict(zip((f"{name}.gate", f"{name}.up"), weight.chunk(2, dim=1), strict=True))
