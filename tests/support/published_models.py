"""Tiny random models in files like the published ones: with towers, prediction layers, processors and older names."""

import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import hybrid_models
from tests.support.chats import write_chat_tokenizer
from tests.support.tiny_models import SIZES, WINDOWS, write_model

IDS = {"bos_token_id": 257, "eos_token_id": 258}
_LINEAR = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16, "mtp_num_hidden_layers": 1}
_LINEAR |= {f"linear_{kind}_head_dim": 8 for kind in ("key", "value")}
_LINEAR |= {f"linear_num_{kind}_heads": 2 for kind in ("key", "value")}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
_SECTIONS = {"head_dim": 16, "rope_parameters": {"rope_theta": 1e4, "rope_type": "default", "mrope_section": [4, 2, 2]}}
_PATCHES = {"image_size": 28, "patch_size": 14}
WITH_TOWERS = {
    "qwen3_5": (_LINEAR, _QWEN_TOWER),
    "qwen3_5_moe": (_LINEAR | _ROUTED | {"num_experts": 4, "shared_expert_intermediate_size": 16}, _QWEN_TOWER),
    "llama4": (
        {"head_dim": 16, "num_local_experts": 2, "intermediate_size_mlp": 96},
        _TOWER | _PATCHES | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
    ),
    "gemma3": (WINDOWS | {"head_dim": 16}, _TOWER | _PATCHES),
    "gemma4": (
        WINDOWS | {"head_dim": 16, "global_head_dim": 16, "pad_token_id": 259, "vocab_size_per_layer_input": 272},
        _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
    ),
    "mistral3": (
        {"model_type": "mistral", "head_dim": 16, "sliding_window": None},
        _TOWER | _PATCHES | {"model_type": "pixtral", "head_dim": 8},
    ),
    "llava": ({"model_type": "llama"}, _TOWER | _PATCHES | {"model_type": "clip_vision_model"}),
    "idefics3": ({"model_type": "llama"}, _TOWER | _PATCHES),
    "qwen3_vl": (_SECTIONS, _QWEN_TOWER),
    "qwen3_vl_moe": (_SECTIONS | _ROUTED | {"num_experts": 4, "tie_word_embeddings": False}, _QWEN_TOWER),
}
"""For each type of model, the fields of its language model and those of its vision tower."""
_FIELDS = {
    "glm4_moe": _ROUTED | {"head_dim": 16, "n_routed_experts": 4},
    "qwen3": {"tie_word_embeddings": True},
}
_KIMI_CODE = {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}
_KIMI_CODE |= {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}
_PROCESSOR = {"image_processor_type": "Gemma3ImageProcessor", "processor_class": "Gemma3Processor"}


def tensors_in(folder):
    return {name: each for file in folder.glob("*.safetensors") for name, each in load_file(file).items()}


def rewrite(folder, change=lambda tensors: tensors, **fields):
    """Replaces a model's tensors with what `change` makes of them, and sets fields of its config."""
    tensors = {name: each.clone() for name, each in change(tensors_in(folder)).items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))
    return folder


def write_published(folder, kind, **fields):
    """Writes a tiny model in its published form, with a tokenizer whose template is ChatML."""
    if kind == "kimi_k2":  # DeepSeek V3 under another name. Its config points to code that is not needed.
        write_model(folder, "deepseek_v3", **IDS | fields)
        rewrite(folder, model_type=kind, auto_map=_KIMI_CODE, num_nextn_predict_layers=0)
    elif kind in WITH_TOWERS:
        _write_with_tower(folder, kind, fields)
    elif kind in hybrid_models.FIELDS:
        hybrid_models.write_hybrid(folder, kind, **IDS | fields)
    else:
        write_model(folder, kind, **IDS | _FIELDS.get(kind, {}) | fields)
    (folder / "LICENSE").write_text("Free.")
    (folder / "notes.txt").write_text("No part of the model.")
    if kind == "nemotron_h":
        _spell_layers_as_a_pattern(folder / "config.json")
    has_drafts = {"num_nextn_predict_layers": 1} if kind in ("glm4_moe", "deepseek_v3") else {}
    return write_chat_tokenizer(rewrite(folder, lambda tensors: _as_published(kind, tensors), **has_drafts))


def _spell_layers_as_a_pattern(file):
    config, letters = json.loads(file.read_text()), {"mamba": "M", "linear_attention": "M", "moe": "E", "mlp": "-"}
    pattern = "".join(letters.get(each, "*") for each in config.pop("layers_block_type"))
    file.write_text(json.dumps(config | {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}))


@torch.no_grad()
def _write_with_tower(folder, kind, fields):
    torch.manual_seed(0)
    text, vision = WITH_TOWERS[kind]
    parts = {"text_config": SIZES | IDS | text | fields, "vision_config": dict(vision)}
    config = transformers.AutoConfig.for_model(kind, **parts)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for weight in model.parameters():
        weight.add_(torch.randn_like(weight), alpha=0.1)
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(_PROCESSOR))


def _as_published(kind, tensors):
    def renamed(pattern, replacement):
        return {re.sub(pattern, replacement, name): each for name, each in tensors.items()}

    match kind:
        case "qwen3_5" | "qwen3_5_moe":
            return renamed(r"^model\.language_model\.layers\.1\.", "mtp.layers.0.") | tensors
        case "glm4_moe" | "deepseek_v3":
            return renamed(r"layers\.1\.", "layers.2.") | tensors
        case "qwen3_vl_moe":
            return {name: each.mT.contiguous() if ".experts." in name else each for name, each in tensors.items()}
        case "gemma3":
            return renamed(r"^vision_tower\.(vision_model\.)?", "vision_tower.vision_model.")
        case "nemotron_h":
            return renamed(r"^\w+\.embeddings?\.", "backbone.embeddings.")
        case "gpt2":
            return renamed(r"^transformer\.", "") | {"h.0.attn.bias": torch.ones(1, 1, 4, 4).tril()}
        case "qwen3":
            return tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]}
    return tensors
