"""Which checkpoints a run keeps: the best, the last before a divergence, and those that other runs start from."""

import json
import random
import resource
import shutil

import pytest

from primus import api
from primus.config.schema.training import Health
from primus.jobs.claim import claim_folder
from primus.runs.folder import RunFolder
from primus.runs.result import conclude
from primus.runs.retention import prune
from primus.worker.monitor.health import Watch
from tests.support.chats import write_lines
from tests.support.command import metrics, primus, result, snapshot, succeed
from tests.support.configs import TOY

pytestmark = pytest.mark.slow
IDS = f"hw=cpu {TOY} data=tokens data.shuffle=false train.local_batch_size=1 optimizer.warmup_steps=0"


def write_ids(path, samples):
    path.write_text(json.dumps({"input_ids": [*(token for sample in samples for token in sample), 1]}))
    return path


def cycle(stride):
    return [1 + place * stride % 8 for place in range(32)]


@pytest.fixture(scope="module")
def overfitted(tmp_path_factory):
    """Returns a run that grows ever surer of one cycle of tokens, while half of its held-out set is another cycle."""
    folder = tmp_path_factory.mktemp("overfitted")
    train, held_out = write_ids(folder / "a.jsonl", [cycle(1)] * 30), folder / "b.jsonl"
    data = f"data.path={train} data.eval_path={write_ids(held_out, [cycle(1), cycle(3)])} optimizer.lr=1e-2"
    done = succeed(f"{IDS} {data} train.steps=20 eval.every=1 checkpoint.every=5 run.dir={folder}/run")
    best = min((line["eval_loss"], line["step"]) for line in metrics(folder / "run"))
    return folder / "run", done, best


def test_the_best_step_is_saved_between_checkpoints_kept_and_named(overfitted):
    run, done, (loss, step) = overfitted
    assert step % 5 and step < 15
    assert RunFolder(run).saved_steps() == [step, 15, 20]
    assert (result(run)["best_step"], result(run)["best_eval_loss"]) == (step, loss)
    assert f"step {step}, held-out loss {loss:.4f}" in done.stdout


def test_each_verb_takes_the_best_step_by_name_or_by_its_folder(overfitted, tmp_path, monkeypatch):
    run, _, (loss, step) = overfitted
    score = f"task=eval {TOY} data=tokens data.path={run.parent}/b.jsonl"
    succeed(f"{score} checkpoint.init_from={run}/checkpoints/step-{step} run.dir={tmp_path}/scored")
    assert result(tmp_path / "scored")["eval_loss"] == pytest.approx(loss)
    (run / f"checkpoints/step-{step}").rename(tmp_path / "away")
    refused = primus(f"resume {tmp_path}/scored")
    (tmp_path / "away").rename(run / f"checkpoints/step-{step}")
    assert f"has no checkpoint of step {step}" in refused.stderr
    for named in (f"{run}/checkpoints/best", f"{run} checkpoint.init_step=best"):
        settings = succeed(f"{score} checkpoint.init_from={named} dry_run=true format=json").json["config"]
        assert (settings["checkpoint"]["init_from"], settings["checkpoint"]["init_step"]) == (str(run), step)
    assert succeed(f"branch {run} --step best dry_run=true format=json").json["config"]["branch"]["step"] == step
    monkeypatch.setattr("primus.jobs.export.export", lambda *_, step, **__: step)
    for named in (f"{run} --step best", f"{run}/checkpoints/step-{step}"):
        assert f"Exported step {step} " in succeed(f"export {named} --to {tmp_path}/out").stdout
    assert (
        f"Use checkpoint.init_step={step}, 15 or 20"
        in primus(f"{score} checkpoint.init_from={run}/checkpoints/step-1").text
    )


def test_a_resume_keeps_the_best_and_does_not_hold_it_against_another_held_out_set(overfitted, tmp_path):
    run, step = shutil.copytree(overfitted[0], tmp_path / "run"), overfitted[2][1]
    other = write_ids(tmp_path / "c.jsonl", [cycle(5)] * 2)
    succeed(f"resume {run} train.steps=24 checkpoint.keep=1 data.eval_path={other}")
    loss, best = min((line["eval_loss"], line["step"]) for line in metrics(run)[20:])
    assert loss > overfitted[2][0]
    assert result(run)["best_step"] == best
    assert RunFolder(run).saved_steps() == sorted({step, best, 24})


def test_a_run_that_diverges_keeps_its_last_healthy_step_and_exits_with_1(tmp_path):
    draw, run = random.Random(0), tmp_path / "run"
    noise = [[1, *(draw.randrange(9, 500) for _ in range(31))] for _ in range(30)]
    data = f"data.path={write_ids(tmp_path / 'a.jsonl', [cycle(1)] * 30 + noise)} optimizer.lr=2e-2"
    done = primus(f"{IDS} {data} train.steps=45 checkpoint.every=1 run.dir={run}")
    assert (done.status, result(run)["diverged"], result(run)["healthy_step"]) == (1, True, 30), done.text
    assert RunFolder(run).saved_steps() == [30, 44, 45]
    assert "--step 30" in done.stdout
    for command in (f"export {run} --to {tmp_path}/out", f"branch {run} train.steps=50"):
        assert "Give --step 30 for the last from before that, or --step 45" in primus(command).stderr
    assert "checkpoint.init_step=30" in primus(f"{IDS} {data} checkpoint.init_from={run}").stderr


