"""Megatron's parameters as pieces of the weights of `transformers`."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from primus.backends.megatron.weights import Held, Place, as_pieces, bands_of, rectangles
from primus.errors import RunFailure
from tests.support.configs import resolved


@given(st.integers(0, 60), st.integers(0, 60), st.integers(1, 12))
def test_at_most_three_rectangles_cover_a_run_of_elements_in_order(start, stop, columns):
    matrix = torch.arange(60 * columns).view(60, columns)
    found = [matrix[row : row + rows, at : at + width] for row, at, rows, width in rectangles(start, stop, columns)]
    assert [each for block in found for each in block.flatten().tolist()] == list(range(start, stop))
    assert len(found) <= 3


def test_shards_that_end_inside_a_row_rebuild_queries_keys_and_values():
    model = resolved("model.dim=8 model.n_heads=4 model.n_kv_heads=2").model
    whole = {kind: torch.randn(rows, 8) for kind, rows in (("q", 8), ("k", 4), ("v", 4))}
    interleaved = torch.cat([each.view(2, -1, 8) for each in whole.values()], dim=1).view(16, 8)
    bands = bands_of("decoder.layers.0.self_attention.linear_qkv.weight", (16, 8), model, Place())
    flat = torch.zeros(128)
    for start, stop in ((0, 37), (37, 39), (39, 128)):
        for name, pieces in as_pieces([Held(bands, 8, start, flat[start:stop])]).items():
            pieces.fill_from(whole[name.split(".")[-2][0]])
    assert torch.equal(flat.view(16, 8), interleaved)


@pytest.mark.parametrize(
    ("model", "with_te", "local"),
    [
        ("llama3_tiny", "self_attention.linear_qkv.layer_norm_weight", "input_layernorm.weight"),
        ("llama3_tiny", "mlp.linear_fc1.layer_norm_weight", "pre_mlp_layernorm.weight"),
        ("deepseek_v3_tiny", "self_attention.linear_q_up_proj.layer_norm_weight", "self_attention.q_layernorm.weight"),
        (
            "deepseek_v3_tiny",
            "self_attention.linear_kv_up_proj.layer_norm_weight",
            "self_attention.kv_layernorm.weight",
        ),
        ("deepseek_v3_tiny", "mlp.experts.linear_fc1.weight0", "mlp.experts.local_experts.0.linear_fc1.weight"),
        ("deepseek_v3_tiny", "mlp.experts.linear_fc2.weight11", "mlp.experts.local_experts.11.linear_fc2.weight"),
    ],
)
def test_transformer_engines_parameters_are_saved_as_the_local_layers_are(model, with_te, local):
    shape, place = (64,) if "norm" in local else (64, 32), Place(1, 2, True, first_layer=2, first_expert=4)
    theirs, ours = (
        bands_of(f"decoder.layers.1.{name}", shape, resolved(f"model={model}").model, place)
        for name in (with_te, local)
    )
    assert theirs == ours


def test_a_parameter_that_could_not_be_saved_stops_the_run():
    with pytest.raises(RunFailure, match=r"linear_qkv\.bias"):
        bands_of("decoder.layers.0.self_attention.linear_qkv.bias", (8,), resolved().model, Place())
