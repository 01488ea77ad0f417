"""LoRA through peft: adds adapters to a model, and gives them initial values that do not depend on the layout."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from primus.config.schema import RunConfig
from primus.config.schema.training import Lora
from primus.training.expert_weights import matrices_of
from primus.training.lora.experts import add_expert_adapters
from primus.training.tensors import copy_slice, is_adapter, seeded_for


def lora_config(lora: Lora, targets: Sequence[str], **more: Any) -> Any:
    from peft import LoraConfig

    return LoraConfig(r=lora.rank, lora_alpha=lora.alpha or lora.rank, target_modules=list(targets), **more)


def add_adapters(model: nn.Module, config: RunConfig, targets: Sequence[str]) -> None:
    """Adds adapters to the named layers and modules of experts, and freezes everything else.

    The linear layers' are peft's own. A run replaces them with faster ones, by `frozen.freeze_layers`.
    """
    from peft import inject_adapter_in_model

    linears = [name for name in targets if not matrices_of(model.get_submodule(name))]
    model.requires_grad_(False)
    if linears:
        is_transposed = type(model.get_submodule(linears[0])).__name__ == "Conv1D"
        inject_adapter_in_model(lora_config(config.lora, linears, fan_in_fan_out=is_transposed), model)
    for name in (name for name in targets if name not in linears):
        add_expert_adapters(model.get_submodule(name), config.lora)


def acts_as_linear(layer: nn.Module) -> bool:
    """Returns whether the layer computes what `nn.Linear` does. A subclass is run on a small weight to find out."""
    if type(layer) is nn.Linear or not isinstance(layer, nn.Linear):
        return type(layer) is nn.Linear
    values = torch.arange(64, device="cpu").remainder(7).bfloat16()
    x, weight, bias = values[:8].view(1, 2, 4), values[8:32].view(6, 4), None if layer.bias is None else values[32:38]
    small = copy.copy(layer)
    vars(small).update(_parameters={"weight": weight, "bias": bias}, in_features=4, out_features=6)
    try:
        output, expected = small.forward(x), nn.functional.linear(x, weight, bias)
        return output.dtype == expected.dtype and torch.equal(output, expected)
    except Exception:  # it needs other arguments, shapes or weights
        return False


def hold_in(dtype: str, model: nn.Module) -> None:
    """Casts the frozen weights to `dtype`, since they need no float32 copy. Adapters stay in float32."""
    for name, weight in model.named_parameters():
        weight.data = weight.data.to(torch.float32 if is_adapter(name) else getattr(torch, dtype))


def initialise_adapters(weights: Mapping[str, Tensor], seed: int, device: torch.device, prefix: str = "") -> None:
    """Initialises the adapters as peft does: A at random and B to zero, so that the model starts as its base."""
    for name in (name for name in weights if is_adapter(name) and weights[name].is_floating_point()):
        whole = torch.zeros(weights[name].shape, device=device)
        with seeded_for(prefix + name, seed, device):
            if ".lora_A" in name:  # the experts' A are drawn as one matrix, so that a row's length is the fan-in
                nn.init.kaiming_uniform_(whole.flatten(0, -2), a=5**0.5)
        copy_slice(weights[name], whole)
