"""Jobs on a real two-node Slurm."""

import contextlib
import csv
import json
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
from filelock import FileLock

from primus.plugins import source_of
from tests.support.command import (
    ROOT,
    losses,
    metrics,
    primus,
    result,
    sabotage,
    snapshot,
    succeed,
    wait_until,
    with_plug_in,
)
from tests.support.configs import SMALL, TOY, resolved
from tests.support.planted_steps import planted

pytestmark = [pytest.mark.slow, pytest.mark.slurm, pytest.mark.usefixtures("cluster"), pytest.mark.timeout(420)]
RUN = f"hw=cpu {TOY} train.steps=12 train.global_batch_size=8"
TWO_NODES = f"{RUN} launcher=slurm nodes=2"
FIRST_ATTEMPT = "'SLURM_RESTART_COUNT' not in os.environ"


@pytest.fixture(scope="module")
def local_losses(cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("local")
    succeed(f"{RUN} gpus_per_node=2 run.dir={folder}")
    return losses(folder)


def status(folder):
    return succeed(["status", folder, "--json"]).json[0]


def wait_for_end(folder):
    succeed(["logs", "-f", folder])
    return status(folder)


def accounted(cluster, job_id):
    def state():
        return cluster.ask("sacct", "-nXPj", job_id, "--format=State")

    wait_until(lambda: state() not in ("", "RUNNING", "PENDING"), seconds=30, pause=0.5)
    return state()


def held_at_step_7(tmp_path, until):
    """Keeps the first attempt in its seventh step until a file matches `until`."""
    code = f"while not glob.glob('{tmp_path}/{until}'): time.sleep(0.1)"
    return sabotage(tmp_path, rank=0, step=7, when=FIRST_ATTEMPT, code=code)


def assert_completed_as_if_undisturbed(folder, local_losses):
    final = wait_for_end(folder)
    assert (final["status"], final["reason"]) == ("completed", None)
    assert final["requeues"] >= 1
    assert [line["step"] for line in metrics(folder)] == list(range(1, 13))
    assert len({line["attempt"] for line in metrics(folder)}) > 1
    assert losses(folder) == local_losses


def test_four_ranks_on_two_nodes_match_the_local_run_whatever_becomes_of_the_checkout(
    cluster, local_losses, fresh_ranks, tmp_path, monkeypatch
):
    checkout, folder, odd = tmp_path / "checkout", tmp_path / "it's a run; $x", """a b 'c' "d" $HOME; e | f"""
    for name in ("primus", "conf"):
        shutil.copytree(ROOT / name, checkout / name)
    monkeypatch.setenv("HF_TOKEN", "only-in-the-shell")
    monkeypatch.setenv("MASTER_ADDR", "left.over.invalid")
    expected = f"[{odd!r}, {odd!r}, 'llehs-eht-ni-ylno'[::-1]]"
    check = f"assert [os.environ[name] for name in ('ODD', 'TOO', 'HF_TOKEN')] == {expected}"
    overrides = [
        *shlex.split(f"{TWO_NODES} gpus_per_node=2 {sabotage(tmp_path, rank=3, step=1, code=check)}"),
        *(f"run.dir={folder}", f"run.name={odd}", f"+env.ODD={odd}", f"launcher.setup=export TOO={shlex.quote(odd)}"),
        *("+launcher.sbatch.hold=true", "format=json"),
    ]
    done = subprocess.run([sys.executable, "-m", "primus", *overrides], cwd=checkout, capture_output=True, text=True)
    submitted = json.loads(done.stdout)
    assert (done.returncode, submitted["status"]) == (0, "submitted"), done.stderr
    assert f"Submitted as job {submitted['job_id']}" in done.stderr
    assert cluster.ask("squeue", "-hj", submitted["job_id"], "-o", "%j") == odd
    assert "Another job" in primus(overrides).stderr

    shutil.rmtree(checkout / "primus")
    cluster.ask("scontrol", "release", submitted["job_id"])
    final = wait_for_end(folder)
    assert (final["status"], final["hardware"]["hosts"]) == ("completed", ["n1", "n2"]), final["reason"]
    assert losses(folder) == pytest.approx(local_losses, rel=1e-5)
    assert accounted(cluster, submitted["job_id"]) == "COMPLETED"
    assert not [path for path in folder.rglob("*") if path.is_file() and b"only-in-the-shell" in path.read_bytes()]


@pytest.mark.thorough
def test_at_the_time_limit_it_saves_requeues_and_goes_on_in_the_same_wandb_run(local_losses, tmp_path):
    folder, hold = tmp_path / "run", held_at_step_7(tmp_path, "run/logs/attempts/*/warned")
    done = succeed(f"{TWO_NODES} launcher.time=0:02:00 launcher.wait=true wandb.mode=offline {hold} run.dir={folder}")
    assert "Requeued after the time limit" in done.stdout
    assert "step 12/12" in done.stdout
    assert_completed_as_if_undisturbed(folder, local_losses)
    assert {file.name for file in folder.glob("wandb/offline-*/*.wandb")} == {f"run-{result(folder)['run_id']}.wandb"}


@pytest.mark.thorough
def test_preempted_it_saves_and_goes_on(cluster, local_losses, tmp_path):
    folder = tmp_path / "run"
    succeed(f"{TWO_NODES} {held_at_step_7(tmp_path, 'run/logs/attempts/*/warned')} run.dir={folder}")
    wait_until(lambda: len(metrics(folder)) == 6)
    cluster.ask("sbatch", "-p", "urgent", "-N2", "--ntasks-per-node=16", "-o", "/dev/null", "--wrap=true")
    assert_completed_as_if_undisturbed(folder, local_losses)
    assert "Resumed from step 7" in (folder / "logs" / "rank0.log").read_text()


@pytest.mark.thorough
def test_after_a_node_dies_it_goes_on_from_the_last_checkpoint(cluster, local_losses, tmp_path):
    folder = tmp_path / "run"
    succeed(f"{TWO_NODES} checkpoint.every=4 {held_at_step_7(tmp_path, 'crashed')} run.dir={folder}")
    wait_until(lambda: len(metrics(folder)) == 6 and (folder / "checkpoints" / "step-4").exists())
    cluster.do("crash")
    try:
        (tmp_path / "crashed").touch()
        wait_until(lambda: status(folder)["status"] != "running", pause=1)
        assert status(folder)["status"] == "submitted"
    finally:
        cluster.do("revive")
    assert_completed_as_if_undisturbed(folder, local_losses)
    assert "Resumed from step 4" in (folder / "logs" / "rank0.log").read_text()


def test_the_example_plug_in_trains_on_two_nodes_that_never_had_it(cluster, example_plug_in, tmp_path):
    site, folder = shutil.copytree(example_plug_in, tmp_path / "site"), tmp_path / "run"
    line = f"hw=cpu {SMALL} data=sums objective=z_loss launcher=slurm nodes=2 +launcher.sbatch.hold=true format=json"
    job_id = with_plug_in(site, f"{line} run.dir={folder}").json["job_id"]
    shutil.rmtree(site)
    cluster.ask("scontrol", "release", job_id)
    final = wait_for_end(folder)
    assert (final["status"], final["hardware"]["hosts"]) == ("completed", ["n1", "n2"]), final["reason"]
    assert final["versions"]["torchtitan"] == "0.2.2"
    assert losses(folder) == pytest.approx([each["cross_entropy"] + 1e-4 * each["z_loss"] for each in metrics(folder)])
    assert losses(folder)[-1] < losses(folder)[0]


@pytest.mark.thorough
def test_when_rank_3_fails_the_job_fails_and_names_it(cluster, tmp_path):
    fault = sabotage(tmp_path, rank=3, step=2, code="raise KeyError('boom')")
    done = primus(f"{TWO_NODES} gpus_per_node=2 launcher.wait=true {fault} run.dir={tmp_path / 'run'}")
    final = result(tmp_path / "run")
    assert (done.status, final["status"], final["reason"]) == (1, "failed", "rank 3 on n2: KeyError: 'boom'")
    assert accounted(cluster, final["job_id"]) == "FAILED"
    assert "boom" in succeed(f"logs {tmp_path / 'run'} --rank 3").stdout


@pytest.mark.thorough
def test_cancel_saves_and_does_not_requeue_and_resume_submits_again(cluster, local_losses, tmp_path):
    folder = tmp_path / "run"
    succeed(f"{TWO_NODES} {held_at_step_7(tmp_path, 'cancelled')} run.dir={folder}")
    wait_until(lambda: len(metrics(folder)) == 6)
    succeed(f"cancel {folder}")
    (tmp_path / "cancelled").touch()
    final = wait_for_end(folder)
    assert (final["status"], final["reason"]) == ("stopped", "cancelled at step 7; saved")
    assert cluster.ask("squeue", "-h") == ""
    succeed(f"resume {folder} launcher.wait=true")
    assert losses(folder) == local_losses


def test_a_waiting_job_can_be_cancelled_and_one_removed_behind_our_back_is_seen(cluster, tmp_path):
    succeed(f"-m {RUN} launcher=slurm +launcher.sbatch.hold=true seed=1,2 launcher.parallel=1 run.dir={tmp_path}")
    assert "JobHeld" in status(tmp_path / "0")["reason"]
    assert "ArrayTaskThrottle=1" in cluster.ask("scontrol", "show", "job", status(tmp_path / "0")["job_id"])
    succeed(f"cancel {tmp_path / '0'}")
    cluster.ask("scancel", status(tmp_path / "1")["job_id"])
    seen = [each["status"] for each in succeed(f"status {tmp_path} --json").json]
    assert seen[0] == "stopped"
    assert seen[1] in ("stopped", "failed")


def test_a_copy_does_not_own_the_originals_job_and_a_moved_run_does(cluster, tmp_path):
    original, copy, moved = (tmp_path / name for name in ("original", "copy", "moved"))
    job_id = succeed(f"{RUN} launcher=slurm +launcher.sbatch.hold=true run.dir={original} format=json").json["job_id"]
    shutil.copytree(original, copy)
    original.rename(moved)
    assert "Nothing there is running" in succeed(f"cancel {copy} --now").stdout
    assert (status(copy)["status"], status(copy)["job_id"], status(moved)["job_id"]) == ("stopped", None, job_id)
    assert cluster.ask("squeue", "-h", "-j", job_id, "-o", "%T") == "PENDING"
    succeed(f"cancel {moved}")
    assert cluster.ask("squeue", "-h", "--states=PENDING") == ""

    before = snapshot(moved)
    assert primus(f"resume {moved} launcher.partition=none train.steps=20").status == 2
    assert snapshot(moved) == before


@pytest.mark.thorough
def test_a_sweep_of_mixed_sizes_survives_an_impossible_point_and_a_crash(tmp_path):
    folder = tmp_path / "sweep"
    (tmp_path / "points.yaml").write_text(
        "points:\n  - nodes=1,2\n  - parallelism.tp=3\n  - {optimizer.lr: 1e30}\n  - launcher.partition=none seed=1\n"
    )
    done = primus(f"-m sweep={tmp_path / 'points.yaml'} {RUN} launcher=slurm launcher.wait=true run.dir={folder}")
    assert done.status == 1
    rows = list(csv.DictReader((folder / "summary.csv").read_text().splitlines()))
    assert [row["status"] for row in rows] == ["completed", "completed", "skipped", "failed", "skipped"]
    assert result(folder / "1")["hardware"]["hosts"] == ["n1", "n2"]
    assert result(folder / "0")["hardware"]["devices"] == 1
    assert "does not divide" in rows[2]["reason"]
    assert "NaN" in rows[3]["reason"]
    assert "invalid partition" in rows[4]["reason"].lower()
    assert float(rows[0]["scaling_efficiency"]) == 1


@pytest.mark.parametrize("flags", ["", "-m seed=1,2"])
def test_what_sbatch_refuses_is_a_plain_message_and_leaves_nothing(flags, tmp_path):
    done = primus(f"{flags} {RUN} launcher=slurm launcher.partition=none run.dir={tmp_path / 'run'}")
    assert done.status == 2
    assert "invalid partition" in done.stderr.lower()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("asked", "cause"),
    [("nodes=4", "nodes is outside"), ("-m seed=1,2 launcher.partition=urgent launcher.time=2:00:00", "time is over")],
)
def test_a_job_past_its_partitions_limits_is_not_left_to_wait_for_ever(cluster, asked, cause, tmp_path):
    done = primus(f"{asked} {RUN} launcher=slurm run.dir={tmp_path / 'run'}")
    assert (done.status, cause in done.stderr) == (2, True), done.stderr
    assert cluster.ask("squeue", "-h", "--states=PENDING") == ""
    assert not list(tmp_path.iterdir())


