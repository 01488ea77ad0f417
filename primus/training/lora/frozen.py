"""The linear layers that a LoRA runs on: frozen, with or without an adapter, and in FP8 if the run is."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch._dynamo.config
from torch import Tensor, nn

from primus.config.schema import RunConfig
from primus.families.adapter_sizes import holds_frozen_experts_whole, holds_frozen_whole
from primus.kernels.fused import fp8_types
from primus.kernels.fused.formats import GEMM_MULTIPLE
from primus.training.lora.experts import quantise_experts
from primus.training.lora.products import Format, Frozen, project
from primus.training.lora.quantised_weights import QuantisedWeight, quantise
from primus.training.patching import replace
from primus.training.tensors import copy_slice, gathered

_READ_ONE_INPUT = (
    ("wq", "wk", "wv", "wq_a", "wkv_a"),
    ("w1", "w3"),
    ("q_proj", "k_proj", "v_proj", "q_a_proj", "kv_a_proj_with_mqa"),
    ("gate_proj", "up_proj"),
)
"""The names of sibling layers that usually get the same input. Each call checks that they do."""


class FrozenLinear(nn.Module):
    """A frozen linear layer or `Conv1D`, and its adapter if it has one. Its weights have the names that peft saves."""

    fp8: Format | None = None
    siblings: "_Siblings | None"
    bias: nn.Parameter | None
    lora_A: nn.Linear | None
    lora_B: nn.Linear | None

    def __init__(self, layer: Any, lora_scale: float) -> None:
        """Takes over the weights of a layer, which peft may have wrapped."""
        super().__init__()
        base = getattr(layer, "base_layer", layer)
        self.is_transposed = type(base).__name__ == "Conv1D"
        self.out_features, self.in_features = base.weight.shape[:: -1 if self.is_transposed else 1]
        self._hold(base.weight)
        self.register_parameter("bias", base.bias)
        self.lora_A, self.lora_B = (None, None) if base is layer else (layer.lora_A.default, layer.lora_B.default)
        self.lora_scale, self.siblings, self.place = lora_scale, None, 0

    def _hold(self, weight: nn.Parameter) -> None:
        self.weight = weight

    def operands(self) -> Frozen:
        return Frozen(self.weight.T if self.is_transposed else self.weight, None, self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return _outputs([self], x)[0] if self.siblings is None else self.siblings.output(self.place, x)


class QuantisedLinear(FrozenLinear):
    """A frozen layer whose weight is cast to FP8 once, as it is loaded.

    The parameter `packed` holds the FP8 bytes under the type that the run computes in, so that FSDP shards and gathers
    them like any frozen weight, and casts nothing. `state_dict` has a stand-in for the weight in its place.
    """

    fp8: Format

    def __init__(self, layer: Any, lora_scale: float, fp8: Format) -> None:
        self.fp8 = fp8
        super().__init__(layer, lora_scale)
        self.register_state_dict_post_hook(_list_weight)

    def _hold(self, weight: nn.Parameter) -> None:
        packed = weight.new_empty(self.out_features, self.in_features // weight.itemsize)
        self.packed, self.scale = nn.Parameter(packed, requires_grad=False), torch.ones((), device="meta")
        if not weight.is_meta:
            self.load(weight)

    @torch.no_grad()
    def load(self, whole: Tensor) -> None:
        """Quantises the whole weight, and keeps this rank's rows, so that no scale depends on the layout."""
        whole = (whole.T if self.is_transposed else whole).to(self.packed.device, self.packed.dtype)
        values, self.scale = quantise(whole, self.fp8.values, by_row=self.fp8.by_row)
        copy_slice(self.packed, values.view(self.packed.dtype))

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.out_features, self.in_features)[:: -1 if self.is_transposed else 1]

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """Returns the weight as FP8 has rounded it, for code that reads it. Under FSDP, all ranks ask together."""
        values = gathered(self.packed.detach()).view(self.fp8.values)
        restored = (values.float() * self.scale).to(self.packed.dtype)
        return restored.T.contiguous() if self.is_transposed else restored

    def operands(self) -> Frozen:
        return Frozen(self.packed.view(self.fp8.values), self.scale, self.bias)


def _list_weight(layer: Any, state: dict[str, Tensor], prefix: str, _: Any) -> None:
    del state[f"{prefix}packed"]
    state[f"{prefix}weight"] = QuantisedWeight(layer)


