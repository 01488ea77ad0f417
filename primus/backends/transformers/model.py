"""Builds a model of `transformers` without its weights, with Primus's attention, FP8, checkpointing and compilation."""

import contextlib
import json
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from primus.backends.transformers import mamba
from primus.backends.transformers.attention import ATTENTION, register_attention
from primus.backends.transformers.description import model_settings
from primus.backends.transformers.routers import ROUTERS
from primus.config.schema import RunConfig
from primus.errors import RunFailure
from primus.training.activation_checkpointing import checkpoint_and_compile
from primus.training.checkpointing_policies import layer_policies
from primus.training.fp8 import convert_to_fp8
from primus.training.lora.frozen import freeze_layers
from primus.training.tensors import is_adapter, seeded_for
from primus.weights.source import code_folder

_RANDOM_IN_TRAINING = re.compile(r"dropout|pdrop|layerdrop")
IN_ATTENTION = "attn|attention"


def library_config(config: RunConfig) -> Any:
    """Returns the model's transformers config. Dropout is turned off, since its draws would depend on the layout."""
    settings = model_settings(config)
    with tempfile.TemporaryDirectory() as scratch:  # the library converts older forms of a config only from a file
        Path(scratch, "config.json").write_text(json.dumps(settings))
        if config.model.trust_remote_code:
            built = _own_config_class(config, settings).from_pretrained(scratch)
            built.name_or_path = code_folder(config)
        elif settings["model_type"] in transformers.CONFIG_MAPPING:
            built = transformers.AutoConfig.from_pretrained(scratch, trust_remote_code=False)
        else:
            way_out = (
                "If you trust its own code, add model.trust_remote_code=true"
                if "auto_map" in settings
                else "Use a newer one"
            )
            raise RunFailure(
                f"transformers {transformers.__version__} has no {settings['model_type']} models. {way_out}."
            )
    for part in (built, built.get_text_config()):
        for name, value in list(vars(part).items()):
            if _RANDOM_IN_TRAINING.search(name) and isinstance(value, float):
                setattr(part, name, 0.0)
    return built


def _own_config_class(config: RunConfig, settings: dict[str, Any]) -> Any:
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    if not (folder := code_folder(config)).is_dir():
        raise RunFailure(f"{folder} is gone, and holds the model's code. Put it back.")
    name = settings["auto_map"].get("AutoConfig")
    return get_class_from_dynamic_module(name, folder) if name else transformers.AutoConfig


def build_model(config: RunConfig, *, attention: str | None = None, experts: str | None = None) -> Any:
    """Builds the model with the library's `attention` and `experts` implementations of those names, or its defaults."""
    own, chosen = library_config(config), {"attn_implementation": attention}
    if experts:
        chosen["experts_implementation"] = experts
    with seeded_for("model", config.seed, torch.device("cpu")):
        model = transformers.AutoModelForCausalLM.from_config(
            own, trust_remote_code=config.model.trust_remote_code, **chosen
        )
    for module in model.modules():  # evaluation mode stops a router's random jitter; some use its size even then
        module.training = not any("jitter" in name for name in vars(module))
    return model


