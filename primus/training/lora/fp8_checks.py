"""What a run checks and reports of a LoRA's quantised layers as it starts."""

import functools
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import linear

from primus.config.schema import RunConfig
from primus.errors import RunFailure
from primus.kernels.checks import FastPath
from primus.kernels.comparison import powers_of_two
from primus.training.expert_weights import SCALE
from primus.training.lora.experts import quantised_names
from primus.training.lora.frozen import FrozenLinear, QuantisedLinear
from primus.training.lora.quantised_weights import QuantisedWeight
from primus.training.tensors import is_adapter, trained_weights


def quantised_layers(model: nn.Module, rows: int) -> Iterator[FastPath]:
    """Yields one quantised layer of each kind. It overwrites their weights with values that FP8 holds."""
    kinds = set()
    for name, layer in model.named_modules():
        if not isinstance(layer, QuantisedLinear):
            continue
        if (kind := (layer.packed.shape, layer.bias is None, layer.lora_A is None)) in kinds:
            continue
        kinds.add(kind)
        # The weight's product and the adapter's are about as large, so that neither hides an error in the other.
        weight = powers_of_two(layer.packed.new_empty(layer.out_features, layer.in_features))
        weight /= 2 ** (layer.in_features.bit_length() // 2 - 1)
        layer.load(weight.T if layer.is_transposed else weight)
        layer.siblings, layer.lora_scale = None, 1
        inputs = powers_of_two(weight.new_empty(rows, layer.in_features))
        yield FastPath(name, layer, functools.partial(_plainly, layer, weight), [inputs], trained_weights(layer))


def _plainly(layer: Any, weight: Tensor, x: Tensor) -> Tensor:
    out = linear(x, weight, layer.bias)
    return out if layer.lora_A is None else out + layer.lora_B(layer.lora_A(x))


def describe_quantised(config: RunConfig, model: nn.Module) -> tuple[dict[str, Any], list[str]]:
    """Returns the quantised layers as facts for `result.json` and notes for the user. It fails a run that has none."""
    layers = [(name.rpartition(".")[2], each) for name, each in model.named_modules() if isinstance(each, FrozenLinear)]
    names = Counter(name for name, each in layers if each.fp8)
    experts = [quantised_names(each) for each in model.modules() if hasattr(each, "has_frozen_experts")]
    if not (names or any(experts)):
        raise RunFailure("No layer could be quantised to FP8: their sizes must be multiples of 16. Use precision=bf16.")
    kind, dtype = "emulated FP8" if config.on_cpu else "FP8", config.precision.dtype
    notes = [f"{names.total()} frozen layers are held and computed in {kind}: {', '.join(names)}."] if names else []
    others = list(dict.fromkeys(name for name, each in layers if not each.fp8))
    if any(experts):
        notes.append(f"The routed experts are held in FP8, and restored to {dtype} for each GEMM.")
    elif config.model.n_moe_layers:
        others.append("the routed experts")
    if others:
        notes.append(f"These stay in {dtype}: {', '.join(others)}.")
    facts = {"fp8_layers": names.total(), "fp8_layer_names": dict(names), "fp8_emulated": config.on_cpu}
    return facts | ({"fp8_frozen_experts": any(experts)} if experts else {}), notes


def base_parameters(model: nn.Module) -> int:
    """Returns the number of a model's parameters without any adapters, however many of them are held in FP8."""
    own = [each for name, each in model.named_parameters() if not (is_adapter(name) or f".{SCALE}" in name)]
    quantised = [each for each in model.state_dict().values() if isinstance(each, QuantisedWeight)]
    return sum(each.numel() for each in own) + sum(each.numel() - each.layer.packed.numel() for each in quantised)
