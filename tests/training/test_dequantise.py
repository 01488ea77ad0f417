"""Each quantised format reads as the weights that its definition gives, and files that do not add up are refused."""

import json

import pytest
import torch
from safetensors.torch import save_file

from primus.errors import Refusal
from primus.training import dequantise
from primus.training.dequantise import open_model
from primus.weights.quantised_tensors import plain_tensors
from tests.support.published_models import rewrite, tensors_in
from tests.support.quantised_models import FORMATS, compressed, in_words, write_quantised

LAYER, EXPERTS = "model.layers.0.mlp.up_proj", "model.layers.0.mlp.experts.down_proj"
WEIGHT = f"{LAYER}.weight"


def written(folder, form, name=WEIGHT, shape=(50, 96)):
    """Returns the folders of a quantised weight and of its twin. Its blocks differ widely in size."""
    torch.manual_seed(0)
    weight = torch.randn(shape) * torch.linspace(0.1, 9, shape[-1]) * torch.linspace(5, 0.2, shape[-2])[:, None]
    (twin := folder / "twin").mkdir()
    save_file({name: weight, "model.norm.weight": torch.ones(3)}, twin / "model.safetensors")
    (twin / "config.json").write_text("{}")
    return write_quantised(twin, folder / "quantised", form), twin


@pytest.mark.parametrize(
    ("form", "name", "shape"),
    [
        *((form, WEIGHT, (50, 96)) for form in FORMATS if form != "mxfp4"),
        ("block_fp8", WEIGHT, (36, 60)),  # a block's size cannot be told from the number of scales
        ("block_fp8", EXPERTS, (5, 50, 96)),
        ("mxfp4", EXPERTS, (5, 64, 64)),
        ("mxfp4", EXPERTS, (5, 96, 40)),
    ],
)
def test_a_quantised_weight_and_any_region_of_it_read_as_its_twin(form, name, shape, tmp_path, monkeypatch):
    monkeypatch.setattr(dequantise, "_VALUES_AT_ONCE", 700)
    quantised, twin = written(tmp_path, form, name, shape)
    files, expected = open_model(quantised), tensors_in(twin)
    assert files.keys() == expected.keys()
    assert torch.equal(files[name].get_tensor(name).float(), expected[name])
    region = slice(3, 31), slice(7, 45)
    assert torch.equal(files[name].get_slice(name)[region].float(), expected[name][region])


def test_the_fixtures_pack_integers_as_compressed_tensors_does():
    # The word is what `pack_to_int32` of compressed-tensors 0.21 returns for this row.
    assert in_words(torch.tensor([[-8, -1, 0, 1, 2, 3, -5, 7]]), 4).tolist() == [[-205875088]]


def test_each_layer_takes_the_group_of_the_config_that_fits_it(tmp_path):
    quantised, twin = written(tmp_path, "int4")
    stated = json.loads((quantised / "config.json").read_text())["quantization_config"]
    # Eight bits in groups of 16 give as many words and scales as four bits in groups of 32.
    other = compressed("pack-quantized", "int", 8, "group", group_size=16)["config_groups"]["group_0"]
    stated["config_groups"] = {"other": other} | stated["config_groups"]
    files = open_model(rewrite(quantised, quantization_config=stated))
    assert torch.equal(files[WEIGHT].get_tensor(WEIGHT), tensors_in(twin)[WEIGHT])


def without(ending):
    return lambda tensors: {name: each for name, each in tensors.items() if not name.endswith(ending)}


def as_modelopt_writes(tensors):
    """Gives FP4 values their weight's own name. ModelOpt may state its method in another file than the config."""
    return {name.removesuffix("_packed"): each for name, each in tensors.items()}


def with_plain_values(tensors):
    return tensors | {WEIGHT: tensors[WEIGHT].bfloat16()}


@pytest.mark.parametrize(
    ("form", "change", "stated", "message"),
    [
        ("block_fp8", without("_scale_inv"), {}, f"has no scale for {WEIGHT}"),
        ("int4", without("_scale"), {}, f"has no scale for {WEIGHT}_packed"),
        ("int8", without("_zero_point"), {}, f"has no {WEIGHT}_zero_point"),
        ("nvfp4", without("weight_global_scale"), {}, f"has no {WEIGHT}_global_scale"),
        ("int8", lambda own: own | {f"{WEIGHT}_zero_point": torch.zeros(7)}, {}, "does not fit its weight"),
        ("block_fp8", dict, {"weight_block_size": [128, 128]}, r"scales of \[3, 3\].*each 128 x 128 block"),
        ("block_fp8", dict, {"weight_block_size": "large"}, "cannot be read"),
        ("int4", dict, FORMATS["nvfp4"][1], "says FP4"),
        ("block_fp8", dict, None, "has no quantization_config"),
        ("nvfp4", as_modelopt_writes, None, "has no quantization_config"),
        ("block_fp8", with_plain_values, {}, "belongs to no quantised weight"),
        ("block_fp8", lambda tensors: without("_inv")(with_plain_values(tensors)), {}, "none of its tensors is"),
        ("int4", dict, {"quant_method": "gptq"}, "quantised by gptq"),
        ("int4", dict, {"format": "marlin-24"}, "the format marlin-24"),
        ("int4", dict, {"sparsity_config": {"format": "sparse-bitmask"}}, "sparse format"),
        ("int4", dict, {"transform_config": {"config_groups": {}}}, "rotated weights"),
        ("int4", dict, compressed("pack-quantized", "int", 3, "channel"), "3-bit int weights"),
    ],
)
def test_files_that_do_not_add_up_are_refused_with_the_cause(form, change, stated, message, tmp_path):
    quantised, _ = written(tmp_path, form)
    rewrite(quantised, change, quantization_config=None if stated is None else FORMATS[form][1] | stated)
    with pytest.raises(Refusal, match=message):
        plain_tensors(quantised)
