"""Runs Mamba 2's layers with Primus's convolution and scan, and adjusts those of Mamba's that keep mamba-ssm's."""

import importlib.util
import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, rms_norm, silu, softplus

from primus.backends.transformers.bounds import BOUNDS
from primus.config.schema import RunConfig
from primus.kernels.recurrent.convolution import convolve
from primus.kernels.recurrent.scans import state_space_prefill, state_space_scan
from primus.kernels.ulysses import mixed_by_heads

_READ_BY_THE_FUSED_KERNEL = ("out_proj", "x_proj")
_OF_MAMBA_2 = "in_proj conv1d out_proj act dt_bias intermediate_size conv_dim num_heads n_groups time_step_limit"


def is_mixer(module: nn.Module) -> bool:
    return hasattr(module, "A_log") and hasattr(module, "D")


def replace_forward(mixer: Any) -> bool:
    """Replaces the forward pass of a Mamba 2 layer, and returns whether the mixer is one.

    No smaller piece will do: the layer hands nearly all of its work to one fused kernel, and in transformers 5.10 its
    plain scan is no function of its own.
    """
    if not all(hasattr(mixer, name) for name in _OF_MAMBA_2.split()):
        return False
    # Without mamba-ssm's kernels, transformers 5.10 gives some layers another least step, and normalises others in one
    # group. A run computes what the library would on the same device.
    mixer.library_has_kernels = _has_fast_path(mixer)
    mixer.plain_step_limits = (mixer.time_step_min, None) if _has_faulty_scan(mixer) else mixer.time_step_limit
    mixer.norm_has_groups = any(hasattr(getattr(mixer, "norm", None), name) for name in ("group_size", "n_groups"))
    mixer.forward = partial(_forward, mixer)
    return True


def sees_ahead(module: Any) -> bool:
    """Returns whether the library may run the module by a scan that is causal only within one chunk."""
    return _has_faulty_scan(module) and not (_has_fast_path(module) and module.A_log.is_cuda)


def _has_faulty_scan(module: nn.Module) -> bool:
    """Finds the plain scan of Zamba2 and Nemotron-H in transformers 5.10, which alone reads `time_step_min`."""
    plain = getattr(type(module), "torch_forward", None) if is_mixer(module) else None
    return plain is not None and "time_step_min" in plain.__code__.co_names


def scan_in_one_chunk(model: nn.Module, tokens: int) -> None:
    """Makes the library's own forward pass causal for samples of up to so many tokens, to serve as a reference."""
    for mixer in filter(sees_ahead, model.modules()):
        vars(mixer)["chunk_size"] = tokens


def _has_fast_path(mixer: nn.Module) -> bool:
    return bool(getattr(sys.modules[type(mixer).__module__], "is_fast_path_available", False))


def _forward(mixer: Any, hidden_states: Tensor, *args: Any, **options: Any) -> Tensor:
    given = dict(zip(("cache", "attention_mask"), args, strict=False)) | options
    cache, mask = given.get("cache", given.get("cache_params")), given.get("attention_mask")
    if cache is not None and not _needs_prefill(mixer, cache):
        return type(mixer).forward(mixer, hidden_states, *args, **options)
    positions, width, heads = getattr(mixer, BOUNDS).positions, mixer.intermediate_size, mixer.num_heads

    def masked(tokens: Tensor) -> Tensor:
        return tokens if mask is None else tokens * mask[..., None].to(tokens.dtype)

    if hasattr(mixer, "mup_vector"):  # Falcon-H1
        projected = mixer.in_proj(masked(hidden_states) * mixer.ssm_in_multiplier)
        projected = projected * mixer.mup_vector.to(projected.dtype)
    else:
        projected = mixer.in_proj(masked(hidden_states))
    gate, unmixed, dt = projected.split([width, mixer.conv_dim, heads], -1)
    mixed = masked(mixer.act(convolve(mixer.conv1d, unmixed, positions)))
    x, b_and_c = mixed.split([width, mixer.conv_dim - width], -1)
    x, (b, c) = x.unflatten(-1, (heads, -1)), b_and_c.unflatten(-1, (2, mixer.n_groups, -1)).unbind(2)
    as_kernels = mixer.library_has_kernels and hidden_states.is_cuda
    limits = (mixer.time_step_limit if as_kernels else mixer.plain_step_limits) or (0, None)
    dt, rate = softplus(dt.float() + mixer.dt_bias).clamp(*limits), -mixer.A_log.float().exp()
    if cache is None:
        y = mixed_by_heads(mixer, partial(state_space_scan, mixer.recurrent_kernel, positions), [x, dt, b, c], [rate])
    else:
        y, state = state_space_prefill(x, dt, b, c, rate)
        cache.update_conv_state(pad(unmixed.mT, (mixer.conv_kernel_size - unmixed.shape[1], 0)), mixer.layer_idx)
        cache.update_recurrent_state(state, mixer.layer_idx)
    y = torch.addcmul(y, x, mixer.D.to(x.dtype)[:, None]).flatten(2)
    return mixer.out_proj(_gated(mixer, y, gate, as_kernels).to(hidden_states.dtype).view_as(y))


def _needs_prefill(mixer: Any, cache: Any) -> bool:
    """Returns whether the library would read a prompt by the scan that is not causal."""
    is_known = hasattr(cache, "update_recurrent_state")  # a repository's own code has its own kind of cache
    return is_known and sees_ahead(mixer) and not cache.has_previous_state(mixer.layer_idx)


def _gated(mixer: Any, y: Tensor, gate: Tensor, as_kernels: bool) -> Tensor:
    if not getattr(mixer, "mamba_rms_norm", True):
        return y * silu(gate)
    if mixer.norm_has_groups or not as_kernels:
        return mixer.norm(y, gate)
    groups = (y * silu(gate.float())).unflatten(-1, (mixer.n_groups, -1))
    return rms_norm(groups, groups.shape[-1:], eps=mixer.norm.variance_epsilon).flatten(-2) * mixer.norm.weight


def _left_to_the_library(module: nn.Module) -> list[Any]:
    return [each for each in module.modules() if is_mixer(each) and not hasattr(each, BOUNDS)]


def call_replaced_projections(model: nn.Module) -> None:
    """Has each of the library's mixers call any projection that has an adapter or computes in FP8.

    In training, a mixer hands its projections' `.weight` to one fused kernel and never calls them. In evaluation
    mode it runs separate kernels for the convolution and the scan, which have gradients too, and calls the projections.
    """
    for mixer in _left_to_the_library(model):
        projections = (getattr(mixer, name) for name in _READ_BY_THE_FUSED_KERNEL if hasattr(mixer, name))
        if any(type(each) is not nn.Linear for each in projections):
            mixer.training = False


def cast_multipliers(model: nn.Module, dtype: str) -> None:
    """Casts the buffer by which Falcon-H1 multiplies its projections, since its convolution refuses float32."""
    for mixer in filter(is_mixer, model.modules()):
        if "mup_vector" in (buffers := dict(mixer.named_buffers(recurse=False))):
            mixer.mup_vector = buffers["mup_vector"].to(getattr(torch, dtype))


def has_scan_kernels(module: nn.Module, config: RunConfig) -> bool:
    """Returns whether mamba-ssm's kernels run a part of the module, which must then stay uncompiled.

    Under the compiler, transformers 5.10 gives up those kernels for its slow scan.
    """
    return not config.on_cpu and bool(_left_to_the_library(module) and importlib.util.find_spec("mamba_ssm"))