@contextlib.contextmanager
def weights_on_meta(*, but_vectors: bool = False) -> Iterator[None]:
    """Puts the parameters that are made within the block on the meta device, with `but_vectors` only the matrices.

    Buffers stay real. Those that no checkpoint has, such as rotary tables, would otherwise be lost.
    """

    def move(_: nn.Module, __: str, weight: nn.Parameter) -> Any:
        stays = weight.is_meta or (but_vectors and weight.ndim < 2)
        return weight if stays else nn.Parameter(weight.to("meta"), weight.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(move):
        yield


def skeleton(config: RunConfig, *, but_vectors: bool = False) -> Any:
    """Returns the model without values, to read its names, shapes and conversion rules from. It is never run."""
    with weights_on_meta(but_vectors=but_vectors):
        return build_model(config, attention="eager")


def empty_model(config: RunConfig, *, unmodified: bool = False, attention: str | None = None) -> Any:
    """Returns the model without values. It has Primus's kernels, unless it is `unmodified` or `attention` is given."""
    register_attention(config.kernels.attention)
    experts = "eager" if config.kernels.grouped_mm == "loop" and not unmodified else None
    attention = attention or attention_of(config, unmodified=unmodified)
    with weights_on_meta():
        return build_model(config, attention=attention, experts=experts)


def attention_of(config: RunConfig, *, unmodified: bool = False) -> str | None:
    """Returns the library's name for the fastest attention that the model can take. None is its default."""
    plain = skeleton(config)
    if not unmodified and config.kernels.attention == "flex" and plain._supports_flex_attn:
        return "flex_attention"  # the library's flex attention has windows, sinks and caps
    if getattr(plain.config.get_text_config(), "attn_logit_softcapping", None):
        return "eager"  # SDPA has no cap on its scores, and some releases of the library drop it in silence
    return ATTENTION if not unmodified and plain._supports_attention_backend and plain._supports_sdpa else None


def is_dense_linear(layer: nn.Module, name: str) -> bool:
    is_routed = not {"experts", *ROUTERS}.isdisjoint(name.split("."))
    return type(layer) in (nn.Linear, Conv1D) and not is_routed


def blocks_of(model: nn.Module) -> nn.ModuleList:
    """Returns the model's blocks: the list of modules that holds most of the language model's parameters."""
    modules = (each for name, each in model.named_modules() if not re.search("vision|visual|audio", name))
    lists = [each for each in modules if isinstance(each, nn.ModuleList)]
    return max(lists, key=lambda each: sum(weight.numel() for weight in each.parameters()), default=nn.ModuleList())


def has_experts(module: nn.Module) -> bool:
    return any("expert" in f"{name} {type(each).__name__}".lower() for name, each in module.named_modules())


def compiled_parts(block: nn.Module, config: RunConfig) -> list[nn.Module]:
    """Returns the block if it can be compiled whole, and otherwise those of its children that can.

    Experts stay eager since their number of tokens depends on the data, and routers since hooks watch them.
    """

    def stays_eager(module: nn.Module) -> bool:
        return has_experts(module) or mamba.has_scan_kernels(module, config)

    if not stays_eager(block):
        return [block]
    parts = [each for name, each in block.named_children() if name not in ROUTERS and not stays_eager(each)]
    return [each for each in parts if any(weight.ndim > 1 for weight in each.parameters())]


def convert_layers(block: nn.Module, config: RunConfig) -> None:
    """Gives a block a LoRA's frozen layers, or in FP8 training torchao's, if their sizes are multiples of 16.

    Routers never take FP8 since they decide between close alternatives, and routed experts since one may get no token
    to take a scale from.
    """

    def wanted(layer: Any, name: str) -> bool:
        return (
            type(layer) is nn.Linear
            and is_dense_linear(layer, name)
            and not any(size % 16 for size in layer.weight.shape)
        )

    if config.lora.rank:
        freeze_layers(block, config, is_dense_linear)
    elif config.precision.scaling:
        convert_to_fp8(block, config, wanted)
    mamba.call_replaced_projections(block)


def wrap_block(block: nn.Module, config: RunConfig, policy: str) -> nn.Module:
    """Returns the block under a checkpointing policy, and compiled as far as the run asks and the block allows."""
    own = {name: weight for name, weight in block.state_dict().items() if not is_adapter(name)}
    in_attention = {tuple(sorted(weight.shape)) for name, weight in own.items() if re.search(IN_ATTENTION, name)}
    gemms: dict[str, Callable[[torch.Size], bool]] = {
        "selective": lambda _: False,
        "attention": lambda _: False,
        "projections": lambda weight: (min(weight), max(weight)) in in_attention,
        "gemms": lambda weight: min(weight) != config.lora.rank,  # an adapter's GEMMs are cheap to repeat
    }
    parts = compiled_parts(block, config) if config.train.compile else []
    for part in parts if parts != [block] else ():
        part.forward = torch.compile(part.forward)
    return checkpoint_and_compile(block, config, policy, gemms, compiles=parts == [block])


def prepare_blocks(model: nn.Module, config: RunConfig) -> nn.ModuleList:
    """Applies activation checkpointing and compilation to the model's blocks in place, and returns them."""
    blocks, policies = blocks_of(model), layer_policies(config)
    for index, block in enumerate(blocks):
        for module in block.modules():
            if isinstance(getattr(module, "experts", None), nn.ModuleList | nn.ModuleDict):
                module.register_forward_hook(_give_idle_experts_gradients)
        blocks[index] = wrap_block(block, config, policies[index % len(policies)])
    return blocks


def _give_idle_experts_gradients(module: Any, _: Any, output: Any) -> None:
    """Gives zero gradients to the experts that got no token, in a layer whose experts are separate modules.

    Their rank would otherwise reduce fewer gradients than the other ranks.
    """
    hidden, weights = output[0] if isinstance(output, tuple) else output, list(module.experts.parameters())

    def fill(_: Tensor) -> None:
        for weight in weights:
            if weight.grad is None and weight.requires_grad:
                weight.grad = torch.zeros_like(weight)

    if hidden.requires_grad:
        hidden.register_hook(fill)
