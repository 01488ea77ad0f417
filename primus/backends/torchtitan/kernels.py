"""Puts `primus.kernels`, and a rotary embedding that compiles, in place of TorchTitan's own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.functional import silu
from torchtitan.models.attention import ScaledDotProductAttentionWrapper
from torchtitan.models.deepseek_v3.model import model as deepseek
from torchtitan.models.llama3.model import model as llama
from torchtitan.models.moe import moe as titan_moe
from torchtitan.models.moe.utils import set_token_group_alignment_size_m

from primus.config.schema import RunConfig
from primus.kernels.attention import Attend, attention_kernel, on_this_build, sdpa_backends
from primus.kernels.catalog import candidates, is_traceable
from primus.kernels.grouped_mm import PADDING_ROWS, grouped_mm_kernel

RunExperts = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
_rotate_llama, _rotate_deepseek = llama.apply_rotary_emb, deepseek.apply_rotary_emb


def chosen(config: RunConfig, kind: str) -> str:
    return candidates(config, kind)[0]


def use_kernels(model: nn.Module, config: RunConfig) -> None:
    name = chosen(config, "attention")
    for module in model.modules():
        if isinstance(module, ScaledDotProductAttentionWrapper):
            module.sdpa_backends = sdpa_backends(name)
            if not is_traceable(name):
                module.forward = _as_titan_calls_it(attention_kernel(name))
            elif config.model.has_latent_attention:
                module.forward = on_this_build(module.forward)
    llama.apply_rotary_emb, deepseek.apply_rotary_emb = _llama_rotary, _deepseek_rotary
    if config.model.n_moe_layers:
        titan_moe._run_experts_for_loop = titan_moe._run_experts_grouped_mm = run_experts(config)
        if chosen(config, "grouped_mm") == "turbo_fp8":
            set_token_group_alignment_size_m(PADDING_ROWS)


def run_experts(config: RunConfig) -> RunExperts:
    name = chosen(config, "grouped_mm")
    multiply = grouped_mm_kernel(name, config.precision.scaling)

    def run(w1: Tensor, w2: Tensor, w3: Tensor, x: Tensor, counts: Tensor) -> Tensor:
        if name == "loop":
            return multiply(silu(multiply(x, w1, counts)) * multiply(x, w3, counts), w2, counts)
        rows, w1, w2, w3 = (each.bfloat16() for each in (x, w1, w2, w3))  # autocast does not know these kernels
        return multiply(silu(multiply(rows, w1, counts)) * multiply(rows, w3, counts), w2, counts).type_as(x)

    return run


def _as_titan_calls_it(attend: Attend) -> Callable[..., Tensor]:
    def forward(*qkv: Tensor, scale: float | None = None, is_causal: bool = True, **_: Any) -> Tensor:
        q, k, v = ((each.to_local() if isinstance(each, DTensor) else each).transpose(1, 2) for each in qkv)
        # Autocast leaves normalised queries and keys in float32, and does not know these kernels.
        return attend(q.type_as(v), k.type_as(v), v, causal=is_causal, scale=scale).transpose(1, 2)

    return forward


def _llama_rotary(q: Tensor, k: Tensor, freqs_cis: Tensor, positions: Tensor | None = None) -> tuple[Tensor, Tensor]:
    if positions is not None or not torch.compiler.is_compiling():
        return _rotate_llama(q, k, freqs_cis, positions)
    return _rotate(q, freqs_cis), _rotate(k, freqs_cis)


def _deepseek_rotary(x: Tensor, freqs_cis: Tensor, positions: Tensor | None = None) -> Tensor:
    if positions is not None or not torch.compiler.is_compiling():
        return _rotate_deepseek(x, freqs_cis, positions)
    return _rotate(x, freqs_cis)


def _rotate(heads: Tensor, freqs_cis: Tensor) -> Tensor:
    """The compiler has no complex numbers, so TorchTitan's product is cut off from the casts around it."""
    cos, sin = torch.view_as_real(freqs_cis)[None, : heads.shape[1], None].unbind(-1)
    first, second = heads.float().unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([first * cos - second * sin, first * sin + second * cos], -1).flatten(-2).type_as(heads)
