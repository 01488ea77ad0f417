"""Real ranks, started by a stand-in engine that gives them only the variables and paths on its command line."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.command import (
    ROOT,
    losses,
    metrics,
    primus,
    processes_of,
    result,
    sabotage,
    start,
    succeed,
    wait_until,
    write_prose,
)
from tests.support.configs import SMALL, TOY
from tests.support.containers import StandIn, files_holding, require_clients, values
from tests.support.planted_steps import planted

pytestmark = pytest.mark.slow
RUN = f"hw=cpu {TOY}"


@pytest.fixture
def engine(tmp_path_factory, monkeypatch):
    stand_in = StandIn(tmp_path_factory, monkeypatch)
    stand_in.add_image()
    return stand_in


def hook(tmp_path, **fault):
    (folder := tmp_path / "hook").mkdir()
    return f"{sabotage(folder, **fault)} container.mounts={folder}:ro"


def without_the_ranks_packages(tmp_path, line):
    """Runs the command in a Python that lacks everything below the mark in requirements.txt."""
    heavy = (ROOT / "requirements.txt").read_text().partition("# Only the ranks")[2].splitlines()[1:]
    names = [each.split("-")[0].split("=")[0].rstrip(">") for each in heavy if each[:1].isalpha()]
    assert {"torch", "peft", "megatron"} <= set(names)
    code = f"import sys; sys.modules.update(dict.fromkeys({names})); from primus.cli.main import main; sys.exit(main())"
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(ROOT)}, "capture_output": True, "text": True}
    return subprocess.run([sys.executable, "-c", code, *line.split()], **options)


def test_a_machine_without_torch_trains_and_exports_in_a_container_as_bare_metal_does(engine, tmp_path, monkeypatch):
    require_clients("docker")
    for name in ("elsewhere", "a,b"):
        (tmp_path / name).mkdir()
    (tmp_path / "a,b" / "book.txt").symlink_to(write_prose(tmp_path / "elsewhere" / "prose.txt", 20_000))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_TOKEN", "only-in-the-shell")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "none-of-its-business")
    line = f"hw=cpu {SMALL} data=text data.path=a,b/*.txt checkpoint.every=5"
    seen = "[os.environ.get(name) for name in ('HF_TOKEN', 'AWS_SECRET_ACCESS_KEY', 'ODD')]"
    check = hook(tmp_path, rank=0, step=1, code=f"assert {seen} == ['llehs-eht-ni-ylno'[::-1], None, '$a;b']")
    umask = os.umask(0o027)
    try:
        done = without_the_ranks_packages(tmp_path, f"{line} {check} +env.ODD=$a;b container=docker run.dir=inside")
    finally:
        os.umask(umask)
    assert done.returncode == 0, done.stdout + done.stderr
    assert (tmp_path / "inside" / "metrics.jsonl").stat().st_mode & 0o777 == 0o640
    assert not files_holding("only-in-the-shell", tmp_path, engine.state)

    (tokens,) = (tmp_path / "cache" / "primus" / "tokens").glob("*/")
    monkeypatch.chdir(tmp_path)
    succeed(f"{line} run.dir=outside")
    assert losses(tmp_path / "inside") == losses(tmp_path / "outside")
    assert list(tokens.parent.glob("*/")) == [tokens]

    done = without_the_ranks_packages(tmp_path, "export inside --to model")
    assert done.returncode == 0, done.stderr
    assert json.loads((tmp_path / "model" / "config.json").read_text())["hidden_size"] == 64
    assert list((tmp_path / "model").glob("*.safetensors"))
    assert len(engine.calls("run")) == 2
    assert engine.containers == []
    assert "needs torch" in without_the_ranks_packages(tmp_path, "export outside --to other").stderr
    assert "can only launch" in without_the_ranks_packages(tmp_path, "hw=cpu").stderr


@pytest.mark.exhaustive
def test_containers_start_again_after_a_timing_and_the_host_remembers_the_winner(engine, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (folder := tmp_path / "hook").mkdir()
    line = f"{RUN} gpus_per_node=2 train.global_batch_size=4 tune=true plan.timing_budget=1e12 container=podman"
    line += f" {planted(folder, too_large={2: 2})} container.mounts={folder}:ro"
    done = succeed(f"{line} run.dir={tmp_path}/run format=json")
    assert [each["outcome"] for each in done.json["tuning"]["timings"]] == ["out of memory", "timed"]
    assert "local 1 x" in succeed(f"{line} dry_run=true").stdout


@pytest.mark.thorough
def test_a_signal_to_apptainer_stops_the_rank_with_a_checkpoint(engine, tmp_path):
    """Slurm signals every process of a job, with a warning first."""
    require_clients("apptainer")
    folder, image = tmp_path / "run", tmp_path / "primus.sif"
    image.touch()
    with start(f"{RUN} train.steps=100000 container=apptainer container.image={image} run.dir={folder}") as launcher:
        wait_until(lambda: metrics(folder) or launcher.poll() is not None)
        (client,) = psutil.Process(launcher.pid).children()
        client.send_signal(signal.SIGUSR2)
        client.terminate()
        said = launcher.communicate(timeout=120)[0]
    assert (launcher.returncode, result(folder)["status"]) == (1, "stopped"), said
    assert (folder / "checkpoints" / f"step-{result(folder)['steps_done']}").is_dir()


def test_a_crashed_rank_is_named_and_only_this_runs_containers_are_removed(engine, tmp_path):
    require_clients("podman")
    (engine.state / "containers" / "a-colleagues").write_text("0x")
    crash = hook(tmp_path, rank=1, step=2, code="os.kill(os.getpid(), signal.SIGSEGV)")
    done = primus(f"{RUN} gpus_per_node=2 container=podman {crash} run.dir={tmp_path / 'run'}")
    assert done.status == 1
    assert result(tmp_path / "run")["reason"].startswith("rank 1 on ")
    assert result(tmp_path / "run")["reason"].endswith("killed by SIGSEGV")
    assert engine.containers == ["a-colleagues"]
    assert {call[-1] for call in engine.calls("rm")} <= {values(call, "--name")[0] for call in engine.calls("run")}
    assert not processes_of(tmp_path / "run")


def test_a_launcher_that_is_killed_outright_leaves_no_rank_behind(engine, tmp_path):
    require_clients("docker")
    folder = tmp_path / "run"
    with start(f"{RUN} train.steps=100000 container=docker run.dir={folder}") as launcher:
        wait_until(lambda: len(processes_of(folder)) >= 3)  # the client, the lifeline and the rank
        launcher.kill()
    wait_until(lambda: not processes_of(folder), seconds=20)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("container.image=registry.invalid/none:1", "docker could not start the container: docker: pull access denied"),
        ("container.python=python2", '"python2": executable file not found'),
        ("container.options=--no-such-flag", "unknown flag: --no-such-flag"),
    ],
)
def test_a_container_that_cannot_start_fails_the_run_in_the_engines_words(engine, tmp_path, overrides, expected):
    require_clients("docker")
    done = primus(f"{RUN} container=docker {overrides} run.dir={tmp_path}")
    assert (done.status, "must first pull" in done.stderr) == (1, "registry" in overrides)
    assert expected in result(tmp_path)["reason"]


def test_the_stand_in_hides_a_path_that_is_left_out(engine, tmp_path, monkeypatch):
    require_clients("docker")
    line = f"{RUN} task=preprocess data=text data.path={write_prose(tmp_path / 'a.txt', 5000)} container=docker"
    succeed(f"{line} data.cache_dir={tmp_path / 'new' / 'cache'} run.dir={tmp_path / 'whole'}")
    assert list((tmp_path / "new" / "cache").glob("*/"))
    monkeypatch.setattr("primus.launchers.ranks.run_mounts", lambda config: [])
    assert "not mounted" in primus(f"{line} run.dir={tmp_path / 'without'}").stderr


@pytest.mark.parametrize("name", ["docker", "podman", "apptainer"])
@pytest.mark.parametrize("hw", ["mi300x", "h100"])
def test_every_flag_for_a_gpu_is_one_that_the_real_client_has(engine, tmp_path, name, hw):
    """The command that a dry run prints, given to a shell, gets as far as looking for the image's Python."""
    require_clients(name)
    (tmp_path / "primus.sif").touch()
    (tmp_path / "run").mkdir()
    image = f"container.image={tmp_path}/primus.sif" * (name == "apptainer")
    line = f"hw={hw} container={name} {image} container.python=absent run.dir={tmp_path}/run dry_run=true format=json"
    for folder in (os.environ["HF_HOME"], f"{os.environ['XDG_CACHE_HOME']}/primus/home"):
        os.makedirs(folder, exist_ok=True)  # noqa: PTH103
    done = subprocess.run(["bash", "-c", succeed(line).json["command"]], capture_output=True, text=True)
    assert '"absent": executable file not found' in done.stderr


@pytest.mark.thorough
def test_the_other_backends_find_all_that_they_need_in_a_container(engine, tmp_path, monkeypatch):
    from examples.moving_squares import write_clips

    require_clients("podman")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    write_clips(tmp_path / "clips", 32)
    video = f"model=wan2.2_tiny data=video data.path={tmp_path / 'clips'} generate.every=2"
    for name, line in (("megatron", f"{SMALL} backend=megatron"), ("wan", video)):
        succeed(f"hw=cpu {line} train.steps=2 container=podman run.dir={tmp_path / name}")
        assert len(losses(tmp_path / name)) == 2
    assert len(list(tmp_path.glob("wan/videos/step-2/*.mp4"))) == 2
    assert len(engine.calls("run")) == 2
