"""A LoRA trains the rows of the template's tokens that its base never learnt."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch

from primus.training.lora.files import open_pretrained
from primus.training.lora.token_rows import saved_groups
from primus.training.lora.unlearnt_tokens import untrained_rows
from primus.training.patching import replaced
from primus.training.saved_weights import SavedWeights
from tests.backends.test_fine_tuning import line_of, start
from tests.support.chats import marked_by_transformers, read_lines, template, write_chats, write_lines
from tests.support.command import losses
from tests.support.published_models import rewrite, write_published
from tests.support.ranks import on_ranks
from tests.support.tiny_models import load
from tests.support.training import whole
from tests.weights.exporting import train

START, END = 260, 261
LAYOUTS = [
    *(
        f"{backend} {kind} parallelism=fsdp"
        for backend in ("torchtitan", "transformers")
        for kind in ("llama", "qwen3")
    ),
    "torchtitan qwen3 parallelism=ddp",
    "transformers llama train.loss=plain",
]


def never_seen(tensors):
    """Gives all tokens from ChatML's on the same row, as Qwen's base models have it."""
    for name in ("lm_head.weight", "model.embed_tokens.weight"):
        tensors[name][START:] = tensors[name][START].clone()
    return tensors


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Writes chats, and two models that never saw ChatML's tokens. The Qwen3 has a tied embedding."""
    folder = tmp_path_factory.mktemp("rows")
    for kind in ("llama", "qwen3"):
        rewrite(write_published(folder / kind, kind), never_seen)
    write_chats(folder / "chats.jsonl", 8)
    return folder


def gradients_of_rows(line):
    _, engine, loader = start(line)
    engine.step(loader.next_step())
    tables = [each for part in engine._parts for each in part.parameters() if len(each) == 272]
    assert {each.grad is None for each in tables} == {True}
    return [whole(each.grad).tolist() for name, each in engine.trained_parameters().items() if "lora_rows" in name]


@pytest.fixture(scope="module")
def gradients(files):
    more = "lora.rank=2 train.loss=fused train.local_batch_size=1 optimizer.max_grad_norm=1e9"
    cases = {each: line_of(files, each.rpartition(" ")[0], f"{more} {each.split()[2]}") for each in LAYOUTS}
    return on_ranks(2, gradients_of_rows, cases, preload="torchtitan transformers peft")


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_on_two_ranks_the_rows_get_the_gradient_that_transformers_gives_them(files, gradients, layout):
    import transformers

    model, total, count = load(files / layout.split()[1]), 0, 0
    tokenizer = transformers.AutoTokenizer.from_pretrained(files / "llama")
    for record in read_lines(files / "chats.jsonl"):
        ids, mask = map(torch.tensor, marked_by_transformers(tokenizer, "chatml", record["messages"]))
        total += model(input_ids=ids[None], labels=ids.masked_fill(mask == 0, -100)[None]).loss * mask.sum()
        count += mask.sum()
    tables = list(dict.fromkeys([model.model.embed_tokens.weight, model.lm_head.weight]))
    expected = torch.stack([each[[START, END]] for each in torch.autograd.grad(total / count, tables)])
    torch.testing.assert_close(torch.tensor(gradients[layout]), expected, atol=1e-5, rtol=1e-4)


def teach(case):
    files, root = map(Path, case)
    sky = write_lines(root / "sky.jsonl", [{"prompt": "Sky?", "completion": "Blue"}])
    data = f"data=chat data.path={sky} data.pack=false train.seq_len=64 train.local_batch_size=1"
    line = f"model={files}/llama {data} lora.rank=8 train.steps=40 checkpoint.every=38 generate.every=40"
    line += " generate.max_tokens=8"

    def resumed(run):
        shutil.rmtree(shutil.copytree(root / run, root / f"{run}-resumed") / "checkpoints/step-40")
        (root / f"{run}-resumed/result.json").unlink()
        train(line, root / f"{run}-resumed")

    notes = train(line, root / "rows")[1]
    with replaced("primus.training.lora.unlearnt_tokens", _choose=lambda *_: []):  # as an earlier release trained it
        train(line, root / "frozen")
    resumed("rows")
    resumed("frozen")
    (root / "other.jinja").write_text(template("gemma"))
    train(f"checkpoint.init_from={root}/rows {data} data.chat_template={root}/other.jinja", root / "next")
    return notes


@pytest.fixture(scope="module")
def taught(files, tmp_path_factory):
    root = tmp_path_factory.mktemp("taught")
    return root, on_ranks(1, teach, {"all": [str(files), str(root)]}, preload="torchtitan transformers peft")["all"]


@pytest.mark.slow
def test_the_model_learns_to_stop_as_it_cannot_without_them_and_the_run_names_the_tokens(taught):
    root, notes = taught
    with_rows, without = (read_lines(root / run / "generations.jsonl")[-1] for run in ("rows", "frozen"))
    assert (with_rows["text"], with_rows["finish_reason"], with_rows["tokens"]) == ("Blue", "stop", 5)
    assert losses(root / "rows")[-1] < losses(root / "frozen")[-1] / 2 and without["text"].startswith("Blue")
    assert any("never saw <|im_start|>, <|im_end|> in training" in note for note in notes)


@pytest.mark.slow
@pytest.mark.parametrize("run", ["rows", "frozen"])
def test_a_run_resumes_with_the_rows_that_it_began_with(taught, run):
    assert losses(taught[0] / f"{run}-resumed") == losses(taught[0] / run)


@pytest.mark.slow
def test_a_run_that_goes_on_with_the_adapter_adds_the_tokens_of_its_own_template(taught):
    before, after = (SavedWeights(taught[0] / run) for run in ("rows/checkpoints/step-40", "next/checkpoints/step-2"))
    assert saved_groups(after) == [[START, END], [268, 269]]
    assert torch.equal(after["tok_embeddings.lora_rows.0"], before["tok_embeddings.lora_rows.0"])  # unused now


def test_rows_are_untrained_if_they_lie_together_or_at_zero_or_at_the_mean():
    torch.manual_seed(0)
    table = torch.randn(9000, 64) + 1
    table[[1, 8999]] = table[1] + 0.02 * torch.randn(2, 64)
    table[2], table[3] = 0.02 * torch.randn(64), table.mean(0)
    assert untrained_rows(table.bfloat16(), [0, 1, 2, 3, 4, 8500, 8999], torch.device("cpu")) == {1, 2, 3, 8999}


@pytest.mark.parametrize(("kind", "tokens"), [("qwen3", [3, 1]), ("llama", {"embed_tokens": [3], "lm_head": [5, 2]})])
def test_an_adapter_to_which_peft_gave_token_rows_is_added_in_as_peft_adds_it(files, tmp_path, kind, tokens):
    model = peft.get_peft_model(
        load(files / kind), peft.LoraConfig(target_modules=["v_proj"], trainable_token_indices=tokens)
    )
    for weight in filter(lambda each: each.requires_grad, model.parameters()):
        weight.data.normal_()
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    assert json.loads((tmp_path / "adapter_config.json").read_text())["trainable_token_indices"] == tokens
    found = {name: file.get_tensor(name) for name, file in open_pretrained(tmp_path).items()}
    torch.testing.assert_close(found, dict(model.merge_and_unload().state_dict()))
