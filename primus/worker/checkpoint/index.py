"""Loads a checkpoint's tensors under any layout. Rank 0 alone reads its index, and sends each rank what it needs.

The index lists every rank's shard of every tensor, so it grows with the job.
"""

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex

from primus.training.lora.quantised_weights import QuantisedWeight
from primus.worker.world import World

Block = tuple[tuple[int, ...], tuple[int, ...]]
"""The offsets and the sizes of one part of a tensor."""


def load_tensors(
    state: Mapping[str, Tensor], checkpoint: Path, world: World, optional: Collection[str] = ()
) -> set[str]:
    """Loads the checkpoint into the tensors of `state`, and returns the names that it found.

    Only the names in `optional` may be missing from the checkpoint.
    """
    needs = world.collect({name: _blocks(tensor) for name, tensor in state.items()})
    whole = _Index(dcp.FileSystemReader(checkpoint).read_metadata()) if needs else None
    excerpt = world.scatter([whole.excerpt(each) for each in needs] if whole else [])
    wanted = {name: each for name, each in state.items() if name in excerpt.state_dict_metadata or name not in optional}
    load = functools.partial(dcp.load, storage_reader=_Reader(checkpoint, excerpt), no_dist=True)
    quantised = {name: each for name, each in wanted.items() if isinstance(each, QuantisedWeight)}
    load({name: each for name, each in wanted.items() if name not in quantised})
    for name, weight in quantised.items():  # its scale needs all of it, so each passes through the host's memory
        load({name: (whole_weight := torch.empty(weight.shape, dtype=weight.dtype))})
        weight.copy_(whole_weight)
    world.barrier()
    return set(wanted)


def _blocks(tensor: Tensor) -> list[Block]:
    if listed := getattr(tensor, "__create_chunk_list__", None):
        return [(tuple(each.offsets), tuple(each.sizes)) for each in listed()]
    return [((0,) * tensor.ndim, tuple(tensor.shape))]


class _Reader(dcp.FileSystemReader):
    """A reader that is given its index, and so does not read the checkpoint's `.metadata`."""

    def __init__(self, checkpoint: Path, index: Metadata) -> None:
        super().__init__(checkpoint)
        self._index = index

    def read_metadata(self, *_: Any, **__: Any) -> Metadata:
        return self._index


class _Index:
    def __init__(self, whole: Metadata) -> None:
        self._whole = whole
        self._tensors: dict[str, Any] = whole.state_dict_metadata
        chunking = functools.cache(_Chunking)  # most tensors are cut into the same blocks as many others
        self._chunkings = {
            name: chunking(tuple((tuple(each.offsets), tuple(each.sizes)) for each in getattr(tensor, "chunks", ())))
            for name, tensor in self._tensors.items()
        }

    def excerpt(self, needs: Mapping[str, Sequence[Block]]) -> Metadata:
        """Returns the part of the index that one rank needs for its blocks of each tensor."""
        chunks = {
            name: [self._tensors[name].chunks[at] for at in self._chunkings[name].covering(blocks)]
            for name, blocks in needs.items()
            if name in self._tensors
        }
        places = (MetadataIndex(name, chunk.offsets) for name, listed in chunks.items() for chunk in listed)
        return Metadata(
            {name: replace(self._tensors[name], chunks=listed) for name, listed in chunks.items()},
            storage_data={place: self._whole.storage_data[place] for place in places},
        )


class _Chunking:
    """The blocks that a tensor was saved in."""

    def __init__(self, saved: tuple[Block, ...]) -> None:
        self._known = {block: [at] for at, block in enumerate(saved)}
        self._starts = np.array([offsets for offsets, _ in saved], ndmin=2)
        self._stops = self._starts + np.array([sizes for _, sizes in saved], ndmin=2)

    def covering(self, blocks: Sequence[Block]) -> list[int]:
        """Returns the numbers of the saved blocks that overlap any of `blocks`."""
        for block in (each for each in blocks if each not in self._known):
            self._known[block] = self._overlapping(*block)
        return sorted({at for block in blocks for at in self._known[block]})

    def _overlapping(self, offsets: tuple[int, ...], sizes: tuple[int, ...]) -> list[int]:
        if self._starts.shape[1] != len(offsets):  # loading will fail, and name the two shapes
            return []
        return np.flatnonzero(((self._starts < np.add(offsets, sizes)) & (self._stops > offsets)).all(1)).tolist()
