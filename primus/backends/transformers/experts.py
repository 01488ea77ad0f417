"""Finds the experts in the library's many kinds of MoE layer: the tokens that they get, and their matrices."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from primus.backends.expert_load import ExpertLoad
from primus.backends.tensors import plain_name


def count_tokens(blocks: nn.ModuleList, experts: int, device: torch.device) -> ExpertLoad:
    """Through hooks on what the experts are given, since routers differ in what they return."""
    load = ExpertLoad(len(blocks), experts, device)
    for counts, block in zip(load.counts, blocks, strict=True):
        for path, module in block.named_modules():
            name, kind = path.rpartition(".")[2], type(module).__name__
            if name == "experts" and isinstance(module, nn.ModuleList):
                for count, expert in zip(counts, module, strict=False):
                    expert.register_forward_pre_hook(partial(_count_rows, count))
            elif name == "experts" or (name == "input_linear" and ".self_attention." not in f".{path}"):
                module.register_forward_pre_hook(partial(_count_choices, counts), with_kwargs=True)
            elif kind == "Llama4Router":  # its experts each get every token, most of them scaled to zero
                module.register_forward_hook(partial(_count_scores, counts))
    return load


def _count_rows(count: Tensor, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    count.add_(inputs[0].shape[:-1].numel())


def _count_choices(counts: Tensor, _: nn.Module, inputs: tuple[Any, ...], named: dict[str, Any]) -> None:
    """They come as each token's experts, or as each expert's number of rows."""
    for given in (*inputs, *named.values()):
        if isinstance(given, Tensor) and not given.is_floating_point():
            chosen = given.flatten().long()  # an index past the last is of an expert that computes nothing
            counts.index_add_(0, chosen.clamp(max=len(counts) - 1), (chosen < len(counts)).long())
        elif isinstance(given, list) and len(given) == len(counts):
            counts.add_(torch.tensor(given).to(counts.device, non_blocking=True))


def _count_scores(counts: Tensor, _: nn.Module, __: Any, outputs: tuple[Tensor, ...]) -> None:
    counts.add_((outputs[0] > 0).sum(0))


def gates_and_ups(model: nn.Module) -> set[str]:
    """The names of the weights in which the library has joined two matrices that a model's files keep apart."""
    return {
        f"{plain_name(path)}.gate_up_proj"
        for path, module in model.named_modules()
        if hasattr(module, "gate_up_proj") and not getattr(module, "is_transposed", True)
    }


def separate(joined: set[str], name: str, weight: Tensor) -> Mapping[str, Tensor]:
    if name not in joined:
        return {name: weight}
    return dict(zip((f"{name}.gate", f"{name}.up"), weight.chunk(2, dim=1), strict=True))
