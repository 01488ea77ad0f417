"""What format version 2 wrote must open and go on in every later release. Never make these again.

Commit 0779708 wrote them in `PLACE`, where they are unpacked, since runs name their data and their bases by path.
The chats have reasoning, template variables and answers marked as bad, and the tokenizer has tokens that only its
settings list. That release passed over all of those, and its runs must go on doing so.
"""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
import safetensors.numpy
from filelock import FileLock

from primus import api
from primus.jobs.pins import Pins
from primus.plugins import source_of
from primus.runs.checkpoints import checksum
from primus.runs.folder import RunFolder
from tests.support.command import losses, metrics, primus, result, snapshot, succeed

PLACE = Path("/tmp/primus-format-2")


@pytest.fixture
def stored(monkeypatch):
    with FileLock(PLACE.with_suffix(".lock")):
        shutil.rmtree(PLACE, ignore_errors=True)
        with tarfile.open(Path(__file__).with_name("format_2.tar.xz")) as archive:
            archive.extractall(PLACE, filter="tar")
        monkeypatch.chdir(PLACE)
        monkeypatch.setenv("XDG_CACHE_HOME", str(PLACE / "cache"))
        yield PLACE
        shutil.rmtree(PLACE)


def exported(run, to):
    succeed(f"export {run} --to {to} --dtype float32 --allow-inexact")
    (file,) = Path(to).glob("*.safetensors")
    return safetensors.numpy.load_file(file)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lora", "lora-of-run", "dpo", "branch", "muon", "experts"])
def test_a_stored_run_takes_its_last_steps_again_to_the_same_losses_and_export(stored, name, exporting_here):
    folder = stored / name
    expected, document = metrics(folder), result(folder)
    last, weights = document["steps"], exported(name, "as-stored")
    shutil.rmtree(folder / f"checkpoints/step-{last}")
    (folder / "result.json").write_text(json.dumps(document | {"status": "stopped"}))
    assert f"Resumed from step {last - 2}" in succeed(["resume", folder]).stdout
    assert metrics(folder)[-1]["attempt"] != expected[-1]["attempt"]
    assert losses(folder) == pytest.approx([line["loss"] for line in expected], rel=1e-4)
    assert (result(folder)["eval_loss"] or 0) == pytest.approx(document["eval_loss"] or 0, rel=1e-4)
    assert result(folder)["changes"] == document["changes"]
    assert exported(name, "resumed") == {key: pytest.approx(each, abs=1e-3) for key, each in weights.items()}


