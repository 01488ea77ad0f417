"""The start-up checks of FP8 layers and compiled blocks: each is run forward and backward against eager code.

A backend builds the `FastPath`s, with the functions at the end of this module.
"""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from primus.kernels.comparison import TOLERANCES, Compute, forward_and_backward, powers_of_two, relative_error

_NOISE_ALLOWANCE = 1.5
"""The factor on the measured noise: two roundings of a computation are only about equally far from the truth."""
_ALL_NOISE = 100
"""The factor for a gradient that is zero but for rounding, such as that of a router with one normalised score."""


class CannotSetUp(Exception):
    """A backend could not build what a check or a kernel benchmark needs. The text says why, and the run goes on."""


@dataclass(frozen=True)
class FastPath:
    """An FP8 layer or a compiled block, with the plain code that it must agree with."""

    name: str
    compute: Compute
    reference: Compute
    """The same computation without FP8. It is only ever run eagerly."""
    inputs: Sequence[Tensor]
    weights: Mapping[str, Tensor] = field(default_factory=dict)
    """The parameters that `compute` and `reference` share, whose gradients are compared too."""


@dataclass(frozen=True)
class Verdict:
    """The result of a check: the output or gradient whose error is largest in relation to its tolerance."""

    tensor: str
    error: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance

    @property
    def severity(self) -> float:
        return self.error / self.tolerance if math.isfinite(self.error + self.tolerance) else math.inf


def check_fp8(path: FastPath) -> Verdict:
    """Compares an FP8 layer with its reference. FP8 holds the inputs exactly, so BF16's tolerance applies."""
    expected = _results(path, path.reference, path.inputs)
    errors = _errors(path, path.compute, path.inputs, expected)
    return _worst(path, errors, [TOLERANCES[torch.bfloat16]] * len(errors))


def check_compiled(path: FastPath, dtype: torch.dtype) -> Verdict:
    """Compares a compiled block with its eager reference.

    A block magnifies rounding errors. So the tolerance grows by the error of an eager run on inputs that are one
    rounding away.
    """
    nudged = [each * (1 + torch.finfo(dtype).eps * torch.randn_like(each).sign()) for each in path.inputs]
    with torch.compiler.set_stance("force_eager"):
        expected = _results(path, path.reference, path.inputs)
        noise = _errors(path, path.compute, nudged, expected)
    tolerances = [TOLERANCES[dtype] + each * (_NOISE_ALLOWANCE if each < 0.5 else _ALL_NOISE) for each in noise]
    return _worst(path, _errors(path, path.compute, path.inputs, expected), tolerances)


def _results(path: FastPath, compute: Compute, inputs: Sequence[Tensor]) -> list[Tensor]:
    return forward_and_backward(compute, inputs, list(path.weights.values()))


def _errors(path: FastPath, compute: Compute, inputs: Sequence[Tensor], expected: Sequence[Tensor]) -> list[float]:
    return list(map(relative_error, _results(path, compute, inputs), expected))


def _worst(path: FastPath, errors: Sequence[float], tolerances: Sequence[float]) -> Verdict:
    gradients = [*("its input" for _ in path.inputs), *path.weights]
    names = ["the output", *(f"the gradient of {name}" for name in gradients)]
    return max(map(Verdict, names, errors, tolerances), key=lambda each: each.severity)


def fp8_layers(converted: nn.Module, plain: nn.Module, rows: int) -> Iterator[FastPath]:
    """Yields one converted linear layer of each shape. It overwrites their weights with values that FP8 holds."""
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
    """Returns a copy to convert or compile, which shares the module's parameters."""
    return copy.deepcopy(module, {id(each): each for each in module.parameters()})


@torch.no_grad()
def randomise(module: nn.Module) -> None:
    """Draws weights under which every branch matters to the output. A new model's branches hardly do."""
    for name, weight in module.named_parameters():
        if weight.ndim > 1:
            weight.normal_(0, weight.shape[-1] ** -0.5)
        else:
            weight.normal_(0 if name.endswith("bias") else 1, 0.1)
