"""The tensor type in which Megatron's weights and optimizer state are saved and loaded."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

Blocks = dict[tuple[int, ...], Tensor]
"""Views of live storage, by the index at which each starts in the whole tensor."""


class Pieces(Tensor):
    """A tensor of which a rank holds some blocks, in the form that PyTorch's distributed checkpoints take.

    A DTensor cannot say what the distributed optimizer holds: a flat range that starts and ends anywhere, of a
    parameter in which several weights are interleaved.
    """

    blocks: Blocks
    is_copy: bool
    """Whether other ranks save the same values, cut differently. This rank then loads them, but does not save them."""

    def __new__(cls, shape: tuple[int, ...], blocks: Blocks, is_copy: bool = False) -> "Pieces":
        first = next(iter(blocks.values()))
        pieces = Tensor._make_wrapper_subclass(cls, shape, dtype=first.dtype, device=first.device)
        pieces.blocks, pieces.is_copy = blocks, is_copy
        return pieces

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise TypeError(f"{func} needs a whole tensor, and this rank holds pieces of it.")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Pieces({list(self.shape)}, at {list(self.blocks)})"

    def to(self, *args: Any, **kwargs: Any) -> "Pieces":
        blocks = {start: block.to(*args, **kwargs) for start, block in self.blocks.items()}
        return Pieces(tuple(self.shape), blocks, self.is_copy)

    def regions(self) -> Iterator[tuple[tuple[slice, ...], Tensor]]:
        """Yields each block's slices of the whole tensor, with the block."""
        for start, block in self.blocks.items():
            yield tuple(slice(at, at + size) for at, size in zip(start, block.shape, strict=True)), block

    def fill_from(self, whole: Any) -> None:
        """Fills the blocks from anything that can be sliced as the whole tensor."""
        for region, block in self.regions():
            block.copy_(whole[region])

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        return [ChunkStorageMetadata(torch.Size(start), block.shape) for start, block in self.blocks.items()]

    def __create_write_items__(self, name: str, _: Any) -> list[WriteItem]:
        properties = TensorProperties(dtype=self.dtype)
        return [
            WriteItem(
                MetadataIndex(name, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in ([] if self.is_copy else self.__create_chunk_list__())
        ]

    def __get_tensor_shard__(self, index: MetadataIndex) -> Tensor:
        return self.blocks[tuple(index.offset or ())]
