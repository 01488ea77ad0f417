"""What Megatron compiles and what it computes in FP8, at a rank's own shapes, for the start-up checks."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from megatron.core import fp8_utils
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.fusions.fused_bias_swiglu import bias_swiglu_impl, weighted_bias_swiglu_impl
from torch import Tensor
from torch.nn import functional

from primus.backends.megatron import transformer_engine
from primus.backends.megatron.model import transformer_config
from primus.backends.megatron.placement import expert_tp, microbatch_tokens
from primus.backends.megatron.settings import settings_of
from primus.config.schema import RunConfig
from primus.kernels.checks import FastPath
from primus.kernels.comparison import powers_of_two


def fp8_layers(config: RunConfig, device: torch.device) -> Iterator[FastPath]:
    """Yields a Transformer Engine linear layer of each size that a block has, under the run's FP8 recipe."""
    with_te, _ = transformer_engine.choose(config, installed=HAVE_TE)
    from transformer_engine import pytorch as te

    native = transformer_config(config, settings_of(config, with_te=with_te))
    recipe = fp8_utils.get_fp8_recipe(native)

    def in_fp8(layer: Any, rows: Tensor) -> Tensor:
        with te.fp8_autocast(enabled=True, fp8_recipe=recipe):
            return layer(rows)

    for name, (inputs, outputs) in _linear_sizes(config).items():
        layer = te.Linear(inputs, outputs, bias=False, params_dtype=native.params_dtype, device=device)
        layer.weight.data.copy_(powers_of_two(layer.weight))
        rows = powers_of_two(layer.weight.new_empty(microbatch_tokens(config), inputs))
        reference = functools.partial(functional.linear, weight=layer.weight)
        yield FastPath(name, functools.partial(in_fp8, layer), reference, [rows], {"weight": layer.weight})
    # Delayed scaling keeps a list of every layer that it has seen, and would go on reducing over these.
    te.fp8.FP8GlobalStateManager.reset()


def compiled_blocks(config: RunConfig, device: torch.device) -> Iterator[FastPath]:
    """Yields Megatron's compiled SwiGLUs.

    Megatron compiles no whole block. Of the parts that it does compile, SwiGLU is the one that has a backward kernel.
    """
    model, layout, rows = config.model, config.parallelism, microbatch_tokens(config)
    draw = functools.partial(torch.randn, dtype=getattr(torch, config.precision.dtype), device=device)
    if model.n_moe_layers < model.n_layers:
        gated = draw(rows, 2 * model.ffn_dim // layout.tp)
        yield FastPath("SwiGLU", lambda gated: bias_swiglu_impl(gated, None), _swiglu, [gated])
    if model.n_moe_layers:
        rows *= model.moe.top_k
        yield FastPath(
            "the experts' SwiGLU",
            lambda gated, scores: weighted_bias_swiglu_impl(gated, None, scores),
            lambda gated, scores: (_swiglu(gated) * scores).type_as(gated),
            [draw(rows, 2 * model.moe.ffn_dim // expert_tp(layout)), torch.rand(rows, 1, device=device)],
        )


def _swiglu(gated: Tensor) -> Tensor:
    gate, value = gated.chunk(2, -1)
    return functional.silu(gate) * value


def _linear_sizes(config: RunConfig) -> dict[str, tuple[int, int]]:
    """Returns the numbers of inputs and outputs of each kind of linear layer, by a name for messages."""
    model, tp = config.model, config.parallelism.tp
    sizes = {"attention's output": (model.n_heads * model.head_sizes[1] // tp, model.dim)}
    widths = {"the MLP": model.ffn_dim // tp} if model.n_moe_layers < model.n_layers else {}
    if model.n_moe_layers:
        widths["an expert"] = model.moe.ffn_dim // expert_tp(config.parallelism)
    for name, width in widths.items():
        sizes |= {f"{name}'s first layer": (model.dim, 2 * width), f"{name}'s second layer": (width, model.dim)}
    return sizes
