"""Tries every type of causal language model that transformers lists, to find those that pack and those that fail.

    python -m tests.backends.transformers.sweep [TYPE...]

Each type gets a tiny model from its default config, and takes a LoRA's step on chats beside plain transformers: packed,
whatever the launch would say, and if that is wrong then unpacked. It needs no pytest, so AMD's image can run it.
"""

import re
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from primus import api
from primus.backends.transformers import packable
from primus.backends.transformers.experts import routed_experts
from primus.data.base import open_loader
from primus.plugins import backend_of
from primus.training.patching import replaced
from primus.weights.routed_experts import why_experts_keep_their_code
from primus.weights.source import pretrained_folder
from tests.support import plain_transformers as plain
from tests.support.chats import write_chat_tokenizer, write_chats
from tests.support.families import WINDOW, load_in_own_class

TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
_DEPTH = r"(num_hidden|num|n|decoder|encoder|num_decoder)_layers?|num_blocks|depth"
_SIZES = {
    r"(out_)?hidden_size|d_model|n_embe?d|emb(ed|edding)?_(dim|size)|word_embed_proj_dim|lru_width": 64,
    r"(num_attention|num|n|attention|decoder_attention|encoder_attention|swa_num_attention)_heads?": 4,
    r"(swa_)?num_(global_)?(key_value|kv)_heads|kv_n_heads|linear_num_(key|value)_heads": 2,
    r"(?!qk_).*head_dim|mamba_d_head|kv_channels": 16,
    r"qk_(nope|rope)_head_dim|rotary_dim|(ssm_)?state_size|mamba_d_state|mamba_(n|num)_heads": 8,
    r"(kv|q|o)_lora_rank|hidden_size_per_layer_input|(mamba_)?chunk_size": 16,
    r".*(intermediate|ffn).*_(size|dim|size_mlp)|n_inner|dff|d_ff|d_inner": 32,
    r"mamba_d_ssm": 128,
    r"(num_local|num|n_routed|moe_num)_experts|zero_expert_num": 4,
    r"(num_)?experts_per_tok(en)?|top_k_experts|moe_(top_?)?k": 2,
    r"n_groups?|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"sliding_window(_size)?|attention_chunk_size|(attention_)?window_size|index_topk": WINDOW,
    r"(unpadded_)?vocab_size(_per_layer_input)?": 272,
    r"(bos|decoder_start)_token_id": 257,
    r"eos_token_id": 258,
    r"pad_token_id": 259,
}
_OWN_FIELDS = {
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "mamba2": {"num_heads": 8},
    "blenderbot": {"max_position_embeddings": 256},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": 8},
    "nemotron": {"num_key_value_heads": 2},
    "zamba": {"num_hidden_layers": 4, "layers_block_type": ["mamba", "mamba", "hybrid", "hybrid"]},
    "zaya": {"num_experts_per_tok": 1},
    **{kind: {"head_dim": 16} for kind in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
}
"""What the rules above get wrong."""
_MAX_PARAMETERS = 2 * 10**7


def shrunk(default):
    """Returns the fields that make a default config tiny, with a layer of each kind that it has."""
    fields, small = default.to_dict(), {}
    depth = getattr(default, "num_hidden_layers", None)
    by_layer = {name: each for name, each in fields.items() if isinstance(each, list) and len(each) == depth}
    kinds = [str(each) for each in zip(*by_layer.values(), strict=True)]
    kept = sorted({0, 1, *map(kinds.index, kinds)})[:5]
    for name, value in fields.items():
        if name in default.sub_configs and (part := getattr(default, name)):
            small[name] = shrunk(part) | {"model_type": part.model_type}
        elif name in by_layer and depth > 1:
            small[name] = [value[at] for at in kept]
        elif type(value) is int and re.fullmatch(_DEPTH, name):
            small[name] = len(kept)
        elif type(value) is int and value > 0 and (rules := [each for each in _SIZES if re.fullmatch(each, name)]):
            small[name] = _SIZES[rules[-1]]
    if "kv_lora_rank" in small:  # latent attention derives these
        small = {name: small[name] for name in small.keys() - {"head_dim", "qk_head_dim"}} | {"num_key_value_heads": 4}
    return small | {"is_decoder": True} if "is_decoder" in fields else small


@torch.no_grad()
def write_tiny(folder, kind):
    torch.manual_seed(0)
    config_class = transformers.CONFIG_MAPPING[kind]
    config = config_class(**shrunk(config_class()) | _OWN_FIELDS.get(kind, {}))
    auto = transformers.AutoModelForCausalLM if kind in TYPES else transformers.AutoModelForImageTextToText
    with torch.device("meta"):
        assert (count := auto.from_config(config).num_parameters()) < _MAX_PARAMETERS, f"{count:,} parameters"
    model = auto.from_config(config)
    for weight in (each for each in model.parameters() if each.is_floating_point()):
        weight.add_(torch.randn_like(weight), alpha=0.1)
    model.save_pretrained(folder)
    write_chat_tokenizer(folder)
    library = load_in_own_class(folder)
    assert library(input_ids=torch.arange(40)[None], use_cache=False).logits.isfinite().all()
    return library


def step(folder, library, is_packed):
    """Returns "right", or what the launch or the ranks had against a LoRA's step on chats."""
    data = f"data=chat data.path={write_chats(folder / 'chats.jsonl', 6)} data.cache_dir={folder}/cache"
    line = f"model={folder} backend=transformers hw=cpu {data} data.pack={is_packed} lora.rank=2"
    line += f" train.seq_len=160 train.local_batch_size={1 if is_packed else 2} run.dir={folder}/run"
    try:
        with replaced(packable, why_not_kept_apart=lambda _: None):
            config = api.check(api.compose(line.split())).config
    except api.Refusal as refusal:
        return f"refused: {refusal}"
    try:
        engine = backend_of(config).build(config, torch.device("cpu"))
        engine.load_pretrained(pretrained_folder(config))
        (batch,) = open_loader(config, 0).next_step()
        ours = plain.of_engine(engine, [batch])["loss"]
    except Exception as error:
        return f"FAILED: {type(error).__name__}: {error}"
    with torch.no_grad():
        off = plain.relative_error(ours, -torch.cat(plain.log_probabilities(library, batch)).mean().item())
    if not off < 1e-4:
        return f"OFF: by {off:.1e}"
    if problem := _unkept_promise(config, engine):
        return f"FAILED: {problem}"
    check = engine.facts["self_check"]
    return "right" if check["passed"] else f"right, and slow: {check['problem']}"


def _unkept_promise(config, engine):
    """Returns what the launch takes for granted of a model's experts, and the engine does not have."""
    if not config.model.n_moe_layers or why_experts_keep_their_code(config):
        return None
    if not routed_experts(engine._model):
        return "the launch would accept parallelism.ep, and the ranks would not"
    return None if engine._expert_load and engine._expert_load.counts.any() else "its experts' load is not counted"


def try_type(case):
    """Returns the outcome of a packed step, and that of an unpacked one if the first was not right."""
    kind, folder = case[0], Path(case[1])
    try:
        library = write_tiny(folder, kind)
    except Exception as error:
        return {"no tiny model": f"{type(error).__name__}: {error}"}
    packed = step(folder, library, True)
    return {"packed": packed} | ({} if packed.startswith("right") else {"unpacked": step(folder, library, False)})


if __name__ == "__main__":
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in sys.argv[1:] or TYPES:
        with tempfile.TemporaryDirectory() as scratch:
            print(name, try_type([name, scratch]), flush=True)
