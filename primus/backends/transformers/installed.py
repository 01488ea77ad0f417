"""Checks that the installed transformers has a model's class. Its tables are read as text, since it imports torch."""

import functools
import importlib.util
import re

from primus.config.schema import RunConfig
from primus.errors import Refusal
from primus.weights.architectures import Settings, text_section
from primus.weights.library_source import model_source

_NOT_FOR_TEXT = {
    *("blip", "blip-2", "instructblip", "instructblipvideo", "idefics", "kosmos-2", "molmo2", "pi0", "pi05"),
    *("florence2", "pix2struct", "pp_formulanet", "t5gemma2", "udop", "vision-encoder-decoder"),
    *("diffusion_gemma", "evolla", "paligemma", "shieldgemma2"),
}
"""The wrappers whose forward pass needs more than text, or is not that of a causal language model."""
_TIMM_TOWERS = ("timm_wrapper", "gemma3n_vision")


def check_class(config: RunConfig, settings: Settings) -> None:
    """Refuses a model whose class is neither in the installed transformers nor in remote code that is trusted."""
    model, kind = config.model, settings["model_type"]
    has_own_code = "AutoModelForCausalLM" in (settings.get("auto_map") or {})
    if model.trust_remote_code and not has_own_code:
        raise Refusal(
            f"{model.name} names no code of its own in its config's auto_map. Leave out model.trust_remote_code."
        )
    if model.trust_remote_code:
        return
    if kind in _NOT_FOR_TEXT:
        raise Refusal(f"{model.name} is a {kind} model, which is no causal language model on text alone. Give another.")
    if not config.uses_this_python or not (causal := _model_types("MODEL_FOR_CAUSAL_LM_MAPPING_NAMES")):
        return
    if kind in causal or kind in _model_types("MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES"):
        _check_parts(model.name, settings)
    elif has_own_code:
        raise Refusal(
            f"{model.name} needs the Python files of its own repository. Read them in {model.hf.source}, "
            "and if you trust them add model.trust_remote_code=true."
        )
    else:
        raise Refusal(
            f"The transformers that is installed has no causal language model of type {kind}. Try a newer one."
        )


def _check_parts(name: str, settings: Settings) -> None:
    """Refuses a wrapper around a language model or a vision tower that cannot be built here."""
    inner = text_section(settings).get("model_type")
    if text_section(settings) is not settings and inner and not _is_named(inner):
        raise Refusal(f"{name} wraps a {inner} model, which the transformers that is installed lacks. Try a newer one.")
    tower = (settings.get("vision_config") or {}).get("model_type")
    if tower in _TIMM_TOWERS and not importlib.util.find_spec("timm"):
        raise Refusal(f"transformers cannot build {name}'s class without timm. Run `pip install timm`.")


@functools.cache
def _model_types(table: str) -> frozenset[str]:
    section = re.search(rf"^{table} = .*?^\)", model_source("auto", "modeling_auto"), re.DOTALL | re.MULTILINE)
    return frozenset(re.findall(r'\(\s*"([\w-]+)",', section[0]) if section else ())


def _is_named(kind: str) -> bool:
    """Returns whether the library has a config of that type, or may have: some wrappers ignore their parts' types."""
    tables = ("auto_mappings", "configuration_auto", "modeling_auto")
    return kind.endswith("_text") or any(f'"{kind}"' in model_source("auto", each) for each in tables)
