"""Loads a checkpoint's tensors under any layout. Rank 0 alone reads its index, and sends each rank what it needs.

The index lists every rank's shard of every tensor, so it grows with the job.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, Metadata, MetadataIndex

from primus.worker.world import World

Block = tuple[tuple[int, ...], tuple[int, ...]]
"""Of a tensor: its offsets and sizes."""


def load_tensors(
    state: Mapping[str, Tensor], checkpoint: Path, world: World, optional: Collection[str] = ()
) -> set[str]:
    """In place. Returns the names that it found, which are all but perhaps some of those in `optional`."""
    wishes = world.collect({name: _blocks(tensor) for name, tensor in state.items()})
    whole = _Index(dcp.FileSystemReader(checkpoint).read_metadata()) if wishes else None
    own = world.deal([whole.excerpt(each) for each in wishes] if whole else [])
    wanted = {name: each for name, each in state.items() if name in own.state_dict_metadata or name not in optional}
    dcp.load(wanted, storage_reader=_Reader(checkpoint, own), no_dist=True)
    world.barrier()
    return set(wanted)


def _blocks(tensor: Tensor) -> list[Block]:
    if listed := getattr(tensor, "__create_chunk_list__", None):
        return [(tuple(each.offsets), tuple(each.sizes)) for each in listed()]
    return [((0,) * tensor.ndim, tuple(tensor.shape))]


class _Reader(dcp.FileSystemReader):
    def __init__(self, checkpoint: Path, index: Metadata) -> None:
        super().__init__(checkpoint)
        self._index = index

    def read_metadata(self, *_: Any, **__: Any) -> Metadata:
        return self._index


class _Index:
    def __init__(self, whole: Metadata) -> None:
        self._whole = whole
        self._tensors: dict[str, Any] = whole.state_dict_metadata
        self._saved = {name: _Saved(getattr(each, "chunks", [])) for name, each in self._tensors.items()}

    def excerpt(self, wishes: Mapping[str, Sequence[Block]]) -> Metadata:
        chunks = {name: self._saved[name].covering(wishes[name]) for name in wishes if name in self._saved}
        places = (MetadataIndex(name, chunk.offsets) for name, own in chunks.items() for chunk in own)
        return Metadata(
            {name: replace(self._tensors[name], chunks=own) for name, own in chunks.items()},
            storage_data={place: self._whole.storage_data[place] for place in places},
        )


class _Saved:
    """One tensor's chunks."""

    def __init__(self, chunks: list[ChunkStorageMetadata]) -> None:
        self._chunks = chunks
        self._numbers = {(tuple(each.offsets), tuple(each.sizes)): at for at, each in enumerate(chunks)}

    def covering(self, blocks: Sequence[Block]) -> list[ChunkStorageMetadata]:
        numbers = set[int]()
        for block in blocks:
            numbers.update([self._numbers[block]] if block in self._numbers else self._overlapping(block))
        return [self._chunks[at] for at in sorted(numbers)]

    def _overlapping(self, block: Block) -> list[int]:
        (starts, stops), (offsets, sizes) = self._bounds, block
        if starts.shape[1] != len(offsets):  # loading it will name the two shapes
            return []
        return np.flatnonzero(((starts < np.add(offsets, sizes)) & (stops > offsets)).all(1)).tolist()

    @cached_property
    def _bounds(self) -> tuple[Any, Any]:
        starts = np.array([each.offsets for each in self._chunks], ndmin=2)
        return starts, starts + np.array([each.sizes for each in self._chunks], ndmin=2)
