"""An export can replace its base: through several runs, in its types, and whatever has become of that base."""

import json
import math
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers

from primus import api
from primus.training.lora.files import open_pretrained
from primus.training.patching import replaced
from primus.worker import loop
from tests.support.chats import write_chats
from tests.support.command import primus
from tests.support.published_models import rewrite, tensors_in, write_published
from tests.support.ranks import on_ranks
from tests.weights.exporting import adapted, error, export, in_its_class, train

pytestmark = pytest.mark.slow
MOCK = "train.seq_len=16 train.local_batch_size=1 checkpoint.every=1"
NORM = "model.norm.weight"


def in_bf16(tensors):
    """Casts all but the last norm to BF16, since some models are published with a few small tensors in float32."""
    return {name: each if name == NORM else each.bfloat16() for name, each in tensors.items()}


def with_repeated_rows(tensors):
    """Gives all tokens from ChatML's on the same row, as in a base model that never saw them."""
    for name in ("lm_head.weight", "model.embed_tokens.weight"):
        tensors[name][260:] = tensors[name][260].clone()
    return tensors


def train_all(root):
    root = Path(root)
    chat = f"data=chat data.path={write_chats(root / 'chats.jsonl', 2)} data.pack=false train.seq_len=80"
    tower, drafts = write_published(root / "tower", "qwen3_5"), write_published(root / "drafts", "deepseek_v3")
    half = rewrite(write_published(root / "half", "llama"), in_bf16, dtype="bfloat16")
    tied = rewrite(write_published(root / "tied", "llama"), with_repeated_rows, tie_word_embeddings=True)
    unbounded = rewrite(write_published(root / "unbounded", "nemotron_h"), time_step_limit=[0.0, math.inf])
    lines = {
        "unbounded": f"model={unbounded} {MOCK}",
        "first": f"model={tower} {MOCK}",
        "second": f"checkpoint.init_from={root}/runs/first {MOCK}",
        "lora": f"checkpoint.init_from={root}/runs/second/checkpoints/step-1 {chat} lora.rank=2",
        "torchtitan": f"model={drafts} {MOCK}",
        "transformers": f"checkpoint.init_from={root}/runs/torchtitan backend=transformers {MOCK}",
        "bf16": f"model={half} {MOCK} precision=bf16",
        "fp32": f"model={half} {MOCK}",
        "tied torchtitan": f"model={tied} {chat} lora.rank=2",
        "tied transformers": f"model={tied} {chat} lora.rank=2 backend=transformers",
    }
    logits = {name: train(line, root / "runs" / name)[0].tolist() for name, line in lines.items()}
    of_format_2 = {"base/config.json": (tower / "config.json").read_bytes()}
    with replaced(loop, keep_base=lambda _: of_format_2):
        logits["earlier"] = train(lines["first"], root / "runs/earlier")[0].tolist()
    return logits


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("exports")
    logits = on_ranks(1, train_all, {"all": str(root)}, preload="torchtitan transformers peft")["all"]
    return root, {name: torch.tensor(each) for name, each in logits.items()}


@pytest.fixture
def root(trained):
    return trained[0]


@pytest.fixture
def logits(trained):
    return trained[1]


@pytest.fixture
def away(root, tmp_path):
    """Yields a function that moves a folder out of its place until the test ends, and returns where it is."""
    moved = {}

    def move(name):
        return moved.setdefault(root / name, (root / name).rename(tmp_path / f"moved-{len(moved)}"))

    yield move
    for place, folder in moved.items():
        shutil.rmtree(place, ignore_errors=True)
        folder.rename(place)


def assert_carries(folder, base, part):
    ours, theirs = tensors_in(folder), tensors_in(base)
    assert ours.keys() == theirs.keys()
    assert {torch.equal(ours[name], theirs[name]) for name in theirs if part in name} == {True}


def test_a_config_with_a_bare_infinity_exports_with_it(root, tmp_path):
    out = export(root / "runs/unbounded", tmp_path / "out", dtype="bfloat16")
    assert json.loads((out / "config.json").read_text())["time_step_limit"] == [0.0, math.inf]


@pytest.mark.parametrize(
    ("run", "parent", "base", "part"),
    [("second", "first", "tower", "visual"), ("transformers", "torchtitan", "drafts", "layers.2.")],
)
def test_a_run_from_a_run_replaces_the_first_ones_base_when_both_are_gone(
    root, logits, away, tmp_path, run, parent, base, part
):
    base, _ = away(base), away(f"runs/{parent}")
    out = export(root / "runs" / run, tmp_path / "out")
    assert_carries(out, base, part)
    assert error(in_its_class(out, like=base), logits[run]) < 1e-5
    assert {file.name for file in out.iterdir()} == {file.name for file in base.iterdir()} - {"notes.txt"}


