"""A multimodal wrapper trains in its own class without its towers, which its export has all the same."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers

from primus import api
from primus.backends.transformers import model as building
from primus.training.patching import replaced
from primus.training.saved_weights import SavedWeights
from tests.support.chats import write_chat_tokenizer
from tests.support.command import metrics, result
from tests.support.loop import resume_copy
from tests.support.published_models import rewrite, tensors_in, write_published
from tests.support.ranks import on_ranks
from tests.support.tiny_models import SIZES
from tests.weights.exporting import adapted, error, export, in_its_class, train

pytestmark = pytest.mark.slow
MOCK = "train.seq_len=16 train.local_batch_size=1 checkpoint.every=1 optimizer.weight_decay=0.5"


def is_in_tower(name):
    return "vision_tower" in name or "projector" in name


def as_mistral_small(folder):
    """Gives a model Mistral Small 3.1's form: its own output layer, BF16, and a config that says nothing of a tie."""
    settings = json.loads((folder / "config.json").read_text())
    for fields in (settings, settings["text_config"]):
        fields.pop("tie_word_embeddings", None)
    (folder / "config.json").write_text(json.dumps(settings))
    head = {"language_model.lm_head.weight": torch.randn(272, 64) / 8}
    return rewrite(folder, lambda tensors: {name: each.bfloat16() for name, each in (tensors | head).items()})


def write_mllama(folder):
    """Writes a Llama 3.2 Vision. It trains through a class for its text, whose config is in no table of the library."""
    text = SIZES | {"cross_attention_layers": [1], "pad_token_id": 259}
    vision = {"hidden_size": 16, "intermediate_size": 16, "attention_heads": 2, "image_size": 28}
    vision |= {"num_hidden_layers": 1, "num_global_layers": 1, "vision_output_dim": 32}
    config = transformers.MllamaConfig(text_config=text, vision_config=vision)
    transformers.MllamaForConditionalGeneration(config).save_pretrained(folder)
    return write_chat_tokenizer(folder)


def train_all(root):
    root = Path(root)
    mistral, gemma = (
        as_mistral_small(write_published(root / "mistral", "mistral3")),
        write_published(root / "gemma", "gemma3"),
    )
    lines = {"whole": "", "lora": "lora.rank=2", "scratch": "checkpoint.init_from=null"}
    logits = {name: train(f"model={mistral} {MOCK} {line}", root / name)[0] for name, line in lines.items()}
    logits["mllama"] = train(f"model={write_mllama(root / 'mllama-base')} {MOCK} lora.rank=2", root / "mllama")[0]
    with replaced(building, remove_towers=lambda _: None):  # as the last release built Gemma
        logits["earlier"] = train(f"model={gemma} {MOCK}", root / "earlier")[0]
    shutil.move(gemma, root / "moved")
    assert resume_copy(root / "earlier", root / "resumed", 1)["failure"] is None
    return {name: each.tolist() for name, each in logits.items()}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("towers")
    logits = on_ranks(1, train_all, {"all": str(root)}, preload="torchtitan transformers peft")["all"]
    return root, {name: torch.tensor(each) for name, each in logits.items()}


def assert_has_the_towers_of(base, folder):
    ours, theirs = ({name: each for name, each in tensors_in(at).items() if is_in_tower(name)} for at in (folder, base))
    assert theirs
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_a_wrapper_trains_in_its_own_class_and_holds_nothing_of_its_tower(trained, tmp_path):
    root, logits = trained
    base, facts = tensors_in(root / "mistral"), result(root / "whole")["engine"]
    assert facts["model_class"] == "Mistral3ForConditionalGeneration"
    assert facts["parameters"] == sum(each.numel() for name, each in base.items() if not is_in_tower(name))
    assert b"vision" not in (root / "whole/checkpoints/step-2/.metadata").read_bytes()
    assert_has_the_towers_of(root / "mistral", out := export(root / "whole", tmp_path / "out"))
    assert error(in_its_class(out), logits["whole"]) < 2e-5


def test_peft_finds_the_class_of_a_wrapper_that_is_in_no_table_of_causal_models(trained, tmp_path):
    root, logits = trained
    model = peft.AutoPeftModel.from_pretrained(export(root / "lora", tmp_path / "adapter"), dtype=torch.float32)
    assert error(model, logits["lora"]) < 2e-5
    assert not any(is_in_tower(name) for name, _ in model.named_parameters() if "lora_" in name)
    assert_has_the_towers_of(root / "mistral", export(root / "lora", tmp_path / "merged", merge=True, dtype="bfloat16"))


def test_an_adapter_that_was_trained_on_the_text_class_fits_the_bases_class(trained, tmp_path):
    root, logits = trained
    assert error(adapted(root / "mllama-base", export(root / "mllama", tmp_path / "adapter")), logits["mllama"]) < 2e-5


def test_a_wrapper_from_random_weights_exports_whole(trained, tmp_path):
    root, logits = trained
    assert error(in_its_class(export(root / "scratch", tmp_path / "out")), logits["scratch"]) < 2e-5


@pytest.mark.parametrize("run", ["earlier", "resumed"])
def test_a_run_whose_checkpoints_held_the_tower_resumes_and_exports_it_without_its_base(trained, tmp_path, run):
    root, logits = trained
    assert any(map(is_in_tower, SavedWeights(root / run / "checkpoints/step-2"))) == (run == "earlier")
    assert metrics(root / run)[-1]["loss"] == metrics(root / "earlier")[-1]["loss"]
    assert_has_the_towers_of(root / "moved", out := export(root / run, tmp_path / "out"))
    assert error(in_its_class(out), logits["earlier"]) < 2e-5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda own: {"model_type": "instructblip"}, "no causal language model on text alone"),
        (lambda own: {"text_config": own["text_config"] | {"model_type": "mistral99"}}, "wraps a mistral99 model"),
    ],
)
def test_a_wrapper_that_cannot_train_on_text_is_refused_by_the_plan(trained, tmp_path, change, message):
    settings = json.loads((trained[0] / "mistral/config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(settings | change(settings)))
    with pytest.raises(api.Refusal, match=message):
        api.plan([f"model={tmp_path}"])
