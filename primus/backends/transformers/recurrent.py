"""Gives a hybrid model's recurrent layers Primus's convolution and scans, which keep packed documents apart.

The layers are found by what they hold and call. Their projections, gates and norms stay the library's, and so does
decoding from a cache.
"""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from primus.backends.transformers import mamba
from primus.backends.transformers.bounds import BOUNDS, Bounds
from primus.kernels.recurrent.convolution import convolve
from primus.kernels.recurrent.scans import gated_delta_rule
from primus.kernels.ulysses import mixed_by_heads

_CONVOLUTION, _DELTA_RULES = "causal_conv1d_forward", ("torch_chunk_gated_delta_rule", "chunk_kimi_delta_attention")
"""The functions that the layers of newer releases of transformers call, each from its own model's module."""
_LAYER = "primus_layer"
"""The keyword under which such a layer passes itself to the delta rule."""


def replace_recurrences(model: nn.Module, blocks: nn.ModuleList, kernel: str, *, unmodified: bool) -> None:
    """Changes every recurrent layer whose form is known, or in an `unmodified` model only one that is not causal."""
    bounds, changed = Bounds(), set()
    for layer in blocks.modules():
        if (mamba.sees_ahead(layer) or not unmodified) and _replace_in(layer):
            changed.add(layer)
            vars(layer).update(mixes_by_heads=True, recurrent_kernel=kernel)
            for module in (layer, *_convolutions(layer)):
                setattr(module, BOUNDS, bounds)
    if changed:
        bounds.follow(model, [block for block in blocks if not changed.isdisjoint(block.modules())])


def _replace_in(layer: Any) -> bool:
    """Replaces whatever mixes tokens in the layer, and returns whether it did."""
    if not _convolutions(layer):
        return False
    if mamba.is_mixer(layer):
        return mamba.replace_forward(layer)
    called = inspect.unwrap(type(layer).forward).__code__.co_names
    if _CONVOLUTION in called:
        return _replace_functions(layer, [name for name in _DELTA_RULES if name in called])
    # The layers of transformers 5.10 hold their functions, and call their convolutions as modules.
    if hasattr(layer, "chunk_gated_delta_rule"):
        layer.chunk_gated_delta_rule = partial(_delta_rule, layer.chunk_gated_delta_rule, **{_LAYER: layer})
        layer.causal_conv1d_fn = None
    elif "slow_forward" in called and not _has_decay(layer):
        layer.cuda_kernels_forward = layer.slow_forward
    else:
        return False
    for conv in _convolutions(layer):
        conv.forward = partial(_channels_first if type(conv) is nn.Conv1d else _short_convolution, conv)
    for norm in (each for each in layer.children() if type(each).__name__ == "FusedRMSNormGated"):
        norm.forward = partial(_gated_norm, norm)
    return True


def _convolutions(layer: nn.Module) -> list[Any]:
    """Returns the layer's causal convolutions that have one filter for each channel."""
    return [
        each
        for each in layer.children()
        if isinstance(each, nn.Conv1d)
        and each.groups == each.in_channels == each.out_channels
        and (each.padding, each.stride, each.dilation) == ((each.kernel_size[0] - 1,), (1,), (1,))
    ]


def _has_decay(layer: nn.Module) -> bool:
    return any(name.endswith("A_log") for name, _ in layer.named_parameters())


def _replace_functions(layer: Any, rules: list[str]) -> bool:
    """Wraps functions in the layer's module. For any other model of that class they go on to call the library's."""
    if _has_decay(layer) and not rules:  # it has a scan of some other kind
        return False
    module = sys.modules[inspect.unwrap(type(layer).forward).__module__]
    replacements: dict[str, Any] = {_CONVOLUTION: _convolution} | dict.fromkeys(rules, _delta_rule)
    for name, ours in replacements.items():
        if getattr(stock := getattr(module, name), "func", None) is not ours:
            setattr(module, name, partial(ours, stock))
    if rules:
        layer.forward = partial(layer.forward, **{_LAYER: layer})
    return True


def _delta_rule(stock: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, *args: Any, **options: Any) -> Any:
    layer = options.pop(_LAYER, None)
    if layer is None or options.get("output_final_state"):
        return stock(q, k, v, *args, **options)
    copies = q.shape[2] // getattr(layer, "num_k_heads", q.shape[2])  # some layers have repeated them for each value
    rule = partial(gated_delta_rule, layer.recurrent_kernel, getattr(layer, BOUNDS).positions)
    return mixed_by_heads(layer, rule, [q[:, :, ::copies], k[:, :, ::copies], v, options["g"], options["beta"]]), None


def _convolution(
    stock: Callable[..., Tensor],
    conv1d: Any,
    hidden_states: Tensor,
    cache: Any,
    layer_idx: int,
    activation: str | None = None,
    *args: Any,
    **options: Any,
) -> Tensor:
    if cache is not None or not hasattr(conv1d, BOUNDS):
        return stock(conv1d, hidden_states, cache, layer_idx, activation, *args, **options)
    out = _channels_first(conv1d, hidden_states)
    if activation in ("silu", "swish"):
        return nn.functional.silu(out)
    return out if activation is None else ACT2FN[activation](out)


def _channels_first(conv: Any, x: Tensor) -> Tensor:
    return convolve(conv, x.mT, getattr(conv, BOUNDS).positions).mT


def _short_convolution(conv: Any, x: Tensor, **options: Any) -> Any:
    """Stands for fla's `ShortConvolution` and OLMo Hybrid's copy of it, which apply SiLU and return a state too."""
    if options.get("output_final_state"):
        return type(conv).forward(conv, x, **options)
    return nn.functional.silu(convolve(conv, x, getattr(conv, BOUNDS).positions)), None


def _gated_norm(norm: Any, x: Tensor, gate: Tensor) -> Tensor:
    """Stands for the norm that transformers 5.10 takes from fla on a GPU, at which a compiled graph would break."""
    activation = torch.sigmoid if norm.activation == "sigmoid" else nn.functional.silu
    normalised = nn.functional.rms_norm(x.float(), x.shape[-1:], norm.weight.float(), norm.eps)
    return (normalised * activation(gate.float())).to(x.dtype)