def test_an_adapter_of_a_run_brings_the_step_that_it_was_trained_on(root, logits, tmp_path):
    out = export(root / "runs/lora", tmp_path / "out")
    assert error(peft.AutoPeftModel.from_pretrained(out), logits["lora"]) < 1e-5
    assert error(adapted(export(root / "runs/second", tmp_path / "newest"), out), logits["lora"]) > 1e-2
    assert_carries(out / "base", root / "tower", "visual")

    merged = tensors_in(export(root / "runs/lora", tmp_path / "merged", merge=True))
    files = open_pretrained(out.rename(tmp_path / "elsewhere"))
    torch.testing.assert_close({name: file.get_tensor(name) for name, file in files.items()}, merged)


@pytest.mark.parametrize(("run", "base"), [("lora", "runs/second"), ("tied torchtitan", "tied")])
@pytest.mark.parametrize("how", [[], ["--merge"]])
def test_a_lora_whose_base_is_needed_and_gone_is_refused(root, away, tmp_path, run, base, how):
    away(base)
    done = primus(["export", root / "runs" / run, "--to", tmp_path / "new/out", *how])
    assert (done.status, "is gone" in done.stderr, (tmp_path / "new").exists()) == (2, True, False)


def test_untrained_tensors_come_from_the_base_if_the_run_has_lost_them_but_only_as_they_were(root, away, tmp_path):
    away("runs/first/untrained")
    assert_carries(export(root / "runs/first", tmp_path / "out"), root / "tower", "visual")
    changed = shutil.copytree(away("tower"), root / "tower")
    rewrite(changed, lambda tensors: {name: each + ("visual" in name) for name, each in tensors.items()})
    with pytest.raises(api.Refusal, match=r"model.visual \(21 tensors\).*has changed"):
        export(root / "runs/first", tmp_path / "other")


def test_a_run_that_kept_only_its_bases_config_needs_that_base_for_the_rest(root, logits, away, tmp_path):
    assert_carries(export(root / "runs/earlier", tmp_path / "out"), root / "tower", "visual")
    away("tower")
    with pytest.raises(api.Refusal, match="add --allow-inexact to export"):
        export(root / "runs/earlier", tmp_path / "alone")
    alone = export(root / "runs/earlier", tmp_path / "alone", allow_inexact=True, warn=lambda _: None)
    assert error(in_its_class(alone), logits["earlier"]) < 1e-5
    assert transformers.AutoConfig.from_pretrained(alone).mtp_num_hidden_layers == 0


@pytest.mark.parametrize(
    ("run", "asked", "expected"),
    [
        ("bf16", None, "bfloat16"),
        ("fp32", None, "float32"),
        ("bf16", "float32", "float32"),
        ("fp32", "bfloat16", "bfloat16"),
    ],
)
def test_tensors_have_the_bases_types_unless_the_run_was_more_exact(root, tmp_path, run, asked, expected):
    out = export(root / "runs" / run, tmp_path / "out", dtype=asked)
    types = {name: each.dtype for name, each in tensors_in(out).items()}
    assert (types.pop(NORM), set(types.values())) == (torch.float32, {getattr(torch, expected)})
    assert transformers.AutoConfig.from_pretrained(out).dtype == getattr(torch, expected)


def without_tower(tensors):
    return {name: each for name, each in tensors.items() if "merger.norm.bias" not in name}


@pytest.mark.parametrize(
    ("spoil", "expected"),
    [
        (lambda draft: rewrite(draft, without_tower), "it lacks model.visual.merger.norm.bias"),
        (
            lambda draft: rewrite(draft, lambda own: own | {"more": torch.ones(1)}),
            "it has more, which the base has not",
        ),
        (lambda draft: rewrite(draft, lambda own: {name: -own[name] for name in own}), "though it was not trained"),
        (lambda draft: rewrite(draft, in_bf16), "is in BF16, and was in F32"),
        (lambda draft: rewrite(draft, architectures=["Qwen3_5ForCausalLM"]), "its config's architectures"),
        (lambda draft: rewrite(draft, vision_config={}), "its config's vision_config"),
        (lambda draft: (draft / "preprocessor_config.json").unlink(), "it lacks preprocessor_config.json"),
    ],
)
def test_an_export_that_differs_from_its_base_without_reason_fails_and_is_not_kept(root, tmp_path, spoil, expected):
    with pytest.raises(api.RunFailure, match=expected):
        export(root / "runs/first", tmp_path / "out", spoil)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("backend", ["torchtitan", "transformers"])
def test_an_output_layer_that_the_config_calls_tied_is_kept_as_transformers_keeps_it(root, logits, tmp_path, backend):
    run, ours = root / f"runs/tied {backend}", logits[f"tied {backend}"]
    assert error(adapted(root / "tied", export(run, tmp_path / "adapter")), ours) < 1e-5
    merged = export(run, tmp_path / "merged", merge=True)
    assert error(in_its_class(merged), ours) < 1e-5
    assert json.loads((merged / "config.json").read_text())["tie_word_embeddings"] is False
    files = open_pretrained(tmp_path / "adapter")
    torch.testing.assert_close({name: file.get_tensor(name) for name, file in files.items()}, tensors_in(merged))
