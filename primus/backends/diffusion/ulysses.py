"""Ulysses sequence parallelism: the exchanges that an adapter builds into its transformer."""

import torch
from torch import Tensor
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard


class Ulysses:
    """A rank has a part of the tokens, except in self-attention, where it has all the tokens of a part of the heads.

    A sequence that does not divide is padded, and attention never sees the padding. Every weight's gradient on a rank
    is that of its own tokens, so the ranks' gradients must be summed. The tokens are every tensor's second dimension.
    """

    def __init__(self, mesh: DeviceMesh) -> None:
        self._mesh, self._group, self._size, self._rank = mesh, mesh.get_group(), mesh.size(), mesh.get_local_rank()

    def split(self, whole: Tensor) -> Tensor:
        """Returns this rank's tokens."""
        return self._padded(whole).chunk(self._size, 1)[self._rank]

    def join(self, mine: Tensor, tokens: int) -> Tensor:
        """Gathers all ranks' tokens, of which there were `tokens` before the padding."""
        return DTensor.from_local(mine, self._mesh, [Shard(1)], run_check=False).full_tensor()[:, :tokens]

    def to_heads(self, mine: Tensor, tokens: int) -> Tensor:
        """Turns `[batch, tokens / ranks, heads, dim]` into `[batch, tokens, heads / ranks, dim]`."""
        received = self._exchange(mine.unflatten(2, (self._size, -1)).movedim(2, 0))
        return received.movedim(0, 1).flatten(1, 2)[:, :tokens]

    def to_tokens(self, mine: Tensor) -> Tensor:
        """Undoes `to_heads`."""
        received = self._exchange(self._padded(mine).unflatten(1, (self._size, -1)).movedim(1, 0))
        return received.movedim(0, 2).flatten(2, 3)

    def _exchange(self, parts: Tensor) -> Tensor:
        return all_to_all_single_autograd(parts.contiguous(), None, None, self._group)

    def _padded(self, tensor: Tensor) -> Tensor:
        missing = -tensor.shape[1] % self._size
        return torch.cat([tensor, tensor.new_zeros(len(tensor), missing, *tensor.shape[2:])], 1) if missing else tensor
