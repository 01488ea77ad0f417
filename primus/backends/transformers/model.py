"""Builds a model of `transformers` without its weights, with Primus's attention."""

import contextlib
import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from primus.backends.transformers.attention import register_attention
from primus.backends.transformers.attention_choice import fastest_attention
from primus.backends.transformers.blocks import blocks_of
from primus.backends.transformers.description import model_settings
from primus.backends.transformers.expert_layouts import needs_routed_experts, take_over_experts
from primus.backends.transformers.recurrent import replace_recurrences
from primus.backends.transformers.towers import remove_towers
from primus.config.schema import RunConfig
from primus.errors import RunFailure
from primus.kernels.catalog import chosen_kernel
from primus.training.tensors import seeded_for
from primus.weights.source import code_folder

_RANDOM_IN_TRAINING = re.compile(r"dropout|pdrop|layerdrop")
_MAMBA_LAYERS = {"granitemoehybrid": "layer_types", "nemotron_h": "layers_block_type"}
_AS_PUBLISHED = {"linear_attention": "mamba", "full_attention": "attention"}
"""Newer releases save those layers under other names, which transformers 5.10 would take for attention or refuse."""


def library_config(config: RunConfig) -> Any:
    """Returns the model's transformers config. Dropout is turned off, since its draws would depend on the layout."""
    settings = model_settings(config)
    if name := _MAMBA_LAYERS.get(settings["model_type"]):
        settings |= {name: [_AS_PUBLISHED.get(each, each) for each in settings[name]]} if settings.get(name) else {}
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
    # A wrapper goes by its own field, which most classes take to be true. Mistral Small 3.1 states none, and is untied.
    if built.get_text_config() is not built and settings.get("tie_word_embeddings") is not False:
        built.tie_word_embeddings = config.model.tie_embeddings
    return built


def _own_config_class(config: RunConfig, settings: dict[str, Any]) -> Any:
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    if not (folder := code_folder(config)).is_dir():
        raise RunFailure(f"{folder} is gone, and holds the model's code. Put it back.")
    name = settings["auto_map"].get("AutoConfig")
    return get_class_from_dynamic_module(name, folder) if name else transformers.AutoConfig


def build_model(
    config: RunConfig, *, attention: str | None = None, experts: str | None = None, towers: bool = False
) -> Any:
    """Builds the model with the library's `attention` and `experts` implementations of those names, or its defaults.

    A multimodal wrapper keeps its vision and audio parts only with `towers`.
    """
    own, chosen = library_config(config), {"attn_implementation": attention}
    if experts:
        chosen["experts_implementation"] = experts
    is_causal = config.model.trust_remote_code or type(own) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    builder = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForImageTextToText
    with seeded_for("model", config.seed, torch.device("cpu")):
        model = builder.from_config(own, trust_remote_code=config.model.trust_remote_code, **chosen)
    if not towers:
        remove_towers(model)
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

    with nn.modules.module.register_module_parameter_registration_hook(move), _HugeOnMeta():
        yield


class _HugeOnMeta(torch.overrides.TorchFunctionMode):
    """Makes a layer's experts on the meta device at once. A host may refuse even to reserve the 24 GiB of GLM-5's."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_empty = function is torch.empty and not kwargs
        if is_empty and (shaped := torch.empty(*args, device="meta")).numel() > 2**28:
            return shaped
        return function(*args, **kwargs or {})


def skeleton(config: RunConfig, *, but_vectors: bool = False, towers: bool = False) -> Any:
    """Returns the model without values, to read its names, shapes and conversion rules from. It is never run."""
    with weights_on_meta(but_vectors=but_vectors):
        return build_model(config, attention="eager", towers=towers)


def empty_model(config: RunConfig, *, unmodified: bool = False, attention: str | None = None) -> Any:
    """Returns the model without values. It has Primus's kernels, unless it is `unmodified` or `attention` is given."""
    register_attention(chosen_kernel(config, "attention"))
    experts = "eager" if config.kernels.grouped_mm == "loop" and not unmodified else None
    attention = attention or attention_of(config, unmodified=unmodified)
    with weights_on_meta():
        model = build_model(config, attention=attention, experts=experts)
    replace_recurrences(model, blocks_of(model), config.kernels.recurrent, unmodified=unmodified)
    if not unmodified or needs_routed_experts(config):
        take_over_experts(model, config)
    return model


def attention_of(config: RunConfig, *, unmodified: bool = False) -> str | None:
    """Returns the library's name for the attention that the run's model gets. None is its default."""
    return fastest_attention(skeleton(config), config, unmodified=unmodified)
