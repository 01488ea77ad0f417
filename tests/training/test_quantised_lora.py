"""Whole runs of a LoRA on FP8 weights: their checkpoints, resumes and exports."""

from pathlib import Path

import pytest
import torch

from primus.runs.checkpoints import checkpoint_dir
from primus.runs.folder import RunFolder
from primus.training.saved_weights import SavedWeights
from tests.support.chats import write_chats
from tests.support.command import losses, metrics, result
from tests.support.published_models import tensors_in, write_published
from tests.support.ranks import on_ranks
from tests.weights.exporting import adapted, error, export, train

pytestmark = pytest.mark.slow
BACKENDS = ["torchtitan", "transformers"]
LORA = "lora.rank=2 checkpoint.every=1 optimizer.warmup_steps=0 optimizer.min_lr_factor=1 train.local_batch_size=1"


def train_all(root):
    root = Path(root)
    base, chats, pairs = write_published(root / "base", "llama"), root / "chats.jsonl", root / "pairs.jsonl"
    chat = f"data=chat data.path={write_chats(chats, 4)} data.pack=false train.seq_len=100"
    logits = {}
    for backend in BACKENDS:
        line, runs = f"{LORA} precision=fp8 backend={backend}", root / backend
        logits[backend] = train(f"{line} model={base} {chat} train.steps=3", runs / "whole")[0].tolist()
        for steps in (1, 3):
            train(f"{line} model={base} {chat} train.steps={steps}", runs / "resumed")
    fp8, random = f"{LORA} precision=fp8", "model.n_layers=1 train.seq_len=12"
    train(f"{fp8} {random}", root / "random")
    for steps in (1, 2):
        train(f"{fp8} {random} train.steps={steps}", root / "random_resumed")
    train(f"{fp8} model={base} {chat} train.steps=2", root / "changed")
    train(f"{fp8} model={base} {chat} train.steps=3 precision=fp32", root / "changed")
    train(f"model={base} {chat} train.steps=1 train.local_batch_size=1", root / "full")
    train(f"{fp8} checkpoint.init_from={root}/full {chat}", root / "of_a_run")
    train(f"{fp8} model={export(root / 'full', root / 'exported')} {chat}", root / "of_its_export")
    dpo = f"data=preference data.path={write_chats(pairs, 1, pairs=True)} train.seq_len=200"
    train(f"{fp8} backend=transformers model={base} {dpo}", root / "dpo")
    return logits


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("fp8_lora")
    return root, on_ranks(1, train_all, {"all": str(root)}, preload="torchtitan transformers peft")["all"]


@pytest.fixture
def root(trained):
    return trained[0]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_checkpoint_holds_only_the_adapters_and_a_resume_repeats_every_bit(root, backend):
    whole, resumed = (root / backend / name for name in ("whole", "resumed"))
    saved, again = (dict(SavedWeights(checkpoint_dir(RunFolder(each), 3))) for each in (whole, resumed))
    assert {".lora_" in name for name in saved} == {True}
    torch.testing.assert_close(again, saved, rtol=0, atol=0)
    assert (losses(resumed), result(whole)["engine"]["fp8_layers"]) == (losses(whole), 2 * 7)


def test_random_weights_are_saved_as_they_were_rounded_and_so_resume_exactly(root):
    assert losses(root / "random_resumed") == losses(root / "random")


def test_a_resume_may_finish_unquantised(root):
    changed, whole = losses(root / "changed"), losses(root / "torchtitan/whole")
    assert changed[:2] == whole[:2] and changed[2] != whole[2]
    assert changed[2] == pytest.approx(whole[2], rel=0.02)


def test_a_base_in_a_checkpoint_is_quantised_like_one_in_files(root):
    assert losses(root / "of_a_run") == losses(root / "of_its_export")


def test_dpos_reference_is_the_quantised_base(root):
    assert [each["reward_margin"] != pytest.approx(0, abs=1e-5) for each in metrics(root / "dpo")] == [False, True]


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_export_is_for_the_unquantised_base(trained, tmp_path, backend):
    root, logits = trained
    with_peft = adapted(root / "base", export(root / backend / "whole", tmp_path / "adapter"))
    assert 1e-3 < error(with_peft, torch.tensor(logits[backend])) < 0.2
    merged = tensors_in(export(root / backend / "whole", tmp_path / "merged", merge=True))
    torch.testing.assert_close(merged, dict(with_peft.merge_and_unload().state_dict()))
