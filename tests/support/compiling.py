"""For tests of operators inside compiled and checkpointed code."""

import functools

import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from primus.kernels.comparison import relative_error


def one_graph(function, device, **options):
    """Compiles the function as one graph. Only a GPU gets Inductor, which checks strides but is too slow on a CPU."""
    return torch.compile(function, fullgraph=True, backend="aot_eager" if device == "cpu" else "inductor", **options)


def keeping(ops, function):
    """Wraps the function in selective activation checkpointing that keeps the outputs of `ops`."""
    policy = functools.partial(create_selective_checkpoint_contexts, list(ops))
    return lambda *inputs: checkpoint(function, *inputs, use_reentrant=False, context_fn=policy)


def worst_error(got, wanted):
    errors = [relative_error(one.float(), other.float()) for one, other in zip(got, wanted, strict=True)]
    return torch.tensor(errors).max().item()  # unlike Python's, this maximum keeps a NaN
