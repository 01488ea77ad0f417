"""Builds one block of each kind at the run's shapes, for the start-up checks of FP8 and of compiled code."""

import contextlib
import copy
import functools
from collections.abc import Iterator, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from primus.backends.transformers.adapters import adapt, targeted_layers
from primus.backends.transformers.blocks import blocks_of, compiled_parts, convert_layers, wrap_block
from primus.backends.transformers.documents import Documents, kept_apart
from primus.backends.transformers.experts import routed_experts
from primus.backends.transformers.masks import kind_of_mask
from primus.backends.transformers.model import empty_model
from primus.backends.transformers.weights import allocate
from primus.config.convert import updated
from primus.config.schema import RunConfig
from primus.errors import RunFailure
from primus.families.hugging_face import fewest_layers
from primus.kernels import checks
from primus.kernels.checks import FastPath
from primus.kernels.comparison import first_line
from primus.kernels.packed_attention import example_positions
from primus.training.checkpointing_policies import layer_policies
from primus.training.fp8.history import layer_with_own_scales, with_own_scales
from primus.training.lora.fp8_checks import quantised_layers
from primus.training.tensors import trained_weights

_SMALL = 64
"""The size given to the vocabulary and to an expert's width. Kernel selection checks the experts at full size."""


def fp8_layers(config: RunConfig, device: torch.device) -> Iterator[FastPath]:
    rows = config.train.local_batch_size * config.train.seq_len
    with _setting_up():
        plain = blocks_of(_few_layers(config, device))
    convert_layers(converted := checks.with_same_weights(plain), config)
    if config.lora.rank:
        return quantised_layers(converted, rows)
    return map(layer_with_own_scales, checks.fp8_layers(converted, plain, rows))


def compiled_blocks(config: RunConfig, device: torch.device) -> Iterator[FastPath]:
    with _setting_up():
        calls = list(_calls(config, _few_layers(config, device), device))
    for kind, plain, args, kwargs in calls:
        hidden = args[0] if args else kwargs["hidden_states"]
        run = functools.partial(_run, args, kwargs)
        for policy in (policies := dict.fromkeys(layer_policies(config))):
            convert_layers(part := checks.with_same_weights(plain), config)
            compiled, eager = functools.partial(run, wrap_block(part, config, policy)), functools.partial(run, plain)
            compute = with_own_scales(compiled, part)
            name = f"{kind} ({policy})" if len(policies) > 1 else kind
            yield FastPath(name, compute, eager, [torch.randn_like(hidden)], trained_weights(plain))


@contextlib.contextmanager
def _setting_up() -> Iterator[None]:
    """Skips the start-up check if its small model cannot be built or run.

    An architecture may not take fewer layers, or Primus's attention. The self-check handles such a model.
    """
    try:
        yield
    except (torch.OutOfMemoryError, RunFailure):
        raise
    except Exception as error:
        raise checks.CannotSetUp(first_line(error)) from None


def _few_layers(config: RunConfig, device: torch.device) -> Any:
    sizes = {"model.n_layers": fewest_layers(config.model), "model.vocab_size": _SMALL, "train.lighter_layers": 0}
    if config.model.n_moe_layers:  # with even routing, no rounding error can send a token to other experts
        sizes |= {"model.moe.ffn_dim": _SMALL, "train.even_routing": True}
    model = empty_model(updated(config, sizes))
    adapt(model, config, targeted_layers(model, config))
    for weight in model.parameters():
        weight.data = weight.data.to(getattr(torch, config.precision.dtype))
    allocate(model, device)
    checks.randomise(model)
    return model


def _calls(config: RunConfig, model: Any, device: torch.device) -> Iterator[tuple[str, nn.Module, Any, Any]]:
    """Yields each kind of compiled part with the arguments that the model gives it, such as masks and rotary tables."""
    calls: dict[tuple[Any, ...], tuple[nn.Module, Any, Any]] = {}

    def note(part: nn.Module, args: Any, kwargs: Any) -> None:
        shapes = tuple(weight.shape for weight in part.parameters())
        calls.setdefault((type(part), shapes, kind_of_mask(kwargs.get("attention_mask"))), (part, args, kwargs))

    by_block = ([each] if routed_experts(each) else compiled_parts(each, config) for each in blocks_of(model))
    parts = [part for of_block in by_block for part in of_block]
    hooks = [part.register_forward_pre_hook(note, with_kwargs=True) for part in parts]
    with torch.no_grad():
        tokens = torch.randint(_SMALL, (config.train.local_batch_size, config.train.seq_len), device=device)
        positions = example_positions(len(tokens), config.train.seq_len, device)
        documents = Documents(np.ones(tokens.shape, np.int64), positions if config.isolates_documents else None)
        with kept_apart(model, [], documents) as options:
            model(input_ids=tokens, use_cache=False, **options)
    for hook in hooks:
        hook.remove()
    for number, (part, args, kwargs) in enumerate(calls.values(), 1):
        if args or "hidden_states" in kwargs:
            yield f"a {type(part).__name__}" + (f" of kind {number}" if len(calls) > 1 else ""), part, args, kwargs


def _run(args: Any, kwargs: Any, part: nn.Module, hidden: Tensor) -> Tensor:
    # Gemma 4's blocks leave keys for each other in a dictionary, which must not carry a used graph to the next check.
    kwargs = {name: copy.copy(each) if isinstance(each, MutableMapping) else each for name, each in kwargs.items()}
    output = part(hidden, *args[1:], **kwargs) if args else part(**kwargs | {"hidden_states": hidden})
    return output[0] if isinstance(output, tuple) else output
