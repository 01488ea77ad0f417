"""Weights in from `transformers` and out to it, judged by what `transformers` computes."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from primus import api
from primus.data.base import open_loader
from primus.runs.folder import RunFolder
from primus.weights.export_options import ExportOptions
from tests.support.command import metrics, primus, succeed, write_prose
from tests.support.configs import SMALL
from tests.support.ranks import on_ranks
from tests.support.training import build, whole

pytestmark = pytest.mark.slow
QWEN_MOE = "model=qwen3_tiny model.moe.n_experts=4 model.moe.top_k=2 model.moe.ffn_dim=32 model.moe.normalize=true"
DEEPSEEK = "model=deepseek_v3_tiny model.moe.bias_rate=0.02"
# Each model is saved under another layout.
EXACT = {
    "llama": "model=llama3_tiny model.rope_original_len=16 parallelism.tp=2",
    "llama_tied": "model=llama3_tiny model.tie_embeddings=true model.rope_scaling=1",
    "qwen": "model=qwen3_tiny parallelism.pp=2",
    "qwen_tied": "model=qwen3_tiny model.tie_embeddings=true parallelism=ddp",
    "qwen_moe": f"{QWEN_MOE} model.moe.bias_rate=0 parallelism.ep=2",
    "deepseek": DEEPSEEK,
    "deepseek_short_yarn": f"{DEEPSEEK} model.rope_original_len=64 model.mla.yarn=true",
    "deepseek_long_plain": f"{DEEPSEEK} model.rope_original_len=16 model.mla.yarn=false",
    "deepseek_yarn": f"{DEEPSEEK} model.rope_original_len=16 model.mla.yarn_mscale=0.7 model.mla.q_rank=32 "
    "model.moe.n_groups=4 model.moe.top_groups=2 model.moe.scale=2.5",
    "deepseek_softmax": f"{DEEPSEEK} model.moe.score=softmax model.moe.normalize=false model.moe.bias_rate=0",
}
INEXACT = {
    "qwen_bias": f"{QWEN_MOE} model.moe.bias_rate=0.001",
    "softmax_bias": f"{DEEPSEEK} model.moe.score=softmax model.moe.normalize=false",
}
TOKENS = torch.arange(64).view(2, 32) * 37 % 512


def overrides(name):
    return f"{(EXACT | INEXACT)[name]} {SMALL} optimizer.lr=0.02 checkpoint.every=5"


def train_and_save(case):
    """Runs the real loop, and returns the logits of the weights that it saved."""
    import torch.distributed.checkpoint as dcp

    from primus.backends.torchtitan.models import build_model, job_config, model_args
    from tests.support.loop import run

    line, path = case
    assert run(line, path)["failure"] is None
    config = RunFolder(Path(path)).read_config()
    args = model_args(config)
    args.update_from_config(job_config(config))
    model = build_model(config, args)
    state = {f"model.{name}": tensor for name, tensor in model.state_dict().items()}
    if config.model.tie_embeddings:
        del state["model.output.weight"]
    dcp.load(state, checkpoint_id=f"{path}/checkpoints/step-5")
    return model(TOKENS).tolist()


def loads_back(case):
    """Loads the export into a sharded model, and returns for each weight whether it equals the checkpoint's."""
    from primus.training.saved_weights import SavedWeights

    line, path = case
    _, engine, _ = build(f"{line} checkpoint.init_from={path}-export")
    engine.load_pretrained(Path(f"{path}-export"))
    saved = SavedWeights(Path(path, "checkpoints", "step-5"))
    return {name: torch.equal(whole(tensor), saved[name]) for name, tensor in engine.weights().items()}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    return root, on_ranks(2, train_and_save, {name: [overrides(name), str(root / name)] for name in EXACT | INEXACT})


@pytest.fixture(scope="module")
def exports(runs):
    """Exports one run by the command line, and the others into several files each, sharing this process's torch."""
    from primus.weights.hf_config import hf_config
    from primus.worker.checkpoint.export import export_weights

    root, _ = runs
    succeed(f"export {root / 'llama'} --to {root / 'llama-export'}")
    for name in list(EXACT)[1:]:
        folder, out = RunFolder(root / name), root / f"{name}-export"
        out.mkdir()
        (out / "config.json").write_text(json.dumps(hf_config(folder.read_config())))
        export_weights(folder, 5, out, ExportOptions(), file_bytes=200_000)
    return root


def load(folder):
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    return model


