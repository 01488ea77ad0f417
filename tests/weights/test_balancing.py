"""Which balancing a run gets unasked, and that transformers can express the model that it trains."""

import json

import pytest

from primus import api
from primus.weights.hf_config import differences, hf_config

TEXT = "data=text data.path=README.md"
BY_SIZES = "model=qwen3_tiny model.moe.n_experts=8"


def balancing(line):
    moe = (config := api.plan(f"hw=mi355x {line}".split()).config).model.moe
    return config, (moe.bias_rate, moe.aux_loss, moe.aux_scope if moe.aux_loss else None)


@pytest.mark.parametrize(
    ("model", "published"),
    [
        ("model=deepseek_v3_16b", (0, 0.001, "sample")),
        ("model=deepseek_v3_236b nodes=8", (0, 0.001, "sample")),
        ("model=deepseek_v3_671b nodes=16", (0.001, 0, None)),
        ("model=qwen3_30b_a3b", (0, 0.001, "layer")),
        (BY_SIZES, (0, 0.001, "layer")),
    ],
)
def test_on_real_data_a_model_is_balanced_as_published_and_its_export_is_exact(model, published):
    config, found = balancing(f"{model} {TEXT}")
    assert (found, differences(config.model)) == (published, [])


@pytest.mark.parametrize("model", ["model=deepseek_v3_16b", BY_SIZES])
def test_a_benchmark_keeps_amds_bias_unless_it_can_be_exported(model):
    assert balancing(model)[1] == (0.001, 0, None)
    assert differences(balancing(f"{model} checkpoint.every=5")[0].model) == []


@pytest.mark.parametrize(
    ("model", "fields", "backend", "published"),
    [
        ("qwen3_30b_a3b", {"router_aux_loss_coef": 0.02}, "torchtitan", (0, 0.02, "model")),
        ("deepseek_v3_236b", {"aux_loss_alpha": 0.003, "seq_aux": False}, "torchtitan", (0, 0.003, "layer")),
        (
            "qwen3_30b_a3b",
            {"model_type": "gpt_oss", "router_aux_loss_coef": 0.9},
            "transformers",
            (0.001, 0.001, "model"),
        ),
    ],
)
def test_a_named_model_takes_the_weight_of_its_config(tmp_path, model, fields, backend, published):
    shape = balancing(f"model={model} nodes=8")[0]
    (tmp_path / "config.json").write_text(json.dumps(hf_config(shape) | fields))
    config, found = balancing(f"model={tmp_path} nodes=8")
    assert (config.backend.name, found) == (backend, published)
