"""One line in `RETIRED_KEYS` renames or drops a key in every file that stores it."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from primus import api
from primus.config.files import HeldFiles
from primus.config.groups import Catalog
from primus.config.retired import RETIRED_KEYS
from primus.config.sweeps import sweep_points
from primus.errors import Refusal
from primus.jobs.search.compose import find_search, record_for
from primus.plan.requests import requests_for
from primus.runs import migrate
from primus.runs.checkpoints import checkpoint_config, checksum, read_position
from primus.runs.events import read_changes
from primus.runs.folder import RunFolder, stored_config_yaml
from primus.runs.result import read_result
from primus.runs.search import read_search
from primus.runs.sweep import read_points
from tests.support.command import snapshot, succeed
from tests.support.configs import resolved

RETIRED = {"random.start": "seed", "optimizer.rate": "optimizer.lr", "precision.type": "precision.dtype"}
RETIRED |= {"precision.clip": "optimizer.max_grad_norm", "train.gone": None, "vanished": None}


@pytest.fixture
def retired(monkeypatch):
    for old, new in RETIRED.items():
        monkeypatch.setitem(RETIRED_KEYS, old, new)


def edit_json(file, edit):
    document = json.loads(file.read_text())
    file.write_text(json.dumps(edit(document)))


def store_with_retired_keys(sweep):
    """Rewrites a sweep over `seed` as a release would have that named it `random.start`, and had `train.gone`."""
    for file in sweep.rglob("config.yaml"):
        text = re.sub(r"^seed: (\d+)$", r"random:\n  start: \1\nvanished:\n  a: 1", file.read_text(), flags=re.M)
        file.write_text(text.replace("\ntrain:\n", "\ntrain:\n  gone: 1\n"))
    for file in sweep.rglob("*.json"):
        text = re.sub(r'^( *)"seed=', r'\1"train.gone=1", "random.start=', file.read_text(), flags=re.M)
        file.write_text(text.replace('"seed":', '"random.start":').replace('"seed"', '"random.start", "train.gone"'))
    for file in sweep.rglob("manifest.json"):
        sums = {name: checksum(file.with_name(name)) for name in ("config.yaml", "position.json")}
        edit_json(file, lambda manifest, sums=sums: manifest | {"files": manifest["files"] | sums})
    changes = [{"step": 5, "key": key, "old": 0.5, "new": 0.25} for key in ("train.gone", "optimizer.rate")]
    (sweep / "1/changes.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in changes))
    edit_json(sweep / "1/result.json", lambda result: result | {"changes": changes})


def test_a_stored_sweep_with_retired_keys_is_read_as_it_was_and_is_not_rewritten(retired, sweep, line):
    run, checkpoint = RunFolder(sweep / "1"), sweep / "1/checkpoints/step-4"

    def read():
        configs = run.read_config(), checkpoint_config(run, 4)
        return configs, read_position(checkpoint), read_result(run).given, read_points(sweep)

    expected = read()
    store_with_retired_keys(sweep)
    stored = snapshot(sweep / "1")
    assert all(b"random" in stored[checkpoint / name] for name in ("config.yaml", "position.json"))
    assert read() == expected
    assert [each["key"] for each in (*read_changes(run), *read_result(run).changes)] == ["optimizer.lr"] * 2
    branch = api.check(api.compose_branch(run.path, ["train.steps=8"], step=4)).config
    assert (branch.seed, branch.optimizer.lr) == (2, 0.25)
    assert [row["seed"] for row in succeed(["report", sweep, "--json"]).json] == ["1", "2"]
    succeed(["status", sweep])
    assert snapshot(sweep / "1") == stored
    assert "0 to run, 0 skipped, 2 done" in succeed(f"-m {line} seed=1,2 run.dir={sweep}").stdout
    (sweep / "sweep.json").unlink()
    assert read_points(sweep) == expected[-1]


FILES = {
    "precision/half.yaml": "type: bfloat16\n",
    "precision/clipped.yaml": "defaults: [half, _self_]\nclip: 0.25\n",
    "data/base.yaml": "train: {gone: 2}\n",
    "experiment/mine.yaml": "random.start: 7\ntrain:\n  gone: 1\nrun:\n  name: 1.10-${random.start}\nvanished: {a: 1}\n"
    "hydra:\n  sweeper:\n    params:\n      optimizer.rate: interval(0.1, 0.5)\n      train.gone: 1,2\n",
}


@pytest.mark.parametrize("is_held", [True, False])
def test_a_stored_search_with_retired_keys_composes_its_trials_as_before(retired, tmp_path, is_held):
    """Format version 2 held no config files, and reads them from their folders again."""
    texts = {str(tmp_path / name): text for name, text in FILES.items()}
    for name, text in texts.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("{}" if is_held else text)
    fixed = ["hw=cpu", "precision=clipped", f"+experiment=[{tmp_path}/data/base.yaml,mine]", "vanished.b=2"]
    command = {"arguments": ["search=optuna", *fixed], "config_dirs": [str(tmp_path)], "config_name": None}
    command |= {"cwd": ".", "resolved": {}} | ({"files": {"texts": texts, "site": ""}} if is_held else {})
    trial = {"overrides": ["optimizer.rate=0.2", "train.gone=2"], "params": {"optimizer.rate": 0.2, "train.gone": 1}}
    space = [*fixed, "optimizer.rate=interval(0.1, 0.5)", "train.gone=1,2"]
    best = {"trial": 0, "value": 1.0, "command": "python launch.py train.gone=2 optimizer.rate=0.2"}
    stored = {"command": command, "metric": "final_loss", "space": space, "trials": [trial], "refused": []}
    (tmp_path / "search.json").write_text(json.dumps(stored | {"best": best, "format_version": 1}))

    record = read_search(tmp_path)
    catalog = replace(Catalog.with_dirs([tmp_path], multirun=True), files=record.command.files)
    search = find_search(record.command.arguments, catalog)
    (trial,) = record_for(search, tmp_path).trials
    config = search.request(trial.params).config
    assert (trial.overrides, record.best.command) == (["optimizer.lr=0.2"], "python launch.py optimizer.lr=0.2")
    assert (config.optimizer.lr, config.optimizer.max_grad_norm, config.precision.dtype) == (0.2, 0.25, "bfloat16")
    assert (config.seed, config.run.name) == (7, "1.10-7")


def test_a_stored_language_search_still_ignores_the_sites_lora_once_its_first_trial_is_deleted(tmp_path):
    site = str(tmp_path / "site.yaml")
    command = {"arguments": [], "config_dirs": [], "config_name": None, "cwd": ".", "resolved": {}}
    command["files"] = {"texts": {site: "lora: {rank: 4}\nseed: 3\n"}, "site": site}
    stored = {"command": command, "metric": "final_loss", "space": [], "trials": [], "refused": [], "format_version": 1}
    (tmp_path / "search.json").write_text(json.dumps(stored))
    (tmp_path / "1").mkdir()
    (tmp_path / "1/config.yaml").write_text(stored_config_yaml(resolved("")))
    (tmp_path / "1/result.json").write_text("{}")
    assert yaml.safe_load(read_search(tmp_path).command.files.read(Path(site), 100)) == {"seed": 3}


def test_an_fp8_run_that_recorded_no_kernel_keeps_torchaos_after_a_later_release_rewrote_its_result():
    stored = {"format_version": 1, "environment": {}, "kernels": {"attention": {"chosen": "sdpa"}}}
    kernels = migrate.upgrade_result(stored, lambda: resolved("precision=fp8"))["kernels"]
    assert kernels["fp8_linear"]["chosen"] == "torchao"


def test_a_sweep_file_of_a_stored_search_is_upgraded_in_each_of_its_forms(retired, tmp_path):
    points = ["random.start=1 'run.name=a b'", ["random.start=2", "~train.gone"], {"random": {"start": 3}}]
    text = yaml.safe_dump({"overrides": ["hw=cpu", "train.gone=1", {"optimizer.rate": 0.5}], "points": points})
    files = migrate.upgrade_held_files(HeldFiles({str(tmp_path / "mine.yaml"): text}, site=""), 3, lambda: None)
    catalog = Catalog(multirun=True, files=files)
    configs = [each.config for each in requests_for(sweep_points([f"sweep={tmp_path}/mine.yaml"], catalog), catalog)]
    assert [(each.seed, each.optimizer.lr) for each in configs] == [(1, 0.5), (2, 0.5), (3, 0.5)]
    assert configs[0].run.name == "a b"


def test_a_cached_measurement_differs_in_neither_a_retired_key_nor_a_new_one(retired):
    now = {"precision.dtype": "bfloat16", "train.compile": "True"}
    assert migrate.upgrade_measured_settings({"precision.type": "float32", "train.gone": "1"}, now) == now | {
        "precision.dtype": "float32"
    }


@pytest.mark.parametrize("name", ["0/result.json", "0/config.yaml", "sweep.json", "search.json"])
def test_a_file_of_a_later_format_is_refused(sweep, name):
    (sweep / "search.json").write_text('{"format_version": 3}')
    (sweep / name).write_text(re.sub(r'(format_version"?): 3', r"\1: 4", (sweep / name).read_text()))
    readers = {"0/result.json": read_result, "0/config.yaml": RunFolder.read_config}
    readers |= {"sweep.json": lambda _: read_points(sweep), "search.json": lambda _: read_search(sweep)}
    with pytest.raises(Refusal, match="format version 4, from a newer Primus"):
        readers[name](RunFolder(sweep / "0"))
