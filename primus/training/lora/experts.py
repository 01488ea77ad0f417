"""Gives a module of routed experts a LoRA's adapters, and holds its frozen weights in FP8."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from primus.config.schema.training import Lora
from primus.kernels.expert_projection import HELD_IN, restored
from primus.training.expert_weights import EXPERT_DOWN, EXPERT_UP, JOINED, SCALE, is_transposed, matrices_of
from primus.training.lora.quantised_weights import QuantisedWeight, quantise
from primus.training.tensors import gathered, shard_and_region

_ROW_MULTIPLE = 16
"""The multiple of inputs and outputs that FP8 asks of dense layers too."""


def add_expert_adapters(experts: Any, lora: Lora) -> None:
    """Adds an adapter for each expert to each of the module's projections. They get no values yet."""
    sizes: dict[str, tuple[int, int]] = {}
    for name, weight in matrices_of(experts).items():
        count, outputs, inputs = (weight.mT if is_transposed(experts) else weight).shape
        adapter, half = JOINED.get(name, (name, None))
        sizes[adapter] = outputs * (1 if half is None else 2), inputs
    for adapter, (outputs, inputs) in sizes.items():
        for prefix, shape in ((EXPERT_DOWN, (lora.rank, inputs)), (EXPERT_UP, (outputs, lora.rank))):
            experts.register_parameter(prefix + adapter, nn.Parameter(weight.new_zeros(count, *shape)))
    experts.lora_scale = lora.scale


def quantise_experts(experts: Any) -> None:
    """Makes the module hold its weights in FP8, if their sizes allow that. The weights need no values yet.

    Each weight keeps its name, and holds the FP8 bytes under the type that the run computes in, as a dense layer's
    `packed` does. `state_dict` has a stand-in in its place.
    """
    weights = matrices_of(experts)
    if any(size % _ROW_MULTIPLE for each in weights.values() for size in each.shape[1:]):
        return
    for name, weight in weights.items():
        count, outputs, inputs = (weight.mT if is_transposed(experts) else weight).shape
        for own, columns in ((name, inputs // weight.itemsize), (SCALE + name, 1)):
            setattr(experts, own, nn.Parameter(weight.new_empty(count, outputs, columns), requires_grad=False))
        if not weight.is_meta:
            _QuantisedProjection(experts, name).load(weight)
    experts.register_state_dict_post_hook(_list_weights)


def quantised_names(experts: nn.Module) -> list[str]:
    """Returns the names of a module's projections that are held in FP8."""
    return [name.removeprefix(SCALE) for name, _ in experts.named_parameters(recurse=False) if name.startswith(SCALE)]


def _list_weights(experts: Any, state: dict[str, Tensor], prefix: str, _: Any) -> None:
    for name in quantised_names(experts):
        del state[prefix + SCALE + name]
        state[prefix + name] = QuantisedWeight(_QuantisedProjection(experts, name))


class _QuantisedProjection:
    """One projection of all the experts of a layer, with a scale for each row of each expert."""

    def __init__(self, experts: nn.Module, name: str) -> None:
        self.packed, self._scale = getattr(experts, name), getattr(experts, SCALE + name)
        self._is_transposed = is_transposed(experts)
        count, outputs, columns = self.packed.shape
        self.shape = (count, *(outputs, columns * self.packed.itemsize)[:: -1 if self._is_transposed else 1])

    def load(self, whole: Tensor) -> None:
        self.load_experts(whole.__getitem__)

    @torch.no_grad()
    def load_experts(self, read_expert: Callable[[int], Tensor]) -> None:
        """Quantises one expert at a time, and reads only those of which this rank keeps a part."""
        shards = [shard_and_region(each) for each in self._parameters()]
        held = [range(region[0].start, region[0].stop) if local.numel() else range(0) for local, region in shards]
        for number in sorted({*held[0], *held[1]}):
            weight = read_expert(number).to(self.packed.device, self.packed.dtype)
            in_fp8, scale = quantise(weight.T if self._is_transposed else weight, HELD_IN, by_row=True)
            for values, (local, region), own in zip((in_fp8.view(weight.dtype), scale), shards, held, strict=True):
                if number in own:
                    local[number - own.start].copy_(values[region[1:]])

    @property
    def weight(self) -> Tensor:
        """Returns the weights as FP8 has rounded them. If they are sharded, all ranks ask together."""
        packed, scale = (gathered(each.detach()) for each in self._parameters())
        return restored(packed, scale, packed.dtype, transposed=self._is_transposed)

    def _parameters(self) -> tuple[Tensor, Tensor]:
        return self.packed, self._scale
