"""Other packages add to Primus through entry points and YAML files, with no edit to it."""

import shutil

import pytest

from primus import api
from tests.support.command import losses, metrics, primus, result, succeed, wait_until, with_plug_in
from tests.support.configs import SMALL, TOY
from tests.support.containers import StandIn, require_clients

EXAMPLE = "hw=cpu data=sums objective=z_loss"


@pytest.mark.slow
def test_the_example_trains_here_and_resumes_in_a_container(example_plug_in, tmp_path, tmp_path_factory, monkeypatch):
    line = f"{EXAMPLE} {SMALL} train.steps=40 optimizer.lr=0.01 plugins.z_loss.coefficient=0.01 run.dir={tmp_path}"
    done = with_plug_in(example_plug_in, f"{line} callbacks=loss_csv")
    assert done.status == 0, done.text
    steps = metrics(tmp_path)
    assert losses(tmp_path) == pytest.approx([each["cross_entropy"] + 0.01 * each["z_loss"] for each in steps])
    assert steps[-1]["cross_entropy"] < 2.57  # a uniform guess among the 13 characters

    require_clients("podman")
    (engine := StandIn(tmp_path_factory, monkeypatch)).add_image()
    callbacks = "'callbacks=[loss_csv,weight_norm]' plugins.weight_norm.every=2"
    done = with_plug_in(example_plug_in, f"resume {tmp_path} train.steps=42 container=podman {callbacks}")
    assert "Resumed from step 40" in done.stdout, done.text
    assert (len(losses(tmp_path)), len(engine.calls("run"))) == (42, 1)
    assert [each["step"] for each in metrics(tmp_path) if "weight_norm" in each] == [42]
    assert len((tmp_path / "losses.csv").read_text().splitlines()) == 42

    assert succeed(f"status {tmp_path} --json").json[0]["status"] == "completed"
    assert succeed(f"report {tmp_path} --json").json[0]["steps_done"] == 42
    assert "install the package" in primus(f"resume {tmp_path} train.steps=44").stderr
    changed = with_plug_in(example_plug_in, f"resume {tmp_path} train.steps=44 plugins.sums.digits=3")
    assert (changed.status, "plugins.sums.digits was 2, now 3" in changed.stderr) == (2, True), changed.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("plugins.sums.digit=3", "plugins.sums.digit is not a key. Did you mean digits?"),
        ("plugins.sums.digits=many", "plugins.sums.digits=many is not valid"),
        ("plugins.sums.digits=40", "Use 1 to 18"),
        ("~plugins.z_loss.coefficient", "z_loss needs plugins.z_loss.coefficient"),
        ("train.loss=fused", "Use train.loss=plain"),
    ],
)
def test_a_plug_ins_bad_setting_is_refused_before_anything_is_written(example_plug_in, overrides, expected, tmp_path):
    done = with_plug_in(example_plug_in, f"{EXAMPLE} {overrides} run.dir={tmp_path / 'run'}")
    assert (done.status, expected in done.stderr) == (2, True), done.text
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_broken_plug_in_is_named_and_stops_no_other_run(example_plug_in, tmp_path):
    site = shutil.copytree(example_plug_in, tmp_path / "site")
    (site / "primus_example" / "sums.py").write_text("import absent_library\n")
    done = with_plug_in(site, f"{EXAMPLE} dry_run=true")
    assert (done.status, "plug-in sums" in done.stderr, "absent_library" in done.stderr) == (2, True, True)
    assert with_plug_in(site, "hw=cpu objective=z_loss dry_run=true").status == 0


def test_a_key_of_a_plug_in_that_the_run_does_not_use_is_refused():
    assert "uses no plug-in named roll_call" in primus("hw=cpu plugins.roll_call.greeting=hi dry_run=true").stderr


def test_a_package_too_large_to_copy_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("primus.plugins.MAX_PACKAGE_BYTES", 100)
    done = primus(f"hw=cpu {TOY} run.dir={tmp_path / 'run'}")
    assert (done.status, "each run keeps a copy" in done.stderr) == (2, True)
    assert not list(tmp_path.iterdir())


def test_a_family_has_its_own_checks_and_the_costs_of_what_it_is_built_as():
    assert api.plan(["hw=cpu", "model=alpaca"]).parameters == api.plan(["hw=cpu", "model=llama3_tiny"]).parameters
    assert "even model.n_layers" in primus("hw=cpu model=alpaca model.n_layers=3 task=plan").stderr


@pytest.mark.slow
def test_a_task_runs_on_every_rank(tmp_path):
    done = succeed(f"hw=cpu task=roll_call gpus_per_node=2 plugins.roll_call.greeting=present run.dir={tmp_path}")
    assert "rank 0 present, rank 1 present" in done.stdout
    assert result(tmp_path)["status"] == "completed"


@pytest.mark.slow
def test_a_launcher_submits_observes_and_cancels(tmp_path):
    line = f"hw=cpu {TOY} launcher=detached train.steps=100000 run.dir={tmp_path}"
    assert "run_rank(" in succeed(f"{line} dry_run=true").stdout
    job_id = succeed(f"{line} format=json").json["job_id"]
    wait_until(lambda: metrics(tmp_path))
    run = api.open_run(tmp_path)
    assert (run.result().status, run.result().job_id) == ("running", job_id)
    assert "Another job is running" in primus(line).stderr
    assert run.cancel(now=True).wait(60).result().reason == "cancelled, without saving"
