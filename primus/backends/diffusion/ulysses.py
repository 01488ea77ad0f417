"""Ulysses sequence parallelism: a rank has a part of the tokens, except in self-attention, where it has all the
tokens of a part of the heads. A sequence that does not divide is padded, and attention never sees the padding.

Every weight's gradient on a rank is that of its own tokens, so the ranks' gradients must be summed.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from primus.config.video import tokens_in


class Ulysses:
    def __init__(self, mesh: DeviceMesh) -> None:
        self._mesh, self._group, self._size, self._rank = mesh, mesh.get_group(), mesh.size(), mesh.get_local_rank()
        self._tokens = 0

    def attach(self, transformer: Any) -> None:
        transformer.register_forward_pre_hook(self._split_timesteps, with_kwargs=True)
        transformer.patch_embedding.register_forward_hook(self._split_patches)
        transformer.proj_out.register_forward_hook(self._join)

    def to_heads(self, mine: Tensor, tokens: int) -> Tensor:
        """`[batch, tokens / size, heads, dim]` to `[batch, tokens, heads / size, dim]`."""
        received = self._exchange(mine.unflatten(2, (self._size, -1)).movedim(2, 0))
        return received.movedim(0, 1).flatten(1, 2)[:, :tokens]

    def to_tokens(self, mine: Tensor) -> Tensor:
        received = self._exchange(self._padded(mine).unflatten(1, (self._size, -1)).movedim(1, 0))
        return received.movedim(0, 2).flatten(2, 3)

    def _exchange(self, parts: Tensor) -> Tensor:
        return all_to_all_single_autograd(parts.contiguous(), None, None, self._group)

    def _padded(self, tensor: Tensor) -> Tensor:
        missing = -tensor.shape[1] % self._size
        return torch.cat([tensor, tensor.new_zeros(len(tensor), missing, *tensor.shape[2:])], 1) if missing else tensor

    def _own(self, tensor: Tensor) -> Tensor:
        return self._padded(tensor).chunk(self._size, 1)[self._rank]

    def _split_timesteps(self, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        self._tokens, timestep = tokens_in(kwargs["hidden_states"].shape), kwargs["timestep"]
        return args, kwargs | {"timestep": self._own(timestep) if timestep.ndim == 2 else timestep}

    def _split_patches(self, _: nn.Module, __: Any, patches: Tensor) -> Tensor:
        return self._own(patches.flatten(2).transpose(1, 2)).transpose(1, 2)

    def _join(self, _: nn.Module, __: Any, mine: Tensor) -> Tensor:
        return DTensor.from_local(mine, self._mesh, [Shard(1)], run_check=False).full_tensor()[:, : self._tokens]
