"""Adapters that peft wrote, as a model to start from."""

import json

import peft
import pytest
import torch

from primus import api
from primus.training.lora.files import open_pretrained
from tests.support.tiny_models import load, write_model


def write_adapter(tmp_path, **options):
    base = write_model(tmp_path / "base", "llama")
    settings = peft.LoraConfig(r=4, lora_alpha=6, target_modules=["v_proj", "lm_head"], **options)
    model = peft.get_peft_model(load(base), settings)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    return tmp_path / "adapter", model


@pytest.mark.parametrize("use_rslora", [False, True])
def test_an_adapter_names_its_bases_shape_and_tokenizer_and_is_added_in_as_peft_adds_it(tmp_path, use_rslora):
    folder, model = write_adapter(tmp_path, use_rslora=use_rslora, init_lora_weights=False)
    config = api.check(api.compose([f"checkpoint.init_from={folder}", "hw=cpu"])).config
    assert (config.model.dim, config.data.tokenizer) == (64, str(tmp_path / "base"))
    files, expected = open_pretrained(folder), dict(model.merge_and_unload().state_dict())
    torch.testing.assert_close({name: file.get_tensor(name) for name, file in files.items()}, expected)
    torch.testing.assert_close({name: file.get_slice(name)[:] for name, file in files.items()}, expected)  # as Megatron


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "sets use_dora"),
        ({"init_lora_weights": "pissa_niter_4"}, "sets init_lora_weights"),
        ({"target_parameters": ["mlp.gate.weight"]}, "target_parameters named weight, and Primus applies only"),
        ({"peft_type": "IA3"}, "does not describe a LoRA"),
        ({"base_model_name_or_path": None}, "names no model"),
        ({"base_model_name_or_path": "/no/such/model"}, "no model is there"),
    ],
)
def test_an_adapter_that_would_be_applied_wrongly_is_refused(tmp_path, changes, message):
    file = write_adapter(tmp_path)[0] / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    with pytest.raises(api.Refusal, match=message):
        api.plan([f"model={file.parent}"])
