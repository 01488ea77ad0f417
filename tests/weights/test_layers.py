"""A config alone gives the layers that transformers builds: at published sizes, resized, and as a miniature."""

import json

import pytest
import torch
import transformers

from primus import api
from primus.config.convert import updated
from primus.errors import Refusal
from primus.families.hugging_face import narrowed, shortened
from primus.families.network import network_of
from primus.plugins import family_of
from primus.weights.architectures import resized_settings
from primus.weights.layers import Attention
from tests.support.full_size import CONFIGS, write_config


def composed(folder, name, line=""):
    return api.compose([f"model={write_config(folder, name)}", "hw=mi355x", *line.split()]).config


def built(model, folder):
    """Returns the parameters of each block that transformers builds on the meta device, and those of the model."""
    (folder / "config.json").write_text(json.dumps(resized_settings(model)))
    with torch.device("meta"):
        own = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    return [sum(map(torch.numel, each.parameters())) for each in (*own.base_model.layers, own)]


def counted(model):
    return [*(layer.parameters for layer in network_of(model).layers), network_of(model).parameters]


@pytest.mark.parametrize("name", CONFIGS)
def test_each_layer_has_the_parameters_that_transformers_gives_it(tmp_path, name):
    whole = composed(tmp_path, name).model
    resized = updated(whole, {"n_layers": 7, "dim": 1536, "ffn_dim": 640, "vocab_size": 1024})
    small = narrowed(shortened(whole, 512))
    for model in (whole, resized, small):
        assert counted(model) == built(model, tmp_path)
    assert len(counted(resized)) == 7 + 1
    assert len(network_of(small).kinds) == len(network_of(whole).kinds) and counted(small)[-1] < 1.2e8


@pytest.mark.parametrize(
    ("name", "total", "active"),
    [("gpt-oss-20b", 20.91, 3.61), ("nemotron-3-nano", 31.6, 3.2), ("gemma-4-26b-a4b", 25.2, 3.8)],
)
def test_the_active_parameters_are_the_published_ones(tmp_path, name, total, active):
    network = network_of(composed(tmp_path, name).model)
    assert (network.parameters / 1e9, network.active / 1e9) == pytest.approx((total, active), rel=0.01)


def test_only_full_attention_costs_more_for_each_token_of_a_longer_sample(tmp_path):
    """GPT-OSS 20B has 12 such layers with 64 heads of 64, and Qwen3.5 27B has 16 with 24 heads of 256."""
    for name, width in {"gpt-oss-20b": 12 * 64 * 64, "qwen3.5-27b": 16 * 24 * 256}.items():
        short, long = (composed(tmp_path, name, f"train.seq_len={length}") for length in (4096, 8192))
        flops = [family_of(each).flops(each)["flops_per_token"] for each in (short, long)]
        assert flops[1] - flops[0] == 12 * width * 4096


def test_nemotrons_depth_cuts_its_pattern(tmp_path):
    model = composed(tmp_path, "nemotron-3-nano", "model.n_layers=6").model
    assert resized_settings(model)["hybrid_override_pattern"] == "MEMEM*"
    assert model.n_moe_layers == 2 and isinstance(network_of(model).layers[-1].mixer, Attention)


def test_a_size_that_no_layer_has_is_refused(tmp_path):
    assert composed(tmp_path, "glm-4.5-air", "model.ffn_dim=64 model.moe.n_dense_layers=2").model.n_moe_layers == 44
    for line in ("model.ffn_dim=64", "model.moe.n_dense_layers=2"):
        with pytest.raises(Refusal, match="has no meaning for gpt-oss-20b"):
            api.plan([f"model={write_config(tmp_path, 'gpt-oss-20b')}", "hw=mi355x", line])


@pytest.mark.parametrize(
    ("name", "line", "message"),
    [
        ("lfm2-1.2b", "model.n_layers=2 lora.rank=4 lora.targets=attention", "has no attention layers"),
        ("lfm2-1.2b", "lora.rank=4 lora.targets=experts", "no routed experts"),
        ("glm-4.5-air", "model.moe.top_k=129", "at most the 128 experts"),
    ],
)
def test_what_the_layers_cannot_do_is_refused_by_the_plan(tmp_path, name, line, message):
    with pytest.raises(Refusal, match=message):
        api.plan([f"model={write_config(tmp_path, name)}", "hw=mi355x", *line.split()])


def test_a_wrapper_decides_whether_the_embeddings_are_tied(tmp_path):
    text = CONFIGS["qwen3.5-27b"]
    for is_tied in (False, True):
        settings = {"model_type": "qwen3_5", "text_config": text, "tie_word_embeddings": is_tied}
        (tmp_path / "config.json").write_text(json.dumps(settings))
        parameters = api.plan([f"model={tmp_path}", "hw=mi355x", "tune=false"]).parameters
        assert parameters == 26_895_998_464 - is_tied * 248320 * 5120
