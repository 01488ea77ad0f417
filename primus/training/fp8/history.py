"""Delayed scaling: the recent maxima of each FP8 layer's input and output's gradient, and the scales that they give."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from primus.kernels.checks import FastPath
from primus.kernels.comparison import Compute, forward_and_backward
from primus.training.fp8.linear import has_recipe, power_of_two_scale
from primus.training.step import to_device
from primus.training.tensors import plain_name

STATE_PREFIX = "fp8_history."
"""The start of the history's names within the optimizer's state."""
_STEPS = 64
"""The number of steps whose maxima are kept. A scale follows from the largest of them."""
_GRADIENT_HEADROOM = 16.0
"""How far a gradient may outgrow its history before it is clipped. E5M2 has range to spare, and E4M3 has none."""
_GUESSES = (256.0, 1.0)
"""The maxima of an input and of a gradient that nothing is known of."""
_NOTHING = 1e-30
"""The maximum recorded for a tensor that was all zeros or was not computed. Zero stands for a step not yet taken."""
_MOST_ESTIMATES = 8


class History:
    """The maxima of a model's recent steps, which are the same on every rank.

    They are maxima over the whole global batch, and a gradient's is that of the summed loss. So they depend on neither
    the layout nor the number of tokens in a step.
    """

    def __init__(self, model: nn.Module, device: torch.device, shared_name: Callable[[str], str] = str) -> None:
        """Makes an empty history for the whole model. Layers with one `shared_name` have their scales in common."""
        layers = _layers([model])
        names = dict.fromkeys(map(shared_name, layers))
        self._rows, self._shared_name = {name: row for row, name in enumerate(names)}, shared_name
        self._recipe = next(iter(layers.values())).recipe if layers else None
        self._maxima = torch.zeros(len(names), 2, _STEPS, device=device)
        self._scales = torch.ones(len(names), 4, device=device)[:, :2]  # Inductor wants inputs at multiples of 16 bytes
        self._loss_factor = torch.ones((), device=device)
        self._estimate = torch.zeros(len(names), 2, device=device)
        self._seen: list[tuple[int, Tensor]] = []
        self.is_empty = True

    def attach(self, parts: Iterable[nn.Module]) -> None:
        """Gives the layers of this rank's parts of the model their scales, which later change in place."""
        for name, layer in _layers(parts).items():
            row = self._rows[self._shared_name(name)]
            layer.scales = self._scales[row].detach().requires_grad_()
            layer.scales.register_post_accumulate_grad_hook(functools.partial(self._note, row))

    def _note(self, row: int, scales: Tensor) -> None:
        """Takes the maxima that a backward pass returned as the scales' gradient, before the next pass adds to them."""
        assert scales.grad is not None
        self._seen.append((row, scales.grad))
        scales.grad = None

    def begin_step(self, loss_factor: Tensor) -> None:
        """Sets the scales of a step whose summed losses are multiplied by `loss_factor`."""
        self._seen.clear()
        self._loss_factor.copy_(loss_factor)
        self._scales.copy_(self._scales_for(self._estimate if self.is_empty else self._maxima.amax(-1)))

    def end_step(self) -> None:
        """Adds the step's maxima to the history. All ranks call it together, and none waits for its device."""
        self._maxima.copy_(torch.cat([self._on_all_ranks()[..., None], self._maxima[..., :-1]], -1))
        self.is_empty = False

    def estimate(self, take_passes: Callable[[], object]) -> None:
        """Finds the maxima of a step that has no history. `take_passes` runs that step without updating anything.

        A maximum is taken before its tensor's cast, so a bad scale spoils only the maxima that follow from that
        tensor. The passes start from a guess, and are repeated until the scales that they used were about right.
        """
        self._estimate.zero_()
        for _ in range(_MOST_ESTIMATES):
            take_passes()
            self._estimate = self._on_all_ranks()
            if (self._scales_for(self._estimate) / self._scales).log2().abs().max().item() <= 1:
                return

    def estimate_alone(self, take_passes: Callable[[], object]) -> None:
        """Sets the scales from one round of `take_passes` on this rank, outside any step and with no collective."""
        self._estimate.zero_()
        self.begin_step(self._loss_factor)
        take_passes()
        self._estimate = self._on_this_rank()
        self.begin_step(self._loss_factor)

    def state(self) -> dict[str, Tensor]:
        """Returns the live history by name, to save or to load into."""
        return {STATE_PREFIX + name: self._maxima[row] for name, row in self._rows.items()}

    def note_loaded(self) -> None:
        """Notes whether a checkpoint has given every layer a history, and forgets a partial one."""
        self.is_empty = not self._maxima.flatten(1).any(1).all().item()
        if self.is_empty:
            self._maxima.zero_()

    def _scales_for(self, maxima: Tensor) -> Tensor:
        assert self._recipe
        columns = zip(maxima.unbind(1), _GUESSES, strict=True)
        inputs, gradients = (each.where(each > _NOTHING, guess) for each, guess in columns)
        of_inputs = power_of_two_scale(inputs, self._recipe.value_type)
        expected = gradients * self._loss_factor * _GRADIENT_HEADROOM
        return torch.stack([of_inputs, power_of_two_scale(expected, self._recipe.gradient_type)], 1)

    def _on_all_ranks(self) -> Tensor:
        dist.all_reduce(maxima := self._on_this_rank(), dist.ReduceOp.MAX)
        return maxima

    def _on_this_rank(self) -> Tensor:
        """Returns the largest maxima of the step's passes. One that is not finite would spoil later steps' scales."""
        maxima = torch.full_like(self._estimate, _NOTHING)
        if self._seen:
            rows, seen = zip(*self._seen, strict=True)
            values = torch.stack(seen).nan_to_num(0.0, 0.0)
            values[:, 1] /= self._loss_factor
            maxima.scatter_reduce_(0, to_device(np.array(rows), maxima.device)[:, None].expand(-1, 2), values, "amax")
        self._seen.clear()
        return maxima


def with_own_scales(compute: Compute, model: nn.Module) -> Compute:
    """Returns `compute` for a start-up check, where it runs the model's delayed layers outside any step.

    Each call first measures the maxima in a pass of its own, so that one that is too small clips, and fails the check.
    """
    if not _layers([model]):
        return compute
    history = History(model, next(model.parameters()).device)
    history.attach([model])

    def measure_and_compute(*inputs: Tensor) -> Tensor:
        history.estimate_alone(lambda: forward_and_backward(compute, inputs, list(model.parameters())))
        return compute(*inputs)

    return measure_and_compute


def layer_with_own_scales(path: FastPath) -> FastPath:
    """Applies `with_own_scales` to the start-up check of one linear layer."""
    if not isinstance(path.compute, nn.Module):
        return path
    return dataclasses.replace(path, compute=with_own_scales(path.compute, path.compute))


def _layers(parts: Iterable[nn.Module]) -> dict[str, Any]:
    modules: Iterable[tuple[str, Any]] = (named for part in parts for named in part.named_modules())
    return {plain_name(name): each for name, each in modules if has_recipe(each) and each.recipe.is_delayed}
