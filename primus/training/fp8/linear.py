"""A linear layer's three FP8 GEMMs around the fused operators, with scales from the current tensor or from a history.

The layers stay torchao's `Float8Linear`s, whose weights FSDP can gather in FP8. Only their forward pass is replaced.
"""

from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from primus.config.schema import RunConfig
from primus.kernels import fused
from primus.kernels.fused import Cast, Fp8, Operators, scale_for
from primus.training.patching import replace


class Recipe(NamedTuple):
    """How a run's layers compute. It holds only constants, so that a compiled graph can take it as an argument."""

    kernels: str
    """The value of `kernels.fused`."""
    value_type: torch.dtype
    gradient_type: torch.dtype
    is_delayed: bool
    is_emulated: bool

    @property
    def operators(self) -> Operators:
        return fused.operators(self.kernels)


class Saved(NamedTuple):
    """What a layer's backward pass needs of its forward pass. It casts the input and the weight again."""

    weight: Tensor
    scales: Tensor | None
    weight_scale: Tensor
    input_scale: Tensor
    input_maximum: Tensor


def power_of_two_scale(maximum: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the largest power of two that keeps `maximum` within the type's range.

    Such a scale changes only the exponents, so the rounding hardly depends on which one is chosen.
    """
    return scale_for(maximum, dtype).log2().floor().exp2()


class Forward:
    """A layer's forward GEMM, for use inside an autograd function.

    `scales` holds the delayed scales of the layer's input and of its output's gradient. With None, each scale comes
    from the tensor itself.
    """

    def __init__(self, recipe: Recipe, weight: Tensor, scales: Tensor | None) -> None:
        self._recipe, self._weight, self._scales = recipe, weight, scales

    def input_cast(self, operator: Callable[[Cast], Fp8]) -> Cast:
        """Returns the cast of the input, which `operator` computes."""
        recipe, scale = self._recipe, None if self._scales is None else self._scales[0]
        if scale is None and recipe.is_delayed:  # an evaluation, which should round as training does
            maximum = operator(Cast(recipe.value_type, rows=False, columns=False)).maximum
            scale = power_of_two_scale(maximum, recipe.value_type)
        return Cast(recipe.value_type, scale, columns=False)

    def multiply(self, operator: Callable[[Cast], Fp8], like: Tensor) -> tuple[Tensor, Saved]:
        """Multiplies the result of `operator` by the weight. The output has the type and the tokens of `like`."""
        return self.multiply_cast(operator(self.input_cast(operator)), like)

    def multiply_cast(self, x: Fp8, like: Tensor) -> tuple[Tensor, Saved]:
        """Multiplies an input that has been cast as `input_cast` says."""
        recipe, weight = self._recipe, self._weight
        rows: Tensor | None
        if gathered := _gathered_in_fp8(weight):
            rows, scale = gathered
        else:
            cast = recipe.operators.cast(weight, Cast(recipe.value_type, columns=False))
            rows, scale = cast.rows, cast.scale
        output = _gemm(recipe, (x.rows, x.scale), (rows, scale), like.dtype, fast=True)
        return output.unflatten(0, like.shape[:-1]), Saved(weight, self._scales, scale, x.scale, x.maximum)


class Backward:
    """A layer's two backward GEMMs, for use inside an autograd function."""

    def __init__(self, recipe: Recipe, *saved: Any) -> None:
        self._recipe, self._saved = recipe, Saved(*saved)
        scales = self._saved.scales
        self.gradient_cast = Cast(recipe.gradient_type, None if scales is None else scales[1])
        """The cast of the output's gradient."""
        self.input_cast = Cast(recipe.value_type, self._saved.input_scale, rows=False)
        """The cast that gives the forward pass's input again, in the layout that the weight's gradient needs."""

    def input_gradient(self, gradient: Fp8, like: Tensor) -> Tensor:
        """Returns the input's gradient, with the type and the tokens of `like`."""
        recipe, weight, scale = self._recipe, self._saved.weight, self._saved.weight_scale
        # The weight's other layout must seem to depend on the gradient. The compiler would otherwise make it in the
        # forward pass and keep it, for every layer at once.
        if gathered := _gathered_in_fp8(weight):
            columns: Tensor | None = recipe.operators.transpose(gathered[0], after=gradient.rows)
        else:
            scale = torch.where(gradient.maximum < 0, gradient.maximum, scale)
            columns = recipe.operators.cast(weight, Cast(recipe.value_type, scale, rows=False)).columns
        product = _gemm(recipe, (gradient.rows, gradient.scale), (columns, scale), like.dtype)
        return product.unflatten(0, like.shape[:-1])

    def own_gradients(self, gradient: Fp8, input_columns: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Returns the weight's gradient, and as the gradient of `scales` the maxima of the two tensors that it scales.

        That is how the maxima leave a compiled backward pass, which can change no tensor in place.
        """
        saved = self._saved
        factors = (gradient.columns, gradient.scale), (input_columns, saved.input_scale)
        of_weight = _gemm(self._recipe, *factors, saved.weight.dtype)
        return of_weight, None if saved.scales is None else torch.stack([saved.input_maximum, gradient.maximum])


def _gathered_in_fp8(weight: Any) -> tuple[Tensor, Tensor] | None:
    """Returns the values and the scale of a weight that FSDP has gathered in FP8, or None for any other weight."""
    return (weight._data, weight._scale) if type(weight).__name__ == "Float8TrainingTensor" else None


def _gemm(recipe: Recipe, left: Any, right: Any, dtype: torch.dtype, *, fast: bool = False) -> Tensor:
    """Multiplies one FP8 matrix by the transpose of another. Each comes as its values and its scale."""
    (a, a_scale), (b, b_scale) = left, right
    if recipe.is_emulated:
        return torch.mm(a.float() / a_scale, (b.float() / b_scale).t()).to(dtype)
    return torch._scaled_mm(a, b.t(), a_scale.reciprocal(), b_scale.reciprocal(), out_dtype=dtype, use_fast_accum=fast)


@torch.compiler.allow_in_graph
class _Linear(torch.autograd.Function):
    """A linear layer whose input and output's gradient are cast in passes of their own."""

    @staticmethod
    def forward(ctx: Any, recipe: Recipe, x: Tensor, weight: Tensor, scales: Tensor | None) -> Tensor:
        output, saved = Forward(recipe, weight, scales).multiply(lambda to: recipe.operators.cast(x, to), x)
        ctx.recipe = recipe
        ctx.save_for_backward(x, *saved)
        return output

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> Any:
        x, *saved = ctx.saved_tensors
        operators, layer = ctx.recipe.operators, Backward(ctx.recipe, *saved)
        gradient = operators.cast(output_grad, layer.gradient_cast)
        x_grad = layer.input_gradient(gradient, x) if ctx.needs_input_grad[1] else None
        return None, x_grad, *layer.own_gradients(gradient, operators.cast(x, layer.input_cast).columns)


def operands(layer: Any) -> tuple[Tensor, Tensor | None]:
    """Returns a layer's weight and its delayed scales. A pass that takes no gradients uses no history."""
    return layer.weight, layer.scales if layer.recipe.is_delayed and torch.is_grad_enabled() else None


def _forward(layer: Any, input: Tensor) -> Tensor:
    output = _Linear.apply(layer.recipe, input, *operands(layer))
    return output if layer.bias is None else output + layer.bias.to(output.dtype)


def use_fused_operators(model: nn.Module, config: RunConfig, kernels: str) -> None:
    """Makes the model's `Float8Linear`s compute here. With delayed scaling, a `History` must then give them scales."""
    fused.operators(kernels)  # this loads them, which must not happen while the compiler traces
    layers: list[Any] = [each for each in model.modules() if type(each).__name__ == "Float8Linear"]
    for layer in layers:
        types = layer.config.cast_config_input.target_dtype, layer.config.cast_config_grad_output.target_dtype
        layer.recipe = Recipe(kernels, *types, is_delayed=config.precision.delayed, is_emulated=config.on_cpu)
        replace(layer, "forward", MethodType(_forward, layer))


def has_recipe(layer: object) -> bool:
    """Returns whether `use_fused_operators` has taken the layer over."""
    return isinstance(getattr(layer, "recipe", None), Recipe)
