"""`-m search=optuna` on this machine."""

import json
import math
import shlex
import statistics

import pytest
import yaml

from primus import api
from primus.config.groups import Catalog
from primus.jobs.search.compose import find_search
from primus.jobs.search.study import Study
from tests.support.command import metrics, primus, result, snapshot, start, succeed, wait_until
from tests.support.configs import TOY
from tests.support.forked_ranks import python_path

RATES = "'optimizer.lr=tag(log, interval(1e-3, 1e-1))'"
HOOK = """
import os, time
from primus.training.step import TorchEngine
stock = TorchEngine.step
def step(engine, batches):
    folder = engine._config.folder
    if folder.name in {cases}:
        engine._parts[0][1].weight.data.normal_(std={cases}[folder.name] if engine._steps_done else 0)
        while engine._steps_done == 12 and not (folder / "logs/stop.json").exists():
            time.sleep(0.02)
    return stock(engine, batches)
TorchEngine.step = step
"""


def record(root):
    return json.loads((root / "search.json").read_text())


def draws(line, count, score):
    search = find_search(["search=optuna", "hw=cpu", *shlex.split(line)], Catalog(multirun=True))
    study, points = Study(search.space, search.config), []
    while len(points) < count and (draw := study.ask()):
        points.append(point := {key: json.loads(text) for key, text in (each.split("=") for each in draw.overrides)})
        draw.value = score(point)
        study.tell(draw)
    return points


@pytest.mark.parametrize(("metric", "sign"), [("loss", 1), ("speed", -1)])
def test_draws_close_in_on_the_least_loss_or_the_highest_speed(metric, sign):
    def off(point):
        return abs(math.log10(point["optimizer.lr"]) + 3)

    line = f"search.metric={metric} search.trials=40 'optimizer.lr=tag(log, interval(1e-6, 1))'"
    points = draws(line, 40, lambda point: sign * off(point))
    assert statistics.median(map(off, points[20:])) < 0.75  # drawn at random, it would be 1.5


def test_each_point_of_a_finite_space_is_drawn_once_and_a_range_leaves_out_its_end():
    points = draws("'seed=range(0, 6, 2)' 'train.steps=interval(4, 5)' 'train.compile=choice(true, false)'", 99, len)
    assert sorted(tuple(each.values()) for each in points) == [
        (seed, steps, compiles) for seed in (0, 2, 4) for steps in (4, 5) for compiles in (False, True)
    ]


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    """Runs a search in which trial 1 diverges and trial 4 learns nothing. Both wait at step 13 to be told to stop."""
    folder = tmp_path_factory.mktemp("search")
    (folder / "hook.py").write_text(HOOK.format(cases={"1": 30, "4": 0}))
    (folder / "text.txt").write_text("abcdefg " * 5000)
    hook = f"+env.PYTHONPATH={python_path(folder)} +backend.overrides.experimental.custom_import=hook"
    job = f"hw=cpu {TOY} {hook} data=text data.path={folder}/text.txt train.steps=20"
    line = f"-m search=optuna search.trials=5 {job} {RATES} parallelism.tp=3,1,5 run.dir={folder / 'runs'}"
    return folder / "runs", line, succeed(line)


@pytest.mark.slow
def test_hopeless_trials_are_stopped_and_refused_points_do_not_count_as_trials(searched):
    root, _, _ = searched
    found = record(root)
    assert [each["outcome"] for each in found["trials"]] == ["completed", "pruned", "completed", "completed", "pruned"]
    assert [len(metrics(root / str(number))) <= 13 for number in range(5)] == [False, True, False, False, True]
    assert result(root / "4")["reason"].startswith("pruned")
    assert found["refused"] and all("does not divide" in each["reason"] for each in found["refused"])
    assert [row["run"] for row in succeed(f"report {root} --json").json] == list("01234")


@pytest.mark.slow
def test_a_search_ends_with_a_command_that_repeats_the_best_run(searched, tmp_path):
    root, _, done = searched
    best = min((result(root / number) for number in "023"), key=lambda each: each["final_loss"])
    program, *words = shlex.split(done.stdout.splitlines()[-1])
    assert program == "primus" and not [word for word in words if word.startswith(("search", "run.dir"))]
    assert succeed([*words, f"run.dir={tmp_path}", "format=json"]).json["final_loss"] == best["final_loss"]


@pytest.mark.slow
def test_a_repeated_search_adds_only_the_missing_trials_and_refuses_another_space(searched):
    root, line, _ = searched
    before = snapshot(root / "0"), snapshot(root / "4")
    succeed(line)
    assert len(record(root)["trials"]) == 5
    other = primus(f"{line} train.steps=30")
    assert (other.status, "had train.steps=20 and this one has train.steps=30" in other.stderr) == (2, True)
    assert "holds a search" in primus(f"-m hw=cpu seed=1,2 run.dir={root}").stderr
    assert len(succeed(f"resume {root} search.trials=6 search.prune=false format=json").json) == 6
    assert (snapshot(root / "0"), snapshot(root / "4")) == before


