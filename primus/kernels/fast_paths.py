"""Holds a compiled block or an FP8 layer against the eager result without FP8: its output and every gradient."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from primus.kernels.trials import TOLERANCES, Compute, forward_and_backward, powers_of_two, relative_error

_NOISE_ALLOWANCE = 1.5
"""Two roundings of the same computation are about equally far from the truth, and not exactly so."""
_ALL_NOISE = 100
"""The allowance for a gradient that is zero but for rounding, as a router's is with one normalised score."""


@dataclass(frozen=True)
class FastPath:
    name: str
    compute: Compute
    reference: Compute
    """The same without FP8. It is only ever run eagerly."""
    inputs: Sequence[Tensor]
    weights: Mapping[str, Tensor] = field(default_factory=dict)
    """The parameters that the two share."""


@dataclass(frozen=True)
class Verdict:
    """Of the tensor that came nearest to its tolerance."""

    tensor: str
    error: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance

    @property
    def severity(self) -> float:
        return self.error / self.tolerance if math.isfinite(self.error + self.tolerance) else math.inf


def try_fp8(path: FastPath) -> Verdict:
    """FP8 holds the inputs exactly, so the layer has no more excuse than one in BF16."""
    expected = _results(path, path.reference, path.inputs)
    errors = _errors(path, path.compute, path.inputs, expected)
    return _worst(path, errors, [TOLERANCES[torch.bfloat16]] * len(errors))


def try_compiled(path: FastPath, dtype: torch.dtype) -> Verdict:
    """A block magnifies rounding. Running it eagerly, on inputs one rounding away, shows by how much."""
    nudged = [each * (1 + torch.finfo(dtype).eps * torch.randn_like(each).sign()) for each in path.inputs]
    with torch.compiler.set_stance("force_eager"):
        expected = _results(path, path.reference, path.inputs)
        noise = _errors(path, path.compute, nudged, expected)
    tolerances = [TOLERANCES[dtype] + each * (_NOISE_ALLOWANCE if each < 0.5 else _ALL_NOISE) for each in noise]
    return _worst(path, _errors(path, path.compute, path.inputs, expected), tolerances)


def fp8_layers(converted: nn.Module, plain: nn.Module, rows: int) -> Iterator[FastPath]:
    """One linear layer of each shape that has been converted. It overwrites their weights."""
    shapes = set()
    for name, original in plain.named_modules():
        layer = converted.get_submodule(name)
        if not isinstance(original, nn.Linear) or type(layer) is type(original) or original.weight.shape in shapes:
            continue
        weight = original.weight.requires_grad_()
        shapes.add(weight.shape)
        weight.data = powers_of_two(weight) / 16
        inputs = powers_of_two(weight.new_empty(rows, weight.shape[1]))
        yield FastPath(name, layer, original, [inputs], {"weight": weight})


def with_same_weights(module: nn.Module) -> nn.Module:
    """A copy to convert and compile."""
    return copy.deepcopy(module, {id(each): each for each in module.parameters()})


@torch.no_grad()
def randomise(module: nn.Module) -> None:
    """So that every branch matters to the output, which those of a new model hardly do."""
    for name, weight in module.named_parameters():
        if weight.ndim > 1:
            weight.normal_(0, weight.shape[-1] ** -0.5)
        else:
            weight.normal_(0 if name.endswith("bias") else 1, 0.1)


def _results(path: FastPath, compute: Compute, inputs: Sequence[Tensor]) -> list[Tensor]:
    return forward_and_backward(compute, inputs, list(path.weights.values()))


def _errors(path: FastPath, compute: Compute, inputs: Sequence[Tensor], expected: Sequence[Tensor]) -> list[float]:
    return list(map(relative_error, _results(path, compute, inputs), expected))


def _worst(path: FastPath, errors: Sequence[float], tolerances: Sequence[float]) -> Verdict:
    gradients = [*("its input" for _ in path.inputs), *path.weights]
    names = ["the output", *(f"the gradient of {name}" for name in gradients)]
    return max(map(Verdict, names, errors, tolerances), key=lambda each: each.severity)
