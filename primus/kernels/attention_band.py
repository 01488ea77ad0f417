"""The causal masks that Primus's kernels need not be given as tensors, and the bounds of a batch's documents."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_REMEMBERED = 64
"""How many batches' document bounds are cached. It covers the microbatches that a pipeline has in flight."""


@dataclass(frozen=True, eq=False)
class Band:
    """A causal mask under which each query sees an unbroken run of keys that ends with its own.

    Nothing in it changes its shape from batch to batch, so a compiled block serves any number of documents.
    """

    positions: Tensor | None = None
    """Each token's position in its document, as `[batch, tokens]`. It is None if each sample is one document."""
    window: int = 0
    """The most keys that a query sees, its own among them, or 0 for no limit."""
    chunk: int = 0
    """The length of the pieces that each document is cut into, which do not see each other, or 0 for none."""

    def __getitem__(self, slices: tuple[slice, ...]) -> "Band":
        """Returns the band, for slices that would take all of a mask. Gemma 4 slices its masks so in training."""
        if not isinstance(slices, tuple) or any(each not in (slice(None), slice(0, None)) for each in slices):
            raise TypeError("A band has no parts")
        return self

    def within(self, tokens: int) -> "Band":
        """Returns the same mask without the limits that samples of this length cannot reach."""
        window, chunk = (size if size < tokens else 0 for size in (self.window, self.chunk))
        return dataclasses.replace(self, window=window, chunk=chunk)

    def first_keys(self, batch: int, tokens: int, device: torch.device) -> Tensor:
        """Returns the index of the first key that each query sees, as `[batch, tokens]`."""
        places = torch.arange(tokens, device=device).expand(batch, tokens)
        earlier = places if self.positions is None else self.positions
        earlier = earlier % self.chunk if self.chunk else earlier
        return places - (earlier.clamp(max=self.window - 1) if self.window else earlier)

    def written_out(self, batch: int, tokens: int, device: torch.device) -> Tensor:
        """Returns whether each query sees each key, as `[batch, 1, tokens, tokens]`."""
        places = torch.arange(tokens, device=device)
        return (places >= self.first_keys(batch, tokens, device)[:, None, :, None]) & (places <= places[:, None])


@dataclass(frozen=True)
class Bounds:
    """The bounds of the documents in a batch, whose samples are laid end to end. The host knows them."""

    lengths: tuple[int, ...]
    device: torch.device

    @functools.cached_property
    def offsets(self) -> Tensor:
        """Returns where each document begins, and where the last one ends."""
        return without_waiting(np.cumsum((0, *self.lengths), dtype=np.int32), self.device)

    def slices(self) -> Iterator[slice]:
        return itertools.starmap(slice, itertools.pairwise(itertools.accumulate(self.lengths, initial=0)))

    def places(self) -> tuple[Tensor, Tensor]:
        """Returns each token's document, and its place within that document."""
        tokens = torch.arange(sum(self.lengths), device=self.device)
        numbers = torch.bucketize(tokens, self.offsets[1:], right=True)
        return numbers, tokens - self.offsets[numbers]


_known: dict[tuple[int, ...], tuple[Tensor, tuple[int, ...]]] = {}
"""The documents' lengths by the address of their positions, which are held so that no other tensor takes it."""


def announce(positions: Tensor, on_host: NDArray[np.int64]) -> None:
    """Notes the values of a batch's positions, so that `bounds_of` need not wait for the device to learn them."""
    starts = np.flatnonzero(on_host == 0)
    _known[_address(positions)] = positions, tuple(np.diff(starts, append=on_host.size).tolist())
    if len(_known) > _REMEMBERED:
        del _known[next(iter(_known))]


def bounds_of(positions: Tensor, chunk: int = 0) -> Bounds:
    """Returns the bounds of a batch's documents, or of their chunks. It waits once for unannounced positions."""
    if _address(positions) not in _known:
        announce(positions, np.array(positions.tolist()))
    return bounds_from(_known[_address(positions)][1], chunk, positions.device)


@functools.lru_cache(maxsize=2 * _REMEMBERED)
def bounds_from(lengths: tuple[int, ...], chunk: int, device: torch.device) -> Bounds:
    """Returns the bounds of documents of these lengths, or of their chunks. All layers get the same object."""
    if chunk:
        lengths = tuple(min(chunk, length - start) for length in lengths for start in range(0, length, chunk))
    return Bounds(lengths, device)


def without_waiting(values: NDArray[np.integer], device: torch.device) -> Tensor:
    """Copies indices to the device from pinned memory, as a tensor that autograd may save in any later step."""
    with torch.inference_mode(False):
        tensor = torch.from_numpy(values)
        return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def _address(positions: Tensor) -> tuple[int, ...]:
    return positions.data_ptr(), positions.numel(), positions._version