@pytest.mark.slow
@pytest.mark.thorough
def test_an_experiments_search_skips_points_that_its_data_refuses_and_keeps_its_variables_and_files(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SEED", "3")
    (tmp_path / "text.txt").write_text("abcdefg " * 100)
    (tmp_path / "mine.yaml").write_text("search.trials: 1\nrun.dir: runs\nseed: ${oc.env:SEED}\n# password: hunter2\n")
    line = f"-m +experiment=mine.yaml search=optuna hw=cpu {TOY} data=text data.path=text.txt train.local_batch_size=1"
    refused = primus(f"{line} train.seq_len=1024,2048")
    assert (refused.status, "tokens" in refused.stderr, (tmp_path / "runs").exists()) == (2, True, False)
    succeed(f"{line} train.seq_len=16,32,1024,2048")
    monkeypatch.setenv("SEED", "9")
    assert "oc.env:SEED=3" in primus(f"{line} train.seq_len=16,32,1024,2048").stderr
    monkeypatch.setenv("SEED", "3")
    (tmp_path / "mine.yaml").write_text((tmp_path / "mine.yaml").read_text() + "optimizer.beta1: 0.5\n")
    assert "this one has optimizer.beta1=0.5" in primus(f"{line} train.seq_len=16,32,1024,2048").stderr
    monkeypatch.setenv("SEED", "9")
    best = succeed("resume runs search.trials=4").stdout.splitlines()[-1]
    configs = [api.open_run(each).config for each in tmp_path.glob("runs/?")]
    assert sorted((each.train.seq_len, each.seed) for each in configs) == [(16, 3), (32, 3)]
    assert {each.optimizer.beta1 for each in configs} == {0.9}
    assert "hunter2" not in (tmp_path / "runs/search.json").read_text()
    assert succeed([*shlex.split(best)[1:], "dry_run=true", "format=json"]).json["config"]["run"]["dir"] is None
    assert "holds a sweep" in primus(f"hw=cpu {TOY} run.dir=runs").stderr


@pytest.mark.slow
@pytest.mark.thorough
def test_cancel_ends_the_whole_search_and_leaves_its_trial_to_be_resumed(tmp_path):
    search = start(f"-m search=optuna hw=cpu {TOY} train.steps=1000000 {RATES} run.dir={tmp_path}")
    wait_until(lambda: metrics(tmp_path / "0"))
    succeed(f"cancel {tmp_path}")
    assert (f"resume {tmp_path}" in search.communicate()[0], search.returncode) == (True, 1)
    assert [each["outcome"] for each in record(tmp_path)["trials"]] == [None]
    assert (tmp_path / "0" / "checkpoints").is_dir()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (f"-m {RATES}", "Add -m search=optuna"),
        ("search=optuna", "Add -m"),
        ("search.trials=3", "no effect without a search"),
        ("-m search=optuna", "something to vary"),
        ("-m search=optuan seed=1,2", "Did you mean optuna?"),
        (f"-m search=optuna {RATES} search.metric=eval_loss", "needs eval.every"),
        (f"-m search=optuna {RATES} task=plan", "task=train"),
        ("-m search=optuna 'optimizer.lr=interval(1, 1)'", "empty"),
        ("-m search=optuna 'optimizer.beta1=tag(log, interval(0, 1))'", "above 0"),
        ("-m search=optuna 'train.compile=interval(0, 1)'", "takes no number"),
        ("-m search=optuna precision=fp32,bf61", "Did you mean bf16?"),
        ("-m search=optuna parallelism.tp=3,5", "No point of this search can run"),
        ("-m search=optuna seed=1,2 +env.HF_TOKEN=a,b", "secret"),
    ],
)
def test_a_search_that_cannot_work_is_refused_and_writes_nothing(line, expected, tmp_path):
    done = primus(f"hw=cpu {line} run.dir={tmp_path / 'search'}")
    assert (done.status, expected in done.stderr, list(tmp_path.iterdir())) == (2, True, []), done.stderr


def test_a_sweep_file_holds_a_search_and_a_dry_run_shows_its_first_trial(tmp_path):
    (file := tmp_path / "rates.yaml").write_text(yaml.safe_dump({"overrides": ["hydra/sweeper=optuna", RATES[1:-1]]}))
    (trial,) = succeed(f"-m sweep={file} hw=cpu run.dir={tmp_path / 'runs'} dry_run=true format=json").json
    assert 1e-3 <= trial["config"]["optimizer"]["lr"] <= 1e-1
    assert list(tmp_path.iterdir()) == [file]