@pytest.mark.parametrize(("steps", "has_diverged"), [(200, False), (400, True)])
def test_a_loss_that_creeps_up_leaves_a_step_from_before_the_rise(steps, has_diverged):
    watch = Watch()
    for step in range(1, steps + 1):
        watch.add_step(2 + max(0, step - 100) * 0.02, 1.0)
        watch.note_save(step, Health(), is_last=step == steps)
    assert watch.has_diverged == has_diverged
    assert 100 <= watch.healthy_step < 120


def starting_from(source, folder):
    return api.check(api.compose([*TOY.split(), "hw=cpu", f"checkpoint.init_from={source}", f"run.dir={folder}"]))


def go_on(run, step):
    """Does to the folder what its ranks do when they save that step."""
    folder = RunFolder(run)
    shutil.copytree(folder.checkpoints / f"step-{folder.saved_steps()[-1]}", folder.checkpoints / f"step-{step}")
    prune(folder, step, keep=1)
    return folder.saved_steps()


def test_a_live_run_keeps_the_step_that_another_starts_from_until_that_has_ended(run, tmp_path):
    before, plan = snapshot(run), starting_from(run, tmp_path / "next")
    assert snapshot(run) == before
    assert go_on(run, 8) == [6, 8]
    folder, lock = claim_folder(plan)
    lock.close()
    assert folder.read_config().checkpoint.init_step == 6
    assert go_on(run, 10) == [6, 10]
    conclude(folder, "completed")
    assert go_on(run, 12) == [12]
    assert [each.name for each in (run / "checkpoints").iterdir()] == ["step-12"]


def test_a_branch_gets_the_step_that_it_was_checked_against_though_its_parent_goes_on(run, tmp_path):
    request = api.compose_branch(run, ["train.steps=20"], to=tmp_path / "branch")
    go_on(run, 8)
    plan = api.check(request)
    del request
    go_on(run, 10)
    folder, lock = claim_folder(plan)
    lock.close()
    assert (folder.saved_steps(), go_on(run, 12)) == ([6], [12])


def test_all_points_of_a_sweep_start_from_one_step_of_a_live_run(run, tmp_path):
    line = f"-m hw=cpu {TOY} train.steps=1 checkpoint.init_from={run} run.dir={tmp_path}/sweep"
    succeed(f"{line} seed=1")
    (run / "checkpoints/keep-6").touch()
    go_on(run, 8)
    planned = succeed(f"{line} seed=2,1 dry_run=true format=json").json
    assert [each["config"]["checkpoint"]["init_step"] for each in planned] == [6, 6]
    (run / "checkpoints/keep-6").unlink()
    go_on(run, 10)
    assert "0 to run, 1 skipped, 1 done" in succeed(f"{line} seed=1,2").stdout
    assert "no checkpoint of step 6" in result(tmp_path / "sweep/1")["reason"]


def test_a_sweep_from_the_best_step_keeps_to_the_one_that_was_best_when_it_began(overfitted, tmp_path):
    run, step = shutil.copytree(overfitted[0], tmp_path / "run"), overfitted[2][1]
    line = f"-m hw=cpu {TOY} train.steps=1 checkpoint.init_from={run}/checkpoints/best run.dir={tmp_path}/sweep"
    succeed(f"{line} seed=1")
    *lines, last = metrics(run)
    write_lines(run / "metrics.jsonl", [*lines, last | {"eval_loss": 0.0}])
    (planned,) = succeed(f"{line} seed=2 dry_run=true format=json").json
    assert planned["config"]["checkpoint"]["init_step"] == step


def test_starting_from_a_run_opens_one_checkpoint_however_many_it_has(run, inputs, tmp_path, fresh_ranks):
    for step in range(7, 300):
        (run / f"checkpoints/step-{step}").symlink_to("step-6")
    limited = tmp_path / "sitecustomize.py"
    limited.write_text(f"import resource\nresource.setrlimit({resource.RLIMIT_NOFILE}, (256, 256))\n")
    data = f"data=text data.path={inputs}/book.txt +env.PYTHONPATH={tmp_path}"
    done = succeed(f"{TOY} train.steps=1 {data} checkpoint.init_from={run} run.dir={tmp_path}/next")
    assert "at step 299." in done.stdout


def test_a_rerun_that_names_other_starting_weights_is_not_taken_for_a_resume(run, line, tmp_path):
    folder, lock = claim_folder(api.check(api.compose_branch(run, ["train.steps=20"], to=tmp_path / "other")))
    lock.close()
    refused = primus(f"{line} seed=1 train.steps=8 checkpoint.init_from={folder.path} run.dir={run}")
    assert (refused.status, "checkpoint.init_from was null" in refused.stderr) == (2, True)
