"""Benchmarks attention kernels at every shape of attention that a model has."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from primus.config.schema import RunConfig
from primus.families import tokens_per_sample
from primus.kernels.attention import attention_kernel, causal_kernel
from primus.kernels.attention_band import Band
from primus.kernels.benchmark import KernelTiming, time_kernels
from primus.kernels.catalog import is_installed, is_traceable
from primus.kernels.comparison import Compute
from primus.kernels.context_parallel import shares_of, uses_ring
from primus.kernels.packed_attention import example_positions, packed_kernel
from primus.plugins import backend_of, family_of

_SHORT_WINDOW = 5
"""A window at which a kernel is checked too. In a long one, a key too many would pass for rounding."""
_LOW_CAP = 1.5
"""The cap at which a kernel is checked. Random scores are too small to show that it ignores a model's own."""


class AttentionShape(NamedTuple):
    """The sizes of one sample's call of attention, as a rank makes it."""

    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    queries: int
    keys: int
    window: int = 0
    chunk: int = 0
    has_sinks: bool = False
    cap: float = 0.0

    @property
    def is_plain(self) -> bool:
        return not (self.window or self.chunk or self.has_sinks or self.cap)

    def __str__(self) -> str:
        size = self.key_size if self.key_size == self.value_size else f"{self.key_size} and {self.value_size}"
        extras = {
            f"a window of {self.window}": self.window,
            f"chunks of {self.chunk}": self.chunk,
            "sinks": self.has_sinks,
            f"scores capped at {self.cap:g}": self.cap,
        }
        sizes = f"{self.heads} heads of {size} on {self.kv_heads} key-value heads, {self.queries} by {self.keys} tokens"
        return ", ".join([sizes, *(name for name, is_used in extras.items() if is_used)])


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
        timings = _time_shape(config, remaining, shape, device)
        if shape.window > _SHORT_WINDOW and (passed := [name for name in remaining if not timings[name].problem]):
            short = _time_shape(config, passed, shape._replace(window=_SHORT_WINDOW), device)
            timings |= {name: timing for name, timing in short.items() if timing.problem}
        for name, timing in timings.items():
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
    positions = example_positions(batch, shape.queries, device) if config.isolates_documents else None
    if shape.has_sinks:  # each takes about as much of a softmax as the keys do
        inputs.append(draw(1, shape.heads)[0] + math.log(shape.window or shape.chunk or shape.keys))

    def in_band(name: str, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
        band, cap = Band(positions, shape.window, shape.chunk), _LOW_CAP if shape.cap else 0.0
        return causal_kernel(name)(q, k, v, band, None, None if sinks is None else sinks[0], cap)

    def load(name: str) -> Compute:
        attend: Compute = functools.partial(in_band, name)
        if not backend_of(config).uses_model_classes:
            attend = functools.partial(attention_kernel(name), causal=family_of(config).is_causal)
            attend = attend if positions is None else functools.partial(packed_kernel(name), positions=positions)
        if config.train.activation_checkpoint not in ("none", "full") and not is_traceable(config, name):
            # No checkpointing policy can keep this kernel's output, so the run would repeat its forward pass too.
            return functools.partial(checkpoint, attend, use_reentrant=False)
        return attend

    return time_kernels(names, load, load("sdpa" if shape.is_plain else "blockwise"), inputs)
