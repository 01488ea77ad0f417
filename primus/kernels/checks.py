"""Runs kernels, compiled blocks and FP8 layers forward and backward against PyTorch's eager result."""

import copy
import functools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from primus.kernels.catalog import LIBRARIES, is_installed

TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2e-2}
"""On the norm of the difference, as a share of the reference's. BF16's own rounding makes about 0.005."""
_ROUNDS = 5

Compute = Callable[..., Tensor]
_NOISE_ALLOWANCE = 1.5
"""Two roundings of the same computation are about equally far from the truth, and not exactly so."""
_ALL_NOISE = 100
"""The allowance for a gradient that is zero but for rounding, as a router's is with one normalised score."""


@dataclass(frozen=True)
class KernelTiming:
    seconds: float | None = None
    problem: str | None = None


def time_kernels(
    names: Sequence[str], load: Callable[[str], Compute], reference: Compute, inputs: Sequence[Tensor]
) -> dict[str, KernelTiming]:
    """Each implementation is called with `inputs`, and differentiated with respect to them all."""
    expected = forward_and_backward(reference, inputs)
    return {name: _trial(name, load, inputs, expected) for name in names}


def agree(by_rank: Sequence[Mapping[str, KernelTiming]]) -> dict[str, KernelTiming]:
    """A problem on any rank drops an implementation, and its time is the slowest rank's."""
    merged = {}
    for name in by_rank[0]:
        trials = [each[name] for each in by_rank]
        failed = [(rank, each.problem) for rank, each in enumerate(trials) if each.problem]
        if not failed:
            merged[name] = KernelTiming(max(each.seconds or 0 for each in trials))
        else:
            rank, problem = failed[0]
            merged[name] = KernelTiming(problem=problem if len(failed) == len(trials) else f"{problem}, on rank {rank}")
    return merged


def fastest(trials: Mapping[str, KernelTiming]) -> str | None:
    timed = {name: trial.seconds for name, trial in trials.items() if trial.seconds is not None}
    return min(timed, key=timed.__getitem__, default=None)


def forward_and_backward(compute: Compute, inputs: Sequence[Tensor], weights: Sequence[Tensor] = ()) -> list[Tensor]:
    """The output, and the gradients of the inputs and then of the weights."""
    leaves = [each.detach().requires_grad_() for each in inputs]
    out = compute(*leaves)
    out.backward(_upstream(out.shape, out.dtype, out.device))  # Transformer Engine and checkpointing expect this call
    results = [
        out.detach(),
        *(torch.zeros_like(each) if each.grad is None else each.grad for each in (*leaves, *weights)),
    ]
    for weight in weights:
        weight.grad = None
    return results


def relative_error(got: Tensor, wanted: Tensor) -> float:
    difference, size = (torch.linalg.vector_norm(each, dtype=torch.float32) for each in (got - wanted, wanted))
    return (difference / size.clamp(min=1e-30)).item()


def powers_of_two(like: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """Random values that every kind of FP8 holds exactly, whether scaled by tensor, row or block.

    Rows and columns differ in size, so a scale that reaches the wrong ones shows.
    """
    options = {"dtype": like.dtype, "device": like.device, "generator": generator}
    *_, rows, columns = like.shape
    draw: Callable[..., Tensor] = functools.partial(torch.randint, **options)
    exponents = draw(-2, 1, like.shape) + draw(-1, 2, (rows, 1)) + draw(-1, 2, (columns,))
    return exponents.exp2_() * draw(0, 2, like.shape).mul_(2).sub_(1)


def _upstream(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The same in every call."""
    return powers_of_two(torch.empty(shape, dtype=dtype, device=device), torch.Generator(device))


def _trial(
    name: str, load: Callable[[str], Compute], inputs: Sequence[Tensor], expected: Sequence[Tensor]
) -> KernelTiming:
    if not is_installed(name):
        return KernelTiming(problem=f"{LIBRARIES[name]} is not installed")
    try:
        run = functools.partial(forward_and_backward, load(name), inputs)
        for place, (got, wanted) in enumerate(zip(run(), expected, strict=True)):
            error = relative_error(got, wanted)
            if not error <= TOLERANCES[wanted.dtype]:
                return KernelTiming(
                    problem=f"its {'gradient' if place else 'output'} is off by {error:.2g} of PyTorch's"
                )
        return KernelTiming(statistics.median(_seconds(run, inputs[0].device) for _ in range(_ROUNDS)))
    except Exception as error:
        return KernelTiming(problem=f"it raised {first_line(error)}")


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: " + str(error).strip().partition("\n")[0][:200]


def _seconds(run: Callable[[], object], device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    started = time.perf_counter()
    run()
    synchronize()
    return time.perf_counter() - started


class Untried(Exception):
    """A backend could not set a trial up. Its text says why, and the run goes on."""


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


def trained_weights(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in module.named_parameters() if weight.requires_grad}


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