@pytest.mark.parametrize("name", EXACT)
def test_an_export_gives_our_logits_in_transformers(name, runs, exports):
    with torch.no_grad():
        theirs = load(exports / f"{name}-export")(TOKENS).logits
    torch.testing.assert_close(theirs, torch.tensor(runs[1][name]), atol=1e-4, rtol=0)


@pytest.mark.thorough
def test_an_export_loads_back_into_every_layout_exactly(exports):
    loaded = on_ranks(2, loads_back, {name: [overrides(name), str(exports / name)] for name in EXACT})
    for name in EXACT:
        assert set(loaded[name].values()) == {True}, name


def test_an_export_has_its_tokenizer_and_never_writes_over_a_folder(exports):
    from transformers import AutoTokenizer

    assert AutoTokenizer.from_pretrained(exports / "llama-export").encode("hé") == [104, 195, 169]
    assert "is not empty" in primus(f"export {exports / 'qwen'} --to {exports / 'llama-export'}").stderr


def test_python_is_held_to_the_command_lines_dtypes(runs, tmp_path):
    with pytest.raises(api.Refusal, match="float32 or bfloat16, and not in int8"):
        api.open_run(runs[0] / "llama").export(tmp_path / "out", dtype="int8")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", INEXACT)
def test_what_transformers_cannot_express_is_refused_unless_accepted(name, runs, tmp_path):
    done = primus(f"export {runs[0] / name} --to {tmp_path / 'out'}")
    assert done.status == 2
    assert "no expert bias" in done.stderr
    assert not list(tmp_path.iterdir())
    accepted = succeed(f"export {runs[0] / name} --to {tmp_path / 'out'} --allow-inexact --dtype bfloat16")
    assert "no expert bias" in accepted.stderr
    assert load(tmp_path / "out")(TOKENS).logits.isfinite().all()


def test_weights_of_another_model_are_refused_with_the_difference(exports, tmp_path):
    for source in ("qwen", "qwen-export"):
        done = primus(f"model=qwen3_tiny {SMALL} model.n_layers=3 checkpoint.init_from={exports / source}")
        assert done.status == 2
        assert "model.n_layers" in done.stderr
    assert "is a qwen3 model" in primus(f"{SMALL} checkpoint.init_from={exports / 'qwen-export'}").stderr
    (shutil.copytree(exports / "qwen-export", tmp_path / "bad") / "config.json").write_text("[")
    assert "Cannot read" in primus(f"checkpoint.init_from={tmp_path / 'bad'}").stderr


def first_loss_in_transformers(source, folder):
    (batch,) = open_loader(RunFolder(folder).read_config(), 0).next_step()
    with torch.no_grad():
        logits = load(source)(torch.from_numpy(batch.inputs)).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), torch.from_numpy(batch.labels).flatten()).item()


def test_a_run_starts_from_an_earlier_one_at_a_tenth_of_the_rate(exports, tmp_path):
    succeed(f"hw=cpu {DEEPSEEK} {SMALL} checkpoint.init_from={exports / 'deepseek'} run.dir={tmp_path}")
    first = metrics(tmp_path)[0]
    assert first["loss"] == pytest.approx(first_loss_in_transformers(exports / "deepseek-export", tmp_path), abs=1e-4)
    assert first["lr"] == pytest.approx(3e-4)


@pytest.mark.thorough
@pytest.mark.network
def test_smollm2_starts_at_the_loss_that_transformers_computes_and_fine_tuning_lowers_held_out_loss(tmp_path):
    source, folder, book = "HuggingFaceTB/SmolLM2-135M", tmp_path / "run", write_prose(tmp_path / "book.txt", 40_000)
    succeed(
        f"hw=cpu model=smollm2_135m checkpoint.init_from={source} data=text data.path={book} data.holdout=0.1 "
        "train.seq_len=128 train.local_batch_size=2 train.steps=8 eval.every=8 eval.samples=4 checkpoint.every=0 "
        f"run.dir={folder}"
    )
    assert metrics(folder)[0]["loss"] == pytest.approx(first_loss_in_transformers(source, folder), abs=1e-4)

    model, batches = load(source), open_loader(RunFolder(folder).read_config(), 0).held_out()
    with torch.no_grad():
        logits = torch.cat([model(torch.from_numpy(batch.inputs)).logits for batch in batches])
    labels = torch.cat([torch.from_numpy(batch.labels) for batch in batches])
    before = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()).item()
    assert metrics(folder)[-1]["eval_loss"] < before - 0.05
