"""Compiles a model's blocks: each as a whole, unless its experts are spread over ranks."""

from typing import Any

import torch
from torch import Tensor
from torchtitan.config import JobConfig
from torchtitan.models.moe import moe as titan_moe

from primus.backends.torchtitan.description import TURBO_MXFP8
from primus.backends.torchtitan.kernels import chosen, run_experts
from primus.config.schema import RunConfig
from primus.kernels.catalog import is_traceable


def compile_blocks(model: Any, config: RunConfig, job: JobConfig) -> None:
    backend, layout = job.compile.backend, config.parallelism
    one_graph = is_traceable(chosen(config, "attention")) and TURBO_MXFP8 not in job.model.converters
    spreads_experts = config.model.n_moe_layers and layout.ep * layout.tp > 1
    for name, block in model.layers.named_children():
        # Inside the checkpoint, since a graph that breaks within one is not compiled at all.
        inner, has_experts = getattr(block, "_checkpoint_wrapped_module", block), getattr(block, "moe_enabled", False)
        if has_experts and spreads_experts:
            _compile_around_the_exchange(inner, backend)
        elif has_experts or not one_graph:
            inner.forward = torch.compile(inner.forward, backend=backend)
        else:
            model.layers.register_module(name, torch.compile(block, backend=backend, fullgraph=True))
    if spreads_experts:
        _compile_experts(config, backend)
    if layout.tp > 1 and getattr(model, "tok_embeddings", None) is not None:
        model.tok_embeddings.register_forward_hook(_wait_for_collective)


def _wait_for_collective(_: object, __: object, output: Tensor) -> Tensor:
    """Compiled code that is given an unfinished collective's result returns a gradient that DTensor cannot take."""
    return output.clone()


def _compile_around_the_exchange(block: Any, backend: str) -> None:
    """No compiled frame may enclose the exchange of tokens or FSDP's hooks on the experts, even with a graph break.

    AMD got NaN gradients from that on MI300X (AMD-AGI/Primus, pull request 962).
    """
    for name in ("attention_norm", "attention", "ffn_norm"):
        block.register_module(name, torch.compile(getattr(block, name), backend=backend))
    block.moe.route = torch.compile(block.moe.route, backend=backend)
    block.moe.combine = torch.compile(block.moe.combine, backend=backend)


def _compile_experts(config: RunConfig, backend: str) -> None:
    compiled = torch.compile(run_experts(config), backend=backend)

    def run(w1: Tensor, w2: Tensor, w3: Tensor, x: Tensor, counts: Tensor) -> Tensor:
        if config.parallelism.ep > 1:
            torch._dynamo.mark_dynamic(x, 0)  # each step brings another number of tokens
        return compiled(w1, w2, w3, x, counts)

    titan_moe._run_experts_for_loop = titan_moe._run_experts_grouped_mm = run