def test_the_dry_run_prints_the_script_that_is_submitted(cluster, tmp_path):
    line = f"hw=mi300x launcher=slurm nodes=2 launcher.time=1:30:00 +launcher.sbatch.hold=true run.dir={tmp_path}"
    shown = succeed(f"{line} dry_run=true format=json").json["command"]
    job_id = succeed(f"{line} format=json").json["job_id"]
    job = cluster.ask("scontrol", "show", "job", job_id)
    assert cluster.ask("scontrol", "write", "batch_script", job_id, "-") == shown.strip()
    cluster.ask("scancel", job_id)
    assert all(each in job for each in ("TimeLimit=01:30:00", "NumTasks=16", "gpu:8"))


@pytest.mark.thorough
@pytest.mark.parametrize(
    "within", [[], pytest.param(["salloc", "-N2"], marks=pytest.mark.exhaustive)], ids=["job", "salloc"]
)
def test_the_ranks_start_again_in_the_same_job_to_time_and_to_back_off(within, cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder, hook = tmp_path / "run", planted(tmp_path, seconds={2: [3, 3], 1: [4, 4]}, too_large={2: 7})
    line = f"hw=cpu hw.memory_gib=8 {SMALL} train.steps=8 train.global_batch_size=4 tune=true plan.timing_budget=1e12"
    line += f" {hook} train.keep_gathered=true train.defer_reduction=all"
    line += f" launcher=slurm nodes=2 run.dir={folder}"
    command = [*within, sys.executable, ROOT / "launch.py", *shlex.split(line), "launcher.max_requeues=0"]
    done = subprocess.run([*command, "launcher.wait=true"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Rank 1 on n2 ran out of memory" in done.stderr
    final = result(folder)
    assert [each["outcome"] for each in final["tuning"]["timings"]] == ["timed", "timed"]
    assert (final["status"], final["requeues"], final["hardware"]["hosts"]) == ("completed", 0, ["n1", "n2"])
    assert [line["step"] for line in metrics(folder)] == list(range(1, 9))
    assert accounted(cluster, final["job_id"]) == "COMPLETED"


@pytest.mark.thorough
def test_inside_an_allocation_it_uses_the_allocation(cluster, local_losses, tmp_path):
    command = ["salloc", "-N2", "--ntasks-per-node=1", sys.executable, ROOT / "launch.py", *shlex.split(TWO_NODES)]
    done = subprocess.run([*command, f"run.dir={tmp_path}"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"Granted job allocation {result(tmp_path)['job_id']}" in done.stderr
    assert losses(tmp_path) == local_losses


@pytest.mark.parametrize("end", ["killed", pytest.param("cancelled", marks=pytest.mark.thorough)])
def test_tokenising_on_two_nodes_that_is_ended_half_way_redoes_only_unfinished_files(end, cluster, tmp_path):
    texts, folder = [f"book {number} " * (900 + number) + "end" for number in range(8)], tmp_path / "run"
    (tmp_path / "books").mkdir()
    for number, text in enumerate(texts):
        (tmp_path / f"books/{number}.txt").write_text(text)
    line = f"task=preprocess data=text data.path={tmp_path}/books data.cache_dir={tmp_path}/cache data.workers=1"
    parts = source_of(config := resolved(line)).missing_parts(config)

    def finished():
        return {each: each.stat().st_mtime_ns for each in tmp_path.glob("cache/parts/*/tokens.bin")}

    with contextlib.ExitStack() as held:
        for part in parts[:4]:  # the smallest, which each node comes to last
            held.enter_context(FileLock(part.folder.with_suffix(".lock")))
        succeed(f"{line} hw=mi300x launcher=slurm nodes=2 run.dir={folder}")
        wait_until(lambda: len(finished()) == 4)
        job_id = result(folder)["job_id"]
        assert cluster.ask("squeue", "-hj", job_id, "-o", "%D") == "2"
        assert list(folder.glob("logs/attempts/*/data/reports/1"))
        cluster.ask("scancel", "--signal=KILL", job_id) if end == "killed" else succeed(["cancel", folder])
        ended = wait_for_end(folder)
    assert "finished files are kept" in ended["reason"] if end == "cancelled" else ended["status"] != "completed"

    before = finished()
    assert "Tokenising 4 files on 2 nodes." in succeed(f"resume {folder} launcher.wait=true").stdout
    assert len(finished()) == 8 and before.items() < finished().items()
    (tokens,) = tmp_path.glob("cache/*/tokens.bin")
    assert np.fromfile(tokens, "<u2").tolist() == [token for text in texts for token in (*text.encode(), 256)]


@pytest.mark.thorough
def test_a_video_model_encodes_its_clips_and_trains_on_two_nodes(tmp_path):
    from examples.moving_squares import write_clips

    write_clips(tmp_path / "clips", 32)
    done = succeed(
        f"model=wan2.2_tiny hw=cpu launcher=slurm launcher.wait=true nodes=2 parallelism.cp=2 train.steps=20 "
        f"data=video data.path={tmp_path}/clips generate.every=20 run.dir={tmp_path}/run"
    )
    assert "12 of 12 clips are used" in done.stdout
    assert result(tmp_path / "run")["hardware"]["nodes"] == 2
    assert losses(tmp_path / "run")[-1] < losses(tmp_path / "run")[0]
    assert len(list(tmp_path.glob("run/videos/step-20/*.mp4"))) == 2