class _Siblings:
    """Layers that read one input. The first that is called computes all their outputs, and the others collect them."""

    def __init__(self, layers: Sequence[FrozenLinear]) -> None:
        self._layers = tuple(layers)
        self._waiting: dict[int, tuple[Tensor, Tensor]] = {}
        """The input and the output of each layer that is still to be called, by its place."""

    def output(self, place: int, x: Tensor) -> Tensor:
        if place in self._waiting:
            read, output = self._waiting.pop(place)
            return output if read is x else _outputs([self._layers[place]], x)[0]
        outputs = _outputs(self._layers, x)
        for other, output in enumerate(outputs):
            if other != place:
                self._waiting[other] = x, output
        return outputs[place]


def _outputs(layers: Sequence[Any], x: Tensor) -> list[Tensor]:
    first, down, ups = layers[0], None, []
    if first.lora_A is not None:
        downs, ups = [each.lora_A.weight for each in layers], [each.lora_B.weight.to(x.dtype) for each in layers]
        down = torch.cat(downs) if len(downs) > 1 else downs[0]
        down = (down if first.lora_scale == 1 else down * first.lora_scale).to(x.dtype)
    return project(x, [each.operands() for each in layers], first.fp8, down, ups)


def fp8_format(config: RunConfig) -> Format | None:
    """Returns the format of the run's quantised layers, which has the types of full training in that precision."""
    if not config.precision.scaling:
        return None
    (e4m3, e5m2), by_row = fp8_types(None if config.on_cpu else config.hw.arch), config.precision.scaling == "rowwise"
    return Format(e4m3, e4m3 if by_row else e5m2, by_row)


def freeze_layers(root: nn.Module, config: RunConfig, is_dense: Callable[[Any, str], bool]) -> None:
    """Replaces the layers that have peft's adapters, and in an FP8 run those for which `is_dense(layer, name)` holds.

    A layer is quantised if FP8 takes its sizes, and no other layer has its weight. The weights need no values yet.
    """
    fp8, names = fp8_format(config), Counter(each for _, each in root.named_parameters(remove_duplicate=False))
    for path, owner in [each for each in root.named_modules() if not _is_in_adapted_layer(*each)]:
        for name, layer in list(owner.named_children()):
            base: Any = getattr(layer, "base_layer", layer)
            is_wanted = fp8 and is_dense(base, f"{path}.{name}".lstrip(".")) and names[base.weight] == 1
            if fp8 and is_wanted and not any(size % GEMM_MULTIPLE for size in base.weight.shape):
                owner.add_module(name, QuantisedLinear(layer, config.lora.scale, fp8))
            elif base is not layer:
                owner.add_module(name, FrozenLinear(layer, config.lora.scale))
        _share_inputs(owner)
    # Siblings hand over their outputs within a checkpoint. Nothing is left over for a recomputation to repeat.
    replace(torch._dynamo.config, "skip_fwd_side_effects_in_bwd_under_checkpoint", True)


def _is_in_adapted_layer(path: str, module: nn.Module) -> bool:
    return hasattr(module, "base_layer") or "lora_" in path


def _share_inputs(owner: nn.Module) -> None:
    alike = defaultdict(list)
    for names in _READ_ONE_INPUT:
        for layer in (getattr(owner, name, None) for name in names):
            if isinstance(layer, FrozenLinear):
                alike[names, layer.fp8, layer.in_features, layer.lora_A is None].append(layer)
    for layers in (each for each in alike.values() if len(each) > 1):
        siblings = _Siblings(layers)
        for place, layer in enumerate(layers):
            layer.siblings, layer.place = siblings, place


def freeze_experts(modules: Iterable[Any], config: RunConfig) -> None:
    """Marks the modules that hold a LoRA's frozen routed experts, and in an FP8 run quantises their weights."""
    for experts in modules:
        experts.has_frozen_experts = True
        if config.precision.scaling and config.precision.experts:
            quantise_experts(experts)


def held_whole(model: nn.Module, config: RunConfig) -> set[nn.Parameter]:
    """Returns the weights that FSDP is to leave alone: a LoRA's frozen ones, if it has the room.

    Routed experts need no more room if expert parallelism has already divided them among all the ranks.
    """
    if not (config.lora.rank and holds_frozen_experts_whole(config)):
        return set()
    experts = (each for each in model.modules() if hasattr(each, "has_frozen_experts"))
    holders = [model] if holds_frozen_whole(config) else experts
    return {weight for module in holders for weight in module.parameters() if not weight.requires_grad}
