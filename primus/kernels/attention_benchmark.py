"""Benchmarks attention kernels at every shape of attention that a model has."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch.utils.checkpoint import checkpoint

from primus.config.schema import RunConfig
from primus.families import tokens_per_sample
from primus.kernels.attention import attention_kernel
from primus.kernels.benchmark import KernelTiming, time_kernels
from primus.kernels.catalog import is_installed, is_traceable
from primus.kernels.comparison import Compute
from primus.kernels.context_parallel import shares_of, uses_ring
from primus.kernels.packed_attention import example_positions, packed_kernel
from primus.plugins import family_of


class AttentionShape(NamedTuple):
    """The sizes of one sample's call of attention, as a rank makes it."""

    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    queries: int
    keys: int

    def __str__(self) -> str:
        size = self.key_size if self.key_size == self.value_size else f"{self.key_size} and {self.value_size}"
        return f"{self.heads} heads of {size} on {self.kv_heads} key-value heads, {self.queries} by {self.keys} tokens"


Shapes = Mapping[AttentionShape, int]
"""The number of layers that have each shape."""


def stated_shape(config: RunConfig) -> AttentionShape:
    """Returns the shape of self-attention that the keys of `model` state."""
    shares, tokens = shares_of(config), tokens_per_sample(config) // (config.parallelism.cp if uses_ring(config) else 1)
    return AttentionShape(shares.heads, shares.kv_heads, *config.model.head_sizes, tokens, tokens)


def time_attention(
    config: RunConfig, names: Sequence[str], shapes: Shapes, device: torch.device
) -> dict[str, KernelTiming]:
    """Times the named kernels. A kernel that fails at any shape is ruled out, and a time is the mean over layers."""
    seconds, failed = dict.fromkeys(names, 0.0), dict[str, KernelTiming]()
    for shape, layers in shapes.items():
        remaining = [name for name in names if name not in failed]
        for name, timing in _time_shape(config, remaining, shape, device).items():
            if timing.seconds is None:
                names_shape = len(shapes) > 1 and is_installed(name)
                failed[name] = KernelTiming(problem=f"{timing.problem} (at {shape})") if names_shape else timing
            else:
                seconds[name] += timing.seconds * layers / sum(shapes.values())
    return {name: failed.get(name, KernelTiming(seconds[name])) for name in names}


def _time_shape(
    config: RunConfig, names: list[str], shape: AttentionShape, device: torch.device
) -> dict[str, KernelTiming]:
    dtype, batch = getattr(torch, config.precision.dtype), config.train.local_batch_size
    batch = 1 if config.parallelism.pp > 1 else batch
    draw = functools.partial(torch.randn, batch, generator=torch.Generator(device), dtype=dtype, device=device)
    inputs = [
        draw(shape.queries, shape.heads, shape.key_size),
        draw(shape.keys, shape.kv_heads, shape.key_size),
        draw(shape.keys, shape.kv_heads, shape.value_size),
    ]

    def load(name: str) -> Compute:
        attend: Compute = functools.partial(attention_kernel(name), causal=family_of(config).is_causal)
        if config.isolates_documents and config.kernels.attention != "flex":
            attend = functools.partial(packed_kernel(name), positions=example_positions(batch, shape.queries, device))
        if config.train.activation_checkpoint not in ("none", "full") and not is_traceable(config, name):
            # No checkpointing policy can keep this kernel's output, so the run would repeat its forward pass too.
            return functools.partial(checkpoint, attend, use_reentrant=False)
        return attend

    return time_kernels(names, load, load("sdpa"), inputs)
