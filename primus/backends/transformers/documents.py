"""Gives each document of a packed or padded sample the masks and the rotary table that it would have alone."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from primus.backends.transformers.bounds import BOUNDS
from primus.backends.transformers.masks import masks_within_documents
from primus.data.batches import Batch
from primus.kernels.attention_band import announce
from primus.training.expert_load import without_padding
from primus.training.patching import replaced
from primus.training.step import to_device


@dataclass(frozen=True)
class Documents:
    """Where a batch's documents lie. The arrays are `[samples, tokens]`."""

    lengths: NDArray[np.int64]
    """The length of each token's document, and 0 for padding."""
    positions: Tensor | None = None
    """Each token's position in its document. It is None unless a sample may hold several documents."""
    offsets: Tensor | None = None
    """Where each document begins if the samples are laid end to end, and where the last one ends."""

    @classmethod
    def of(cls, batch: Batch, device: torch.device) -> "Documents":
        is_token = without_padding(batch)
        if batch.positions is None:
            return cls(is_token * is_token.sum(1, keepdims=True))
        numbers = np.cumsum(batch.positions == 0).reshape(is_token.shape)
        lengths = np.bincount(numbers[is_token], minlength=numbers.max() + 1)
        offsets = np.append(np.flatnonzero(batch.positions == 0), numbers.size).astype(np.int32)
        announce(positions := to_device(batch.positions, device), batch.positions)
        return cls(is_token * lengths[numbers], positions, to_device(offsets, device))

    def in_one_row(self) -> "Documents":
        return Documents(self.lengths.reshape(1, -1), None if self.positions is None else self.positions.view(1, -1))


@contextlib.contextmanager
def kept_apart(model: Any, rotary: Sequence[Any], documents: Documents) -> Iterator[dict[str, Any]]:
    """Encloses a forward pass, and yields the keyword arguments for it. `rotary` is from `varying_embeddings`.

    Masks and rotary tables are made outside the blocks, so a block that is recomputed later needs none of this.
    """
    with masks_within_documents(model, documents.positions), rotary_tables_by_length(rotary, documents.lengths):
        names = ["position_ids", BOUNDS] if hasattr(model, BOUNDS) else ["position_ids"]
        yield {} if documents.positions is None else dict.fromkeys(names, documents.positions)


@contextlib.contextmanager
def rotary_tables_by_length(rotary: Sequence[Any], lengths: NDArray[np.int64]) -> Iterator[None]:
    """Gives each document, within the block, the rotary table of its own length.

    LongRoPE and dynamic scaling would choose one table for a whole batch, by the largest position in it.
    """
    with contextlib.ExitStack() as undo:
        for module in rotary:
            undo.enter_context(replaced(module, forward=partial(_tables, module, module.forward, lengths)))
        yield


def changes_table_after(rotary: Sequence[Any]) -> set[int]:
    """Returns the lengths past which LongRoPE switches to another table, which makes a key-value cache stale."""
    limits = (_scaling(module, kind) for module in rotary for kind in _rope_types(module))
    return {limit for rope_type, limit in limits if rope_type == "longrope"}


def varying_embeddings(model: nn.Module) -> list[Any]:
    """Returns the rotary embeddings whose table depends on a sample's length."""
    found = (each for each in model.modules() if "rope_type" in vars(each))
    return [each for each in found if {"longrope", "dynamic"} & set(_rope_types(each).values())]


def forget_lengths(module: Any) -> None:
    """Resets a dynamic rotary table, which would otherwise stay scaled for the longest sample that it has seen."""
    for layer_type in (name for name, kind in _rope_types(module).items() if kind == "dynamic"):
        prefix = f"{layer_type}_" if layer_type else ""
        setattr(module, f"{prefix}inv_freq", getattr(module, f"{prefix}original_inv_freq"))
        setattr(module, f"{prefix}max_seq_len_cached", module.original_max_seq_len)


def _rope_types(module: Any) -> dict[str | None, str]:
    return module.rope_type if isinstance(module.rope_type, dict) else {None: module.rope_type}


def _scaling(module: Any, layer_type: str | None) -> tuple[str, int]:
    """Returns the kind of scaling, and the most tokens that leave its table as it is."""
    types, fields = _rope_types(module), module.config.rope_parameters
    if (rope_type := types.get(layer_type) or types[None]) == "longrope":
        return rope_type, fields.get(layer_type, fields)["original_max_position_embeddings"]
    return rope_type, module.config.max_position_embeddings


def _tables(
    module: Any,
    stock: Callable[..., Any],
    lengths: NDArray[np.int64],
    x: Tensor,
    position_ids: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Calls the embedding once for each table that some document needs, and gives each token its document's table."""
    rope_type, limit = _scaling(module, next(iter(args), kwargs.get("layer_type")))
    is_long = lengths > limit
    groups = [(lengths > 0) & ~is_long]
    groups += [lengths == length for length in np.unique(lengths[is_long])] if rope_type == "dynamic" else [is_long]
    tables = None
    for group in [each for each in groups if each.any()] or groups[:1]:
        is_own = to_device(group, position_ids.device)
        forget_lengths(module)
        own = stock(x, position_ids * is_own, *args, **kwargs)
        tables = own if tables is None else tree_map(partial(torch.where, is_own[..., None]), own, tables)
    return tables
