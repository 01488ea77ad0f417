"""Lets a LoRA train a few rows of the embedding and of the output layer, while the tables themselves stay frozen.

A layer's `lora_rows.N` is added to the rows that `lora_tokens.N` lists. A run that starts from another's adapter
keeps that adapter's groups of tokens, and adds a group for any further tokens.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from primus.kernels.fused_loss import RowChanges
from primus.training.patching import replace
from primus.weights.adapter import ROWS, TOKENS

_CHANGES = "row_changes"


def add_rows(embedding: Any, head: Any, groups: Sequence[Sequence[int]], device: torch.device) -> None:
    """Adds trainable rows for the groups of tokens to the embedding and the output layer, before they have values.

    Tied layers share their rows, which the embedding holds.
    """
    if not groups:
        return
    of_embedding, embed = _hold(embedding, groups, device), embedding.forward

    def embed_with_rows(tokens: Tensor) -> Tensor:
        vectors, changes = embed(tokens), of_embedding()
        added = (tokens[..., None] == changes.tokens).to(vectors.dtype) @ changes.values.to(vectors.dtype)
        return vectors + (added * getattr(embedding, "embed_scale", 1)).to(vectors.dtype)

    replace(embedding, "forward", embed_with_rows)
    if head is None:
        return
    of_head, project = of_embedding if head.weight is embedding.weight else _hold(head, groups, device), head.forward

    def project_with_rows(hidden: Tensor) -> Tensor:
        changes = of_head()
        return project(hidden).index_add_(-1, changes.tokens, changes.of_logits(hidden))

    replace(head, "forward", project_with_rows)
    setattr(head, _CHANGES, of_head)


def _hold(layer: nn.Module, groups: Sequence[Sequence[int]], device: torch.device) -> Callable[[], RowChanges]:
    """Gives the layer its trainable rows, and returns a function that reads them.

    The tokens are not a buffer, which allocating the model would wipe. A hook puts them into checkpoints instead.
    """
    width, tokens = layer.get_parameter("weight").shape[1], [torch.tensor(each, device=device) for each in groups]
    rows = nn.ParameterList(torch.empty(len(each), width, dtype=torch.float32, device="meta") for each in groups)
    layer.add_module(ROWS, rows)

    def list_tokens(_: nn.Module, state: dict[str, Tensor], prefix: str, __: Any) -> None:
        state |= {f"{prefix}{TOKENS}.{number}": each for number, each in enumerate(tokens)}

    layer.register_state_dict_post_hook(list_tokens)
    every_token = torch.cat(tokens)
    return lambda: RowChanges(every_token, torch.cat(list(rows)))


def changes_of(head: nn.Module) -> RowChanges | None:
    """Returns what a LoRA adds to an output layer's rows. Under FSDP, call it while that layer is gathered."""
    return getattr(head, _CHANGES, lambda: None)()


def is_of_token_rows(name: str) -> bool:
    return f".{ROWS}." in name or f".{TOKENS}." in name


def saved_groups(adapter: Mapping[str, Tensor]) -> list[list[int]]:
    """Returns the tokens of each group in a saved adapter. All of its layers have the same groups."""
    layer = next(iter(_layers(adapter)), None)
    count = sum(name.startswith(f"{layer}.{TOKENS}.") for name in adapter)
    return [adapter[f"{layer}.{TOKENS}.{number}"].tolist() for number in range(count)]


def saved_changes(adapter: Mapping[str, Tensor]) -> dict[str, RowChanges]:
    """Returns what a saved adapter adds to the rows of each layer, by the layer's name."""

    def joined(layer: str, kind: str) -> Tensor:
        return torch.cat([adapter[name] for name in sorted(adapter) if name.startswith(f"{layer}.{kind}.")])

    return {layer: RowChanges(joined(layer, TOKENS), joined(layer, ROWS)) for layer in _layers(adapter)}


def _layers(adapter: Mapping[str, Tensor]) -> list[str]:
    return [name.removesuffix(f".{TOKENS}.0") for name in adapter if name.endswith(f".{TOKENS}.0")]
