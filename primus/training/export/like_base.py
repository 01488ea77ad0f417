"""Gives a language model's export the same tensors, in the same types, as the files that its run started from."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from primus.config.schema import RunConfig
from primus.config.schema.model import Model
from primus.errors import RunFailure
from primus.training.export.base import NamedTensors
from primus.weights.base_copy import DTYPES, BaseCopy
from primus.weights.description import trained_dtype
from primus.weights.export_options import ExportOptions
from primus.weights.hf_config import EXPERT_BIAS, has_expert_bias
from primus.weights.tensor_names import EMBEDDING, HEAD, ROUTING_BIASES


def with_routing_biases(model: Model, tensors: NamedTensors, base: BaseCopy, options: ExportOptions) -> NamedTensors:
    """Yields the tensors, with each router's bias only if the model's class in transformers has one.

    A bias of zero is left out if the base's files have none.
    """
    biases: dict[str, Tensor] = {}
    for name, tensor in tensors:
        if name.endswith(EXPERT_BIAS):
            biases[name] = tensor
            continue
        if name.endswith("mlp.gate.weight"):  # a checkpoint has no bias for a router that never trained one
            biases.setdefault(name.removesuffix("weight") + EXPERT_BIAS, torch.zeros(len(tensor)))
        yield name, tensor
    if has_expert_bias(model) or options.keep_routing_bias:
        for name, bias in biases.items():
            if name in base.tensors or not base.tensors or bias.any():
                yield name, bias


def with_tied_head(model: Model, tensors: NamedTensors, base_names: Collection[str]) -> NamedTensors:
    """Yields the tensors, and repeats a tied embedding as the output layer if the base's files do so."""
    repeats = model.tie_embeddings and HEAD in base_names
    for name, tensor in tensors:
        if not (repeats and name == HEAD):
            yield name, tensor
        if repeats and name == EMBEDDING:
            yield HEAD, tensor


def like_the_base(
    config: RunConfig,
    trained: NamedTensors,
    base: BaseCopy,
    open_untrained: Callable[[], Mapping[str, Any]],
    options: ExportOptions,
) -> NamedTensors:
    """Yields the trained tensors in their export types, and then the base's tensors that the run never loaded."""
    left, wanted = dict(base.tensors), trained_dtype(config, base, options.dtype)
    usual = base.dtype

    def in_export_type(name: str, tensor: Tensor, wanted: str | None) -> Tensor:
        in_base = DTYPES.get(base.tensors[name][0]) if name in base.tensors else usual
        if not (in_base and tensor.is_floating_point()):
            return tensor.clone(memory_format=torch.contiguous_format)
        is_kept_exact = in_base == "float32" and usual != "float32"
        dtype = getattr(torch, in_base if is_kept_exact else wanted or in_base)
        cast = tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)
        if name.endswith(ROUTING_BIASES) and (wanted or not torch.equal(cast.to(tensor.dtype), tensor)):
            return tensor.to(torch.float32, copy=True)  # small differences in a bias change the routing
        if dtype == torch.float16 and (cast.isinf() & tensor.isfinite()).any():
            raise RunFailure(f"{name} has grown beyond what the base's float16 can hold. Give --dtype bfloat16.")
        return cast

    for name, tensor in trained:
        left.pop(name, None)
        yield name, in_export_type(name, tensor, wanted)
    carried = [name for name in left if base.untrained is None or name in base.untrained]
    if carried and not options.keep_routing_bias:
        files = open_untrained()
        yield from ((name, in_export_type(name, files[name].get_tensor(name), options.dtype)) for name in carried)