def test_stored_runs_sweeps_and_searches_report_their_losses_and_are_not_rewritten(stored, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # for matplotlib's list of fonts
    before = snapshot(stored)
    expected = {str(file.parent.relative_to(stored)): losses(file.parent)[-1] for file in stored.rglob("metrics.jsonl")}
    assert {row["run"]: row["final_loss"] for row in succeed("report . --json").json} == expected
    assert [row["optimizer.lr"] for row in succeed("report sweep --json").json] == ["0.001", "0.003"]
    assert [row["optimizer.lr"] for row in succeed("report search --json").json] == ["0.001252", "0.002694"]
    assert len(succeed("status . --json").json) == len(expected) == 10
    changed = {path.name for path, content in snapshot(stored).items() if content != before.get(path)}
    assert changed <= {"report.html", "summary.csv"}


def test_a_stored_config_serves_as_an_experiment(stored):
    assert api.compose(["+experiment=./experts/config.yaml", "run.dir=new"]).config.model.moe.n_experts


@pytest.mark.slow
def test_a_stored_search_and_a_stored_sweep_go_on(stored, monkeypatch):
    """That release had `precision.autocast`, and gave a site's `lora.rank` to video models alone."""
    before = json.loads((stored / "search/search.json").read_text())["trials"]
    (stored / "site.yaml").write_text("lora:\n  rank: 4\nprecision.autocast: false\n")
    with monkeypatch.context() as with_site:
        with_site.setenv("PRIMUS_SITE", str(stored / "site.yaml"))
        succeed("resume search search.trials=3")
    assert not RunFolder(stored / "search/2").read_config().lora.rank
    trials = json.loads((stored / "search/search.json").read_text())["trials"]
    assert trials[:2] == before
    assert trials[2]["outcome"] == "completed"
    expected = losses(stored / "sweep/1")
    (stored / "sweep/1/result.json").write_text(json.dumps(result(stored / "sweep/1") | {"status": "stopped"}))
    assert "1 to run, 0 skipped, 1 done" in succeed("resume sweep").stdout
    assert losses(stored / "sweep/1") == pytest.approx(expected, rel=1e-4)
    again = "-m +experiment=./small.yaml train.steps=2 optimizer.lr=1e-3,3e-3 run.dir=sweep"
    assert "0 to run, 0 skipped, 2 done" in succeed(again).stdout


def test_a_stored_token_cache_in_parts_serves_its_run(stored, monkeypatch):
    """The cache knows a file by its times, and no archive can restore a ctime."""
    times, real = json.loads((stored / "corpus-times.json").read_text()), Path.stat

    class AsStored:
        def __init__(self, status, modified_ns, changed_ns):
            self.status, self.st_mtime_ns, self.st_ctime_ns = status, modified_ns, changed_ns

        def __getattr__(self, name):
            return getattr(self.status, name)

    def stat(path, **options):
        return AsStored(real(path, **options), *times[str(path)]) if str(path) in times else real(path, **options)

    monkeypatch.setattr(Path, "stat", stat)
    config, cached = api.check(api.compose_branch("muon", ["train.steps=5"])).config, sorted(stored.rglob("tokens.bin"))
    assert not source_of(config).missing_parts(config)
    documents = [json.loads(line)["text"] for file in times for line in Path(file).read_text().splitlines()]
    assert source_of(config).prepare(config, lambda *_: None).tokens == sum(len(text) + 1 for text in documents)
    assert sorted(stored.rglob("tokens.bin")) == cached


def test_a_stored_lora_whose_base_has_moved_is_not_branched(stored):
    (stored / "branch").rename(stored / "moved")
    refused = primus("branch lora-of-run --to new train.steps=6")
    assert (refused.status, "at step 6, is gone" in refused.stderr, (stored / "new").exists()) == (2, True, False)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lora", "lora-of-run"])
def test_a_stored_lora_exports_as_an_adapter_that_peft_merges_as_we_do(stored, name, exporting_here):
    import peft
    import torch
    from safetensors.torch import load_file

    succeed(f"export {name} --to adapter")
    succeed(f"export {name} --to merged --merge")
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained("adapter").merge_and_unload().state_dict()
    ours = load_file("merged/model.safetensors")
    torch.testing.assert_close(ours, {name: theirs[name] for name in ours})


def test_a_stored_run_is_known_beside_a_copy_of_its_source_and_in_a_sweep_that_pins_a_step(stored, tmp_path):
    shutil.copytree(stored / "branch", tmp_path / "branch")
    line = "data=preference data.path=pairs.jsonl train.seq_len=128 train.steps=4 checkpoint.every=2 optimizer.lr=1e-2"
    assert "already complete" in succeed(f"{line} checkpoint.init_from={tmp_path}/branch run.dir=dpo").stdout
    request = api.compose([*line.split(), "checkpoint.init_from=branch", "run.dir=dpo"])
    pins = Pins([RunFolder(stored / "dpo")])
    assert pins.resolve(request).config.checkpoint.init_step == 6


def test_a_lora_whose_base_has_left_the_hubs_cache_is_refused_before_its_merge_starts(stored, monkeypatch):
    checkpoint = stored / "lora/checkpoints/step-4"
    base, manifest = (json.loads((checkpoint / name).read_text()) for name in ("base.json", "manifest.json"))
    (checkpoint / "base.json").write_text(json.dumps(base | {"source": "made/up", "revision": "c" * 40}))
    manifest["files"]["base.json"] = checksum(checkpoint / "base.json")
    (checkpoint / "manifest.json").write_text(json.dumps(manifest))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(stored / "hub"))
    refused = primus("export lora --merge --to merged")
    assert (refused.status, "base=made/up needs the Hugging Face Hub" in refused.stderr) == (2, True)
    assert not list(stored.glob("*merged*"))
