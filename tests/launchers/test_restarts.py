"""The ranks start again in the same allocation: to back off after running out of memory, and to time settings."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from primus.config.compose import recompose
from primus.config.convert import resolved
from primus.io.files import append_line
from primus.jobs.claim import claim_folder
from primus.launchers import single_rank
from primus.launchers.lifeline import Child
from primus.launchers.ranks import record_silent_exit
from primus.launchers.restarts import attempt_name, prepare_restart
from primus.plan.resolve import resolve
from primus.runs.events import RankError, out_of_memory, record_error
from primus.runs.folder import RunFolder, StopRequest
from primus.runs.result import update_result
from primus.runs.tuning import TIMED_STATUS, timing_file
from primus.tasks.summary import plan_rows
from tests.support.command import losses, metrics, primus, processes_of, result, sabotage, succeed
from tests.support.configs import SMALL, TOY, plan
from tests.support.planted_steps import planted
from tests.support.softgpu.machine import Machine

TWO_CPUS = "hw=cpu gpus_per_node=2 train.global_batch_size=8"
TIMED = f"{TOY} {TWO_CPUS} tune=true plan.timing_budget=1e12"
LLAMA = "model=llama3_70b hw=mi355x precision=fp8 launcher=slurm dry_run=true"


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def stored(folder):
    return resolved(RunFolder(folder).read_config()).train


def resumed(folder):
    return resolve(recompose(folder.read_config(), ["dry_run=true"]))


def messages(folder):
    return " ".join(json.loads(line).get("message", "") for line in folder.events_file.read_text().splitlines())


@pytest.mark.slow
@pytest.mark.softgpu
def test_a_gpu_with_less_memory_than_the_plan_believes_backs_off_and_gets_the_losses_of_a_run_that_was_told(
    use_machine, tmp_path, monkeypatch
):
    use_machine(Machine(free_mib=18))
    monkeypatch.setattr("primus.plan.memory.GPU_RUNTIME_GIB", 0)  # the software GPU's driver holds no memory
    line = (
        "model.dim=64 model.n_layers=4 model.ffn_dim=256 train.seq_len=128 train.global_batch_size=8 train.steps=3 "
        "train.compile=false precision.dtype=float32 kernels.attention=sdpa"
    )
    done = succeed(f"{line} run.dir={tmp_path}/misled")
    assert "local 8 x" in done.stdout
    assert "Rank 0 on" in done.stderr and "Backing off: train.local_batch_size 8 -> 4" in done.stderr
    assert "backed off" in done.stdout

    told = succeed(f"{line} hw.memory_gib={18 / 1024} run.dir={tmp_path}/told")
    assert "Backing off" not in told.text
    assert stored(tmp_path / "misled") == stored(tmp_path / "told")
    assert losses(tmp_path / "misled") == losses(tmp_path / "told")
    assert (
        result(tmp_path / "misled")["plan"]["peak_memory_gib"] == result(tmp_path / "told")["plan"]["peak_memory_gib"]
    )

    later = succeed(f"{line} optimizer.lr=0.1 dry_run=true").stdout
    assert f"local {stored(tmp_path / 'told').local_batch_size} x" in later
    assert "ran out of memory, and went on with these settings" in later


@pytest.mark.slow
def test_a_rank_that_runs_out_later_goes_on_from_the_checkpoint_and_a_resume_stays_lean(tmp_path):
    folder = tmp_path / "run"
    line = f"{SMALL} {TWO_CPUS} tune=true checkpoint.every=2 checkpoint.keep=9 {planted(tmp_path, too_large={4: 4})}"
    done = succeed(f"{line} run.dir={folder} format=json")
    assert "Rank 1 on" in done.stderr and "from step 2's checkpoint" in done.stderr
    assert [each["step"] for each in metrics(folder)] == [1, 2, 3, 4, 5]
    assert {"step": 3, "key": "train.local_batch_size", "old": 4, "new": 2} in done.json["changes"]
    assert not processes_of(folder)
    assert "already complete" in succeed(f"{line} run.dir={folder}").stdout

    for gone in ("cache", "run/checkpoints/step-4", "run/checkpoints/step-5"):
        shutil.rmtree(tmp_path / gone)
    for again in (resolve(recompose(RunFolder(folder).read_config(), [])), plan(f"{line} run.dir={folder}")):
        assert again.config.train.local_batch_size == 2


@pytest.mark.slow
def test_the_fastest_on_its_slowest_rank_is_kept_and_remembered_and_the_timing_leaves_no_trace(tmp_path):
    line = f"{TIMED} {planted(tmp_path, seconds={4: [3, 3], 1: [1, 5], 2: [2.5, 2]})}"
    done = succeed(f"{line} run.dir={tmp_path}/timed")
    timings = result(tmp_path / "timed")["tuning"]["timings"]
    by_batch = [(each["settings"]["train.local_batch_size"], each["step_seconds"]) for each in timings]
    assert by_batch == [(4, [3] * 4), (1, [5] * 4), (2, [2.5] * 4)]
    assert "2.5 s a step (kept): train.local_batch_size 4 -> 2" in done.stdout

    succeed(f"{TOY} {TWO_CPUS} train.local_batch_size=2 run.dir={tmp_path}/given")
    timed, given = (
        [(each["loss"], each["grad_norm"]) for each in metrics(tmp_path / run)] for run in ("timed", "given")
    )
    assert timed == given

    later = succeed(f"{line} seed=1 dry_run=true").stdout
    assert "local 2 x" in later and "none, since an earlier job has timed them" in later
    assert "local 4 x" in succeed(f"{line} plan.timing_budget=0 dry_run=true").stdout
    assert "local 4 x" in succeed(f"{line} train.seq_len=64 dry_run=true").stdout
    (entry,) = succeed("cache --prune --json").json
    assert (entry["kind"], entry["pruned"]) == ("tuning", False)
    file = Path(entry["path"])
    file.write_text(json.dumps(json.loads(file.read_text()) | {"time": time.time() - 31 * 86400}))
    assert "local 4 x" in succeed(f"{line} dry_run=true").stdout
    assert succeed("cache --prune --json").json[0]["pruned"]


@pytest.mark.slow
@pytest.mark.parametrize("step", [22, pytest.param(2, marks=pytest.mark.exhaustive)], ids=["the last step", "earlier"])
def test_a_stop_during_the_timing_leaves_the_run_as_it_was_planned(tmp_path, step):
    stop = sabotage(tmp_path, rank=1, step=step, code="os.kill(os.getpid(), signal.SIGTERM)")
    assert "while timing its settings" in primus(f"{TIMED} {stop} run.dir={tmp_path}/run").stdout
    assert (result(tmp_path / "run")["status"], losses(tmp_path / "run")) == ("stopped", [])
    assert stored(tmp_path / "run").local_batch_size == 4
    assert "settings first" in succeed(f"resume {tmp_path}/run dry_run=true").stdout


@pytest.mark.slow
def test_a_plug_ins_scheduler_gets_the_restarts_from_run_rank(tmp_path):
    hook = planted(tmp_path, seconds={1: [4, 4], 2: [3, 3]}, too_large={4: 2})
    folder, lock = claim_folder(plan(f"{TIMED} {hook} run.dir={tmp_path}/run"))
    code = "import sys; from primus import api; sys.exit(api.run_rank(sys.argv[1], int(sys.argv[2]), 'job'))"
    with lock:
        ranks = [subprocess.Popen([sys.executable, "-c", code, folder.path, rank]) for rank in "01"]
        assert [each.wait(200) for each in ranks] == [0, 0]
    assert [each["outcome"] for each in result(folder.path)["tuning"]["timings"]] == ["out of memory", "timed", "timed"]
    assert (result(folder.path)["status"], stored(folder.path).local_batch_size) == ("completed", 2)


class Allocation:
    """A claimed run whose attempts end as the test says, with no rank."""

    def __init__(self, tmp_path, line=""):
        self.folder, lock = claim_folder(plan(f"{LLAMA} {line} run.dir={tmp_path}/run"))
        lock.close()
        self._restarts = 0

    @property
    def attempt(self):
        return attempt_name("7.0", self._restarts)

    @property
    def outcomes(self):
        return [each["outcome"] for each in result(self.folder.path)["tuning"]["timings"]]

    def ends(self, *, runs_out=None, fails=False, step=None, cost=None, hosts=("n1",), reached=0):
        """Returns whether the ranks start again. With a `cost` in seconds, the attempt was a timing."""
        if reached:
            append_line(self.folder.metrics_file, {"step": reached, "loss": 1.0, "attempt": self.attempt})
        if runs_out or fails:
            record_error(self.folder, self.attempt, RankError(0, "Connection reset by peer"))
        if runs_out:
            record_error(self.folder, self.attempt, out_of_memory(5, runs_out, "said the library"))
        if cost:
            report = {"began_at": time.time() - cost, "hosts": hosts}
            report |= {"outcome": "timed", "step_seconds": [step] * 4} if step else {}
            self.folder.attempt_dir(self.attempt).mkdir(parents=True, exist_ok=True)
            timing_file(self.folder, self.attempt).write_text(json.dumps(report))
        again = prepare_restart(self.folder, self.attempt)
        self._restarts += 1
        return again


def test_backing_off_ends_at_the_leanest_changes_no_given_key_and_is_then_taken_back(tmp_path):
    first = plan(f"{LLAMA} train.local_batch_size=3").config.train
    job, needs = Allocation(tmp_path, "train.local_batch_size=3"), []
    while job.ends(runs_out="gpu"):
        needs.append(result(job.folder.path)["plan"]["memory_gib"]["total"])
        last = stored(job.folder.path)
    assert 1 <= len(needs) <= 4 and needs == sorted(set(needs), reverse=True)
    assert (last.local_batch_size, last.grad_accum) == (3, first.grad_accum)
    assert (last.activation_checkpoint, last.lighter_layers) == ("full", 0)
    assert plan(f"{LLAMA} train.local_batch_size=3").config.train == first
    assert resumed(job.folder).config.train == first and not result(job.folder.path)["tuning"]["back_offs"]


def test_a_start_loses_many_steps_only_once_and_then_leaves_the_leaner_settings_to_a_resume(tmp_path):
    job = Allocation(tmp_path, "train.steps=400 checkpoint.every=0")
    assert job.ends(runs_out="gpu", reached=399) and job.ends(runs_out="gpu", reached=20)
    assert "from the beginning, which loses 399 steps" in messages(job.folder)
    before = stored(job.folder.path)
    assert not job.ends(runs_out="gpu", reached=21)
    assert messages(job.folder).count("The ranks start again") == 2 and "`resume " in messages(job.folder)
    again = resumed(job.folder)
    assert again.config.train == stored(job.folder.path) != before
    header = " ".join(" ".join(row) for row in plan_rows(again))
    assert "% slower than untuned" in header and "backed off to these settings" in header


@pytest.mark.parametrize(
    ("line", "ran_out_after", "then", "is_remembered"),
    [
        ("", 1, {"reached": 1}, True),
        ("", 40, {"reached": 50}, False),
        ("", 0, {"fails": True}, False),
        ("", 0, {"reached": 1, "runs_out": "gpu"}, False),
        ("eval.every=1", 0, {"reached": 50}, False),
    ],
    ids=["early", "late", "no step", "out again", "perhaps in evaluation"],
)
def test_later_jobs_take_a_back_off_only_if_it_came_early_and_helped(
    tmp_path, line, ran_out_after, then, is_remembered
):
    first, job = plan(LLAMA).config.train, Allocation(tmp_path, line)
    assert job.ends(runs_out="gpu", reached=ran_out_after)
    job.ends(**then)
    assert plan(LLAMA).config.train == (stored(job.folder.path) if is_remembered else first)
    assert plan(f"{LLAMA} plan.timing_budget=0").config.train == first


def test_a_timed_winner_stays_until_leaner_settings_have_run_and_those_count_as_not_timed(tmp_path):
    job = Allocation(tmp_path, "train.steps=50000")
    assert all(job.ends(step=20, cost=300) for _ in job.outcomes)
    (file,) = (tmp_path / "cache/primus/tuning").iterdir()
    timed = json.loads(file.read_text())
    assert job.ends(runs_out="gpu") and json.loads(file.read_text()) == timed
    job.ends(reached=1)
    assert (timed["was_timed"], json.loads(file.read_text())["was_timed"]) == (True, False)


def test_an_untuned_job_takes_nothing_from_a_tuned_one_with_the_same_open_keys(tmp_path):
    line = "nodes=8 train.local_batch_size=6 train.activation_checkpoint=full"
    recipe, job = plan(f"{LLAMA} {line} tune=false train.fuse_projections=true"), Allocation(tmp_path, line)
    assert job.ends(runs_out="gpu") and not job.ends(reached=1)
    assert plan(f"{LLAMA} {line}").config.train == stored(job.folder.path) != recipe.config.train
    assert plan(f"{LLAMA} {line} tune=false train.fuse_projections=true").config.train == recipe.config.train


@pytest.mark.parametrize(
    ("line", "ending", "backs_off"),
    [
        ("tune=false", {"runs_out": "gpu"}, False),
        ("tune=false train.local_batch_size=2 train.activation_checkpoint=auto", {"runs_out": "gpu"}, True),
        ("", {"runs_out": "host"}, False),
        ("", {"fails": True}, False),
    ],
    ids=["the recipe", "an automatic policy", "the host's memory", "another error"],
)
def test_only_the_devices_memory_on_settings_that_primus_chose_is_a_reason_to_back_off(
    tmp_path, line, ending, backs_off
):
    job = Allocation(tmp_path, line)
    before = stored(job.folder.path)
    assert job.ends(**ending) == backs_off
    assert (stored(job.folder.path) != before) == backs_off


def test_deepep_that_an_estimate_let_in_goes_last(tmp_path):
    line = "model=deepseek_v3_16b precision=bf16 tune=false train.keep_gathered=false"
    job = Allocation(tmp_path, line)
    update_result(job.folder, kernels={"dispatch": {"chosen": "deepep"}})
    assert job.ends(runs_out="gpu")
    assert job.folder.read_config().kernels.dispatch == "all_to_all"
    assert not job.ends(runs_out="gpu")


def test_an_abort_counts_if_its_own_part_of_the_log_speaks_of_memory(tmp_path):
    job = Allocation(tmp_path)
    survived = "OutOfMemoryError: HIP out of memory"
    for said, backs_off in [
        ("step=1 loss=9\nAborting with error : HSA_STATUS_ERROR_OUT_OF_RESOURCES", True),
        ("Oops", False),
        (f"{survived}\nstep=1 loss=9\nMemory access fault", False),
        (f"kernels.attention is aiter. sdpa: it raised {survived}\nMemory access fault", False),
    ]:
        with job.folder.log_file(3).open("ab") as log:
            start, process = log.tell(), Child(["sh", "-c", f"ulimit -c 0; echo '{said}'; kill -ABRT $$"], log)
        process.log_start = start
        process.wait()
        record_silent_exit(job.folder, job.attempt, 3, process)
        assert job.ends() == backs_off


def test_a_run_that_is_cancelled_as_it_runs_out_stops_with_the_leaner_settings(tmp_path):
    job = Allocation(tmp_path)
    before = stored(job.folder.path)
    job.folder.request_stop(StopRequest("cancelled"))
    assert not job.ends(runs_out="gpu")
    assert result(job.folder.path)["status"] == "stopped"
    assert stored(job.folder.path) != before
    assert "start again" not in messages(job.folder)


def test_an_unwritable_cache_costs_only_a_warning(tmp_path):
    job = Allocation(tmp_path)
    (tmp_path / "cache/primus/tuning").write_text("in the way")
    assert job.ends(runs_out="gpu") and not job.ends(reached=1)
    assert "Export a writable XDG_CACHE_HOME" in messages(job.folder)


def test_a_signal_that_reaches_a_supervisor_as_its_rank_ends_a_timing_stops_the_run(tmp_path, monkeypatch):
    job = Allocation(tmp_path, "model=llama3_8b gpus_per_node=1 train.steps=500000")
    report = {"began_at": time.time(), "hosts": ["n1"], "outcome": "timed", "step_seconds": [1] * 4}
    job.folder.attempt_dir(job.attempt).mkdir(parents=True)
    timing_file(job.folder, job.attempt).write_text(json.dumps(report))
    (rank := Child(["sh", "-c", f"exit {TIMED_STATUS}"])).wait()
    monkeypatch.setattr(single_rank, "start_rank", lambda *_: rank)
    monkeypatch.setattr(single_rank, "provide_image", lambda _: None)
    monkeypatch.setattr("signal.signal", lambda number, handle: handle(number, None))
    single_rank.run_rank(job.folder.path, 0, job.attempt)
    assert (result(job.folder.path)["status"], job.outcomes[0]) == ("stopped", "timed")


def test_the_timing_ends_before_its_real_cost_would_pass_one_percent(tmp_path):
    job = Allocation(tmp_path, "train.steps=50000")  # 1% of 50,000 steps of 20 s is 10,000 s
    assert job.ends(step=25, cost=3400) and job.ends(step=20, cost=3400)
    assert job.outcomes == ["timed", "timed", "skipped", "skipped"]
    assert stored(job.folder.path).local_batch_size == plan(f"{LLAMA} tune=false").config.train.local_batch_size


def test_a_contender_that_was_timed_on_other_nodes_is_timed_again(tmp_path):
    job = Allocation(tmp_path, "train.steps=50000")
    assert job.ends(step=25, cost=300) and job.ends(step=20, cost=300, hosts=["n2"])
    assert job.outcomes == ["waiting", "timed", "waiting", "waiting"]


def test_a_failure_of_the_first_contender_ends_the_timing_and_is_not_remembered(tmp_path):
    job = Allocation(tmp_path, "train.steps=50000")
    before = stored(job.folder.path)
    assert job.ends(fails=True, cost=300)
    assert "waiting" not in job.outcomes and stored(job.folder.path) == before
    assert not (tmp_path / "cache/primus/tuning").exists()


def test_if_every_contender_runs_out_the_run_backs_off(tmp_path):
    job = Allocation(tmp_path, "train.steps=50000")
    planned = result(job.folder.path)["plan"]["memory_gib"]["total"]
    assert all(job.ends(runs_out="gpu", cost=300) for _ in job.outcomes)
    assert result(job.folder.path)["plan"]["memory_gib"]["total"] < planned
