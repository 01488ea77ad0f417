"""Finds the routed experts in a model of `transformers`, whichever way it lays them out, and takes them over."""

import functools
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from primus.backends.transformers.experts import RoutedExperts, routed_experts
from primus.config.schema import RunConfig
from primus.errors import RunFailure
from primus.families.adapter_sizes import lora_of
from primus.kernels.catalog import chosen_kernel
from primus.training.tensors import plain_name

_INTERFACE = ("has_gate", "has_bias", "is_transposed")
"""The attributes that the library gives every module of experts that has its experts interface."""


class _Llama4Experts(RoutedExperts):
    is_transposed = scales_inputs = True

    def _apply_gate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return self.act_fn(gate) * up


class _Llama4Layer:
    """Llama 4's layer, which would send every token through every expert, most of them with a score of zero."""

    def forward(self: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        tokens = hidden_states.reshape(-1, hidden_states.shape[-1])
        scores, logits = self.router(tokens)
        chosen = logits.topk(self.top_k).indices
        return self.shared_expert(tokens) + self.experts(tokens, chosen, scores.gather(1, chosen)), logits


class _GraniteLayer(RoutedExperts):
    """Granite's layer in transformers 5.10, which holds its router beside a module for each of the two projections."""

    router: Any
    activation: Any

    @property
    def num_experts(self) -> int:  # type: ignore[override]
        return self.router.num_experts

    def projections(self) -> list[tuple[nn.Module, str]]:
        return [(self.get_submodule(name), "weight") for name in ("input_linear", "output_linear")]

    def forward(self, layer_input: Tensor) -> Tensor:  # type: ignore[override]
        tokens = layer_input.reshape(-1, layer_input.shape[-1])
        logits, chosen = self.router.layer(tokens).float().topk(self.router.top_k)
        out = super().forward(tokens, chosen, logits.softmax(1).type_as(tokens))
        return out.view(layer_input.shape).clone()  # FSDP cannot hook a view safely

    def _apply_gate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return self.activation(gate) * up


def take_over_experts(model: nn.Module, config: RunConfig) -> None:
    """Makes Primus compute the model's routed experts, wherever it knows what their class computes."""
    for module in list[Any](model.modules() if config.model.n_moe_layers else ()):
        name = type(module).__name__
        if _has_interface(module):
            extend(module, RoutedExperts)
        elif name == "Llama4TextMoe" and not _has_interface(module.experts):
            extend(module, _Llama4Layer)
            extend(module.experts, _Llama4Experts)
        elif name.startswith("GraniteMoe") and hasattr(module, "router") and hasattr(module, "input_linear"):
            extend(module, _GraniteLayer)
    for experts in routed_experts(model).values():
        experts.use_kernels(config)


def needs_routed_experts(config: RunConfig) -> bool:
    """Returns whether the run has a setting that works only on experts that Primus computes."""
    is_asked = config.parallelism.ep > 1 or config.train.even_routing or lora_of(config).adapts_experts
    return bool(config.model.n_moe_layers) and is_asked


def spread_experts(model: nn.Module, config: RunConfig, mesh: DeviceMesh | None) -> list[RoutedExperts]:
    """Has the routed experts exchange tokens within the mesh of `ep`, if there is one, and returns them.

    The launch cannot see the release of transformers in a container, so a class may have none that Primus computes.
    """
    modules = list(routed_experts(model).values())
    if config.train.even_routing and not modules:
        raise RunFailure(
            f"train.even_routing=true needs the experts interface, which {type(model).__name__} lacks in this release "
            "of transformers. Use a newer one, or train.even_routing=false."
        )
    if mesh:
        for experts in modules:
            experts.exchange_within(mesh.get_group(), config)
    return modules


def describe_own_experts(model: nn.Module, config: RunConfig) -> list[str]:
    """Returns a note on what the run goes without, if it expected Primus to compute experts that keep their code."""
    if routed_experts(model) or not needs_routed_experts(config):
        return []
    consequences = {
        f"parallelism.ep={config.parallelism.ep} has no effect, and FSDP gathers them like any other weight, which "
        "needs more memory than planned": config.parallelism.ep > 1,
        "they get no adapters": lora_of(config).adapts_experts,
    }
    lost = "; and ".join(filter(consequences.get, consequences))
    return [f"The routed experts run {type(model).__name__}'s own code, so {lost}."]


def describe_fp8_experts(model: nn.Module, config: RunConfig) -> list[str]:
    """Returns a note on the type in which the routed experts of an FP8 run compute."""
    if not config.model.n_moe_layers:
        return []
    obstacles = {
        "precision.experts is false": not config.precision.experts,
        "they are computed by the model's own code": not routed_experts(model),
        "there is no FP8 kernel for them on a CPU": config.on_cpu,
        "in FP8 they need kernels.grouped_mm=turbo_fp8": chosen_kernel(config, "grouped_mm") != "turbo_fp8",
    }
    if reason := next(filter(obstacles.get, obstacles), None):
        return [f"The routed experts stay in {config.precision.dtype}: {reason}."]
    return [f"The routed experts of {len(routed_experts(model))} layers compute in FP8."]


def gates_and_ups(model: nn.Module) -> set[str]:
    """Returns the names of the weights in which the library has joined an expert's gate and up projections."""
    return {
        f"{plain_name(path)}.gate_up_proj"
        for path, module in model.named_modules()
        if hasattr(module, "gate_up_proj") and not getattr(module, "is_transposed", True)
    }


def separate(joined: set[str], name: str, weight: Tensor) -> Mapping[str, Tensor]:
    """Returns views of the gate and the up projection of a joined weight, and any other weight as it is."""
    if name not in joined:
        return {name: weight}
    return dict(zip((f"{name}.gate", f"{name}.up"), weight.chunk(2, dim=1), strict=True))


def _has_interface(module: Any) -> bool:
    """Returns whether the module has the experts interface, and no weight but those of which each expert has a part."""
    if not all(name in vars(module) for name in (*_INTERFACE, "num_experts")):
        return False
    return all(weight.shape[:1] == (module.num_experts,) for weight in module.parameters())


def extend(module: Any, first: type) -> None:
    """Puts the methods of `first` before those of the module's class, which keeps its name."""
    module.__class__ = _subclass(first, module.__class__)


@functools.cache
def _subclass(first: type, stock: type) -> Any:
    """Returns one class for all layers, so that they share their compiled code."""
    return type(stock.__name__, (first, stock), {})
