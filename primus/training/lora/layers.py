"""LoRA through peft: adds adapters to a model, and gives them initial values that do not depend on the layout."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from primus.config.schema import RunConfig
from primus.config.schema.training import Lora
from primus.training.tensors import copy_slice, is_adapter, seeded_for


def lora_config(lora: Lora, targets: Sequence[str], **more: Any) -> Any:
    from peft import LoraConfig

    return LoraConfig(r=lora.rank, lora_alpha=lora.alpha or lora.rank, target_modules=list(targets), **more)


def add_adapters(model: nn.Module, config: RunConfig, targets: Sequence[str]) -> None:
    """Adds adapters to the named layers of a model that has no values yet, and freezes everything else.

    These are peft's own layers. A run replaces them with faster ones, by `frozen.freeze_layers`.
    """
    from peft import inject_adapter_in_model

    is_transposed = type(model.get_submodule(targets[0])).__name__ == "Conv1D"
    inject_adapter_in_model(lora_config(config.lora, targets, fan_in_fan_out=is_transposed), model)


def hold_in(dtype: str, model: nn.Module) -> None:
    """Casts the frozen weights to `dtype`, since they need no float32 copy. Adapters stay in float32."""
    for name, weight in model.named_parameters():
        weight.data = weight.data.to(torch.float32 if is_adapter(name) else getattr(torch, dtype))


def initialise_adapters(weights: Mapping[str, Tensor], seed: int, device: torch.device, prefix: str = "") -> None:
    """Initialises the adapters as peft does: A at random and B to zero, so that the model starts as its base."""
    for name in (name for name in weights if is_adapter(name) and weights[name].is_floating_point()):
        whole = torch.zeros(weights[name].shape, device=device)
        with seeded_for(prefix + name, seed, device):
            copy_slice(weights[name], nn.init.kaiming_uniform_(whole, a=5**0.5) if ".lora_A" in name else whole)
