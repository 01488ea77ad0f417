"""Every tensor in the starting weights is loaded, carried over or refused."""

import pytest
import torch

from primus import api
from primus.plugins import backend_of
from primus.weights.tensor_names import ANY_EMBEDDING
from tests.support.published_models import rewrite, tensors_in, write_published


def check_tensors_of(config, folder):
    backend_of(config).exporter(config).check_pretrained(folder)


def checked(folder, more=""):
    return api.check(api.compose([f"model={folder}", "hw=cpu", *more.split()])).config


def with_tensor(folder, kind, name):
    return rewrite(write_published(folder, kind), lambda tensors: tensors | {name: torch.ones(64)})


@pytest.mark.parametrize(
    ("kind", "backend", "name"),
    [
        ("llama", "torchtitan", "model.layers.0.self_attn.q_proj.bias"),
        ("llama", "megatron", "model.layers.1.self_attn.q_norm.weight"),
        ("llama", "transformers", "lm_head.weight_scale"),
        ("deepseek_v3", "torchtitan", "model.layers.3.input_layernorm.weight"),
        ("qwen2", "transformers", "model.layers.2.input_layernorm.weight"),
        ("mistral", "transformers", "model.layers.0.mlp.up_proj.bias"),
    ],
)
def test_a_tensor_that_the_config_has_no_place_for_is_refused_before_launch(tmp_path, kind, backend, name):
    with pytest.raises(api.Refusal, match=f"holds {name}, which the model"):
        checked(with_tensor(tmp_path, kind, name), f"backend={backend}")


def test_files_that_only_transformers_can_read_are_sent_there(tmp_path):
    rewrite(write_published(tmp_path, "qwen3"), lambda own: {name: own[name] for name in own if "embed" not in name})
    with pytest.raises(api.Refusal, match=r"has no model.embed_tokens.weight.*use backend=transformers"):
        checked(tmp_path)
    check_tensors_of(checked(tmp_path, "backend=transformers"), tmp_path)


def test_the_ranks_ask_the_class_about_an_architecture_that_the_launcher_does_not_know(tmp_path):
    config = checked(with_tensor(tmp_path, "cohere", "model.layers.0.self_attn.q_norm.weight"))
    with pytest.raises(api.Refusal, match=r"holds model.layers.0.self_attn.q_norm.weight"):
        check_tensors_of(config, tmp_path)


@pytest.mark.parametrize("name", ["v_head.summary.weight", "model.layers.0.self_attn.rotary_emb.inv_freq"])
def test_a_part_of_its_own_and_a_table_that_the_model_computes_are_accepted(tmp_path, name):
    check_tensors_of(checked(with_tensor(tmp_path, "llama", name), "backend=transformers"), tmp_path)


@pytest.mark.parametrize(
    ("kind", "backend"), [("qwen3", "megatron"), ("gpt2", "transformers"), ("gemma3", "transformers")]
)
@pytest.mark.parametrize(("dtype", "change"), [(torch.float32, 0), (torch.bfloat16, 0), (torch.float32, 1)])
def test_a_tie_holds_only_if_the_two_tables_are_equal_to_their_last_value(tmp_path, kind, backend, dtype, change):
    (name,) = filter(ANY_EMBEDDING.fullmatch, tensors := tensors_in(write_published(tmp_path, kind)))
    head = (table := tensors[name].bfloat16().float()).to(dtype, copy=True)
    head[-1, -1] += change
    prefix = "language_model." * name.startswith("language_model")
    rewrite(tmp_path, lambda own: own | {name: table, f"{prefix}lm_head.weight": head})
    config = checked(tmp_path, f"backend={backend}")
    assert config.model.tie_embeddings == (not change)
    if backend == "transformers":
        check_tensors_of(config, tmp_path)
    if change:
        with pytest.raises(api.Refusal, match=r"model.tie_embeddings"):
            checked(tmp_path, f"backend={backend} model.tie_embeddings=true")
