"""One forward pass of a whole model without its weights, which shows what its code really calls."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from primus.backends.transformers.model import empty_model
from primus.config.convert import updated
from primus.config.schema import RunConfig

_TOKENS_ON_A_CPU, _TOKENS_ON_A_GPU = 16, 1024
"""Triton tunes a kernel on its first call and keeps that tuning for the run, so on a GPU the sample is not tiny."""


def model_to_probe(config: RunConfig, *, unmodified: bool = False) -> Any:
    """Returns the run's model at its full depth and width, with the kernels that take any shape."""
    plain = updated(config, {"kernels.attention": "sdpa", "kernels.grouped_mm": "loop"})
    return empty_model(plain, unmodified=unmodified)


def probe(model: Any, config: RunConfig, device: torch.device) -> Tensor:
    """Returns the logits, with an autograd graph that can be read but not run: it has none of its saved tensors."""
    length = min(config.train.seq_len, _TOKENS_ON_A_CPU if config.on_cpu else _TOKENS_ON_A_GPU)
    tokens = torch.zeros(1, length, dtype=torch.long, device=device)
    with _zeros_for_weights(model, getattr(torch, config.precision.dtype), device), _saving_nothing():
        return model(input_ids=tokens, use_cache=False, return_dict=True).logits


def _saving_nothing() -> saved_tensors_hooks:
    return saved_tensors_hooks(lambda _: None, lambda nothing: nothing)


@contextlib.contextmanager
def _zeros_for_weights(model: nn.Module, dtype: torch.dtype, device: torch.device) -> Iterator[None]:
    """Gives the model zeros as weights. Weights of one shape share memory, so all blocks cost as much as one."""
    zeros = functools.cache(lambda shape, own: torch.zeros(shape, dtype=own, device=device))
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            values = zeros(weight.shape, dtype if weight.is_floating_point() else weight.dtype)
            setattr(module, name, nn.Parameter(values, weight.requires_grad))
    model.to(device)  # this moves the buffers
    try:
        yield
    finally:
        for weight in model.parameters():  # a rank collects no garbage as it starts, and a model may be in a cycle
            weight.data = weight.new_empty(0)
