"""Counts the adapters of a LoRA, and says where its frozen weights are held."""

from dataclasses import replace

from primus.config.schema import Config
from primus.config.schema.model import Model
from primus.config.schema.training import Lora
from primus.families.network import network_of
from primus.weights.layers import Layer, Linear
from primus.weights.routed_experts import why_experts_keep_their_code


def lora_of(config: Config) -> Lora:
    """Returns the run's LoRA as it will be built. Experts that keep their class's own code get no adapters."""
    if config.lora.adapts_experts and config.model.n_moe_layers and why_experts_keep_their_code(config):
        return replace(config.lora, routed_experts=False)
    return config.lora


def adapter_parameters(model: Model, lora: Lora) -> int:
    """Returns the number of a LoRA's parameters."""
    return dense_adapter_parameters(model, lora) + expert_adapter_parameters(model, lora)


def active_adapter_parameters(model: Model, lora: Lora) -> int:
    """Returns the number of a LoRA's parameters that each token is multiplied by."""
    return dense_adapter_parameters(model, lora) + expert_adapter_parameters(model, lora, only_chosen=True)


def dense_adapter_parameters(model: Model, lora: Lora) -> int:
    """Returns the number of a LoRA's parameters outside the routed experts."""
    kinds = network_of(model).kinds
    return sum(count * _parameters(adapted_linears(layer, lora), lora) for layer, count in kinds.items())


def expert_adapter_parameters(model: Model, lora: Lora, *, only_chosen: bool = False) -> int:
    """Returns the number of a LoRA's parameters in the routed experts, or only in those that one token chooses."""
    total = 0
    for layer, count in network_of(model).kinds.items():
        experts = layer.experts and (layer.experts.top_k if only_chosen else layer.experts.count)
        total += count * (experts or 0) * _parameters(adapted_matrices(layer, lora), lora)
    return total


def adapted_linears(layer: Layer, lora: Lora) -> list[Linear]:
    """Returns a block's linear layers that get an adapter. Routers get none."""
    linears = {"all": layer.linears, "attention": layer.attention_linears, "experts": ()}[lora.targets]
    return [each for each in linears if each.takes_adapter]


def adapted_matrices(layer: Layer, lora: Lora) -> list[Linear]:
    """Returns the matrices of one of a block's routed experts that get an adapter."""
    matrices = layer.experts.matrices if layer.experts and lora.adapts_experts else ()
    return [each for each in matrices if each.takes_adapter]


def _parameters(matrices: list[Linear], lora: Lora) -> int:
    return lora.rank * sum(each.rows + each.columns for each in matrices)


def holds_frozen_whole(config: Config) -> bool:
    """Returns whether no rank ever gathers a LoRA's frozen weights. Expert parallelism still divides the experts."""
    layout, is_offloaded = config.parallelism, config.backend.overrides.get("training.enable_cpu_offload")
    return layout.dp_shard * layout.cp == 1 or bool(config.train.keep_gathered and not is_offloaded)


def holds_frozen_experts_whole(config: Config) -> bool:
    """Returns whether no rank ever gathers frozen routed experts, as when each is on one rank of its replica."""
    layout, is_offloaded = config.parallelism, config.backend.overrides.get("training.enable_cpu_offload")
    return holds_frozen_whole(config) or (layout.ep == layout.dp_shard * layout.cp and not is_offloaded)
