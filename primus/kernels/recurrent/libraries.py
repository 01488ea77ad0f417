"""Calls the Triton kernels of flash-linear-attention 0.5 and mamba-ssm 2.3.

Their public functions are autograd functions that the compiler cannot trace. So the forward and backward passes
beneath them are called here, and `scans` makes operators of those.
"""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

_FLA_CHUNK = 64
_MAMBA_CHUNK = 128
"""Nemotron-H's chunk size. A chunk size changes the kernels' speed and memory, and not what they compute."""


def fla_forward(inputs: Sequence[Tensor]) -> list[Tensor]:
    """Returns the delta rule's output, the running sums of `g`, and the matrices that it solved for in each chunk."""
    q, k, v, g, beta = (each.contiguous() for each in inputs)
    named = {"q": q, "k": k, "v": v, "beta": beta[..., 0], "scale": 1.0, "initial_state": None}
    if g.shape[-1] == 1:
        forward = importlib.import_module("fla.ops.gated_delta_rule.chunk").chunk_gated_delta_rule_fwd
        sums, out, solved, *_ = forward(**named, g=g[..., 0], output_final_state=False)
        return [out, sums[..., None], solved]
    forward = importlib.import_module("fla.ops.kda.chunk_fwd").chunk_kda_fwd
    out, _, sums, scores, solved, *_ = forward(**named, g=g, output_final_state=False)
    return [out, sums, solved, scores]


def fla_backward(grad_out: Tensor, inputs: Sequence[Tensor], kept: Sequence[Tensor]) -> list[Tensor]:
    q, k, v, _, beta = (each.contiguous() for each in inputs)
    sums, solved, *scores = (each.contiguous() for each in kept)
    named = {"q": q, "k": k, "v": v, "beta": beta[..., 0], "scale": 1.0, "initial_state": None}
    named |= {"do": grad_out.contiguous(), "dht": None}
    if scores:
        found = importlib.import_module("fla.ops.kda.chunk_bwd").chunk_kda_bwd(
            **named, g=sums, Aqk=scores[0], Akk=solved
        )
    else:
        found = importlib.import_module("fla.ops.gated_delta_rule.chunk").chunk_gated_delta_rule_bwd(
            **named, g=sums[..., 0], A=solved
        )
    grad_q, grad_k, grad_v, grad_beta, grad_g, *_ = found
    return _like(inputs, [grad_q, grad_k, grad_v, grad_g, grad_beta])


def fla_results(inputs: Sequence[Tensor]) -> list[Tensor]:
    _, k, v, g, _ = inputs
    matrices = [k.new_empty(*v.shape[:3], _FLA_CHUNK) for _ in range(1 if g.shape[-1] == 1 else 2)]
    return [v.new_empty(v.shape), g.new_empty(g.shape), *matrices]


def mamba_forward(inputs: Sequence[Tensor]) -> list[Tensor]:
    """Returns the scan's output. The last input numbers each token's document."""
    *tensors, numbers = inputs
    return [_mamba()._mamba_chunk_scan_combined_fwd(*tensors, _MAMBA_CHUNK, seq_idx=numbers)[0]]


def mamba_backward(grad_out: Tensor, inputs: Sequence[Tensor], _: Sequence[Tensor]) -> list[Tensor]:
    *tensors, numbers = inputs
    unread_output = grad_out  # the kernels read the forward pass's output only if they applied a gate to it
    found = _mamba()._mamba_chunk_scan_combined_bwd(grad_out, *tensors, unread_output, _MAMBA_CHUNK, seq_idx=numbers)
    return _like(tensors, found[: len(tensors)])


def mamba_results(inputs: Sequence[Tensor]) -> list[Tensor]:
    return [inputs[0].new_empty(inputs[0].shape)]


def _like(inputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> list[Tensor]:
    return [
        torch.reshape(grad, each.shape).to(each.dtype).contiguous()
        for each, grad in zip(inputs, gradients, strict=True)
    ]


@functools.cache
def _mamba() -> ModuleType:
    """Imports Mamba 2's kernels. They are all Triton, though the package's root needs a compiled extension."""
    name = "mamba_ssm.ops.triton.ssd_combined"
    try:
        return importlib.import_module(name)
    except ImportError:
        if (root := importlib.util.find_spec("mamba_ssm")) is None:
            raise
    sys.modules[root.name] = importlib.util.module_from_spec(root)
    try:
        return importlib.import_module(name)
    finally:
        del sys.modules[root.name]
