"""A started run loses nothing: not to a kill, a signal, a bad disk or another layout."""

import random
import shutil
import signal
import time

import pytest

from tests.support.command import (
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

pytestmark = pytest.mark.slow
STEPS = 40


@pytest.fixture(scope="module")
def line(tmp_path_factory):
    book = write_prose(tmp_path_factory.mktemp("text") / "book.txt", 6000)  # more than one epoch
    return (
        "hw=cpu model=deepseek_v3_tiny model.dim=64 model.n_layers=2 train.seq_len=32 train.local_batch_size=4 "
        f"data=text data.path={book} train.steps={STEPS} checkpoint.every=4 eval.every=10 gpus_per_node=2"
    )


@pytest.fixture(scope="module")
def undisturbed(line, tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    succeed(f"{line} checkpoint.keep=3 run.dir={folder}")
    return folder


@pytest.fixture
def cut_short(undisturbed, tmp_path):
    """Returns a copy of the undisturbed run, as if it had died just before saving its last step."""
    folder = shutil.copytree(undisturbed, tmp_path / "run")
    shutil.rmtree(folder / "checkpoints" / f"step-{STEPS}")
    (folder / "result.json").write_text((folder / "result.json").read_text().replace("completed", "running"))
    return folder


def numbers(folder):
    return [[line.get(name) for name in ("step", "loss", "grad_norm", "lr", "eval_loss")] for line in metrics(folder)]


def saved(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


def test_only_the_newest_checkpoints_are_kept(undisturbed):
    assert saved(undisturbed) == ["step-32", "step-36", "step-40"]


@pytest.mark.thorough
def test_killed_at_random_moments_and_during_a_save_it_resumes_bit_identically(line, undisturbed, tmp_path):
    chance = random.Random(7)

    def kill_when(condition, delay):
        launcher = start(f"{line} run.dir={tmp_path}")
        wait_until(lambda: condition() or launcher.poll() is not None, pause=0.002)
        time.sleep(delay)
        launcher.kill()
        assert launcher.wait() == -signal.SIGKILL, launcher.stdout.read()
        wait_until(lambda: not processes_of(tmp_path), seconds=10)

    first, second = chance.randint(2, 6), chance.randint(22, 28)
    kill_when(lambda: len(metrics(tmp_path)) >= first, chance.uniform(0, 0.05))
    kill_when(lambda: any(tmp_path.glob("checkpoints/.draft-16/*.distcp")), 0)
    assert "step-16" not in saved(tmp_path)
    kill_when(lambda: len(metrics(tmp_path)) >= second, chance.uniform(0, 0.05))
    assert succeed(f"status {tmp_path} --json").json[0]["status"] == "failed"

    assert "Resumed from step" in succeed(f"resume {tmp_path}").stdout
    assert numbers(tmp_path) == numbers(undisturbed)
    assert saved(tmp_path) == ["step-36", "step-40"]


def test_a_signal_saves_and_stops_and_a_second_job_is_kept_out_meanwhile(line, undisturbed, tmp_path):
    command = f"{line} checkpoint.every=1000 run.dir={tmp_path}"
    for number in (signal.SIGINT, signal.SIGTERM):
        before, launcher = len(metrics(tmp_path)), start(command)
        wait_until(lambda: processes_of(tmp_path))
        assert "Another job is running" in primus(command).stderr
        wait_until(lambda: len(metrics(tmp_path)) >= before + 2)  # noqa: B023
        launcher.send_signal(number)
        assert launcher.wait() == 1
        assert result(tmp_path)["status"] == "stopped"
        assert f"step-{result(tmp_path)['steps_done']}" in saved(tmp_path)
    assert numbers(tmp_path) == numbers(undisturbed)[: result(tmp_path)["steps_done"]]


@pytest.mark.parametrize(
    "layout",
    [
        "gpus_per_node=1",
        "parallelism.tp=2",
        *(pytest.param(each, marks=pytest.mark.thorough) for each in ("gpus_per_node=4", "parallelism.pp=2")),
    ],
)
def test_saved_on_two_ranks_it_resumes_under_another_layout(layout, line, undisturbed, cut_short):
    assert "Resumed from step 36" in succeed(f"{line} {layout} run.dir={cut_short}").stdout
    for resumed, expected in zip(numbers(cut_short), numbers(undisturbed), strict=True):
        assert resumed == pytest.approx(expected, abs=1e-4)


def test_a_damaged_checkpoint_falls_back_loudly_and_more_steps_extend_the_run(undisturbed, cut_short):
    file = cut_short / "checkpoints" / "step-36" / "__1_0.distcp"
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)

    done = succeed(f"resume {cut_short} train.steps={STEPS + 2}")
    assert "step-36 is DAMAGED: __1_0.distcp" in done.stderr
    assert "Resumed from step 32" in done.stdout
    assert [line["step"] for line in metrics(cut_short)] == list(range(1, STEPS + 3))
    assert losses(cut_short)[:33] == losses(undisturbed)[:33]
    assert len(list(cut_short.glob("checkpoints/damaged-36-*"))) == 1


@pytest.mark.thorough
def test_a_disk_that_takes_no_more_fails_the_run_and_keeps_the_last_checkpoint(line, cut_short, tmp_path):
    limit = sabotage(tmp_path, rank=1, step=38, code="resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))")
    done = primus(f"{line} checkpoint.keep=1 {limit} run.dir={cut_short}")
    assert done.status == 1
    assert "could not save step 40" in done.stderr
    assert "Step 36's checkpoint is intact" in done.stderr
    assert saved(cut_short) == ["step-32", "step-36"]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("model.n_layers=3", "model.n_layers was 2, now 3"),
        ("seed=1", "seed was 0, now 1"),
        ("train.global_batch_size=16", "train.global_batch_size was 8, now 16"),
        ("train.steps=10", "already at step 36"),
        ("gpus_per_node=3", "global batch of 8 is fixed"),
    ],
)
def test_another_run_is_refused_with_the_difference_and_nothing_changes(change, expected, line, cut_short):
    before = {path: path.read_bytes() for path in cut_short.glob("*.*")}
    done = primus(f"{line} {change} run.dir={cut_short}")
    assert done.status == 2
    assert expected in done.stderr
    assert before == {path: path.read_bytes() for path in cut_short.glob("*.*")}


def test_a_completed_runs_figures_are_not_passed_off_as_another_commands(line, undisturbed):
    done = primus(f"{line} run.dir={undisturbed} precision=bf16")
    assert done.status == 2
    assert "precision.name was fp32, now bf16" in done.stderr


def test_a_completed_run_is_not_run_again(line, undisturbed):
    before = metrics(undisturbed)
    assert "already complete" in succeed(f"{line} run.dir={undisturbed}").stdout
    assert metrics(undisturbed) == before
