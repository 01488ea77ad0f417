"""`task=measure`, and the plans that rest on it."""

import shutil
from pathlib import Path

import pytest

from benchmarks import planner
from primus.hardware.host import host_memory_gib
from primus.plan.measurements import Measurement, settings_of, store
from primus.plan.memory import GPU_RUNTIME_GIB
from primus.plan.published import published_runs
from primus.plan.speed import planned_compute_seconds
from tests.support.command import metrics, primus, result, sabotage, snapshot, succeed
from tests.support.configs import TOY, plan, resolved
from tests.support.hosts import rocminfo

BIG = "model=llama3_70b hw=mi355x precision=fp8 nodes=16 train.keep_gathered=false tune=false"
PEAKS = "hw.bf16_tflops=0.1 hw.memory_tb_s=0.02 hw.link_gb_s=1"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Gives each test its own cache, so that one test's measurement does not change another's plans."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "cache" / "primus" / "measurements"


def planned(line):
    return succeed(f"{line} task=plan format=json").json


def pretend(line, *, more_gib, slower):
    """Stores a measurement that differs from the plan by the given amounts."""
    config, peak = resolved(f"{line} task=plan"), planned(line)["peak_memory_gib"]
    seconds = planned_compute_seconds(config)
    return store(config, Measurement(settings_of(config), peak + more_gib, peak, seconds * slower, seconds, 1e9))


@pytest.mark.slow
def test_a_real_command_is_measured_without_its_inputs_and_leaves_no_figure_of_a_real_run(tmp_path):
    job = f"model.dim=32 model.n_layers=1 model.ffn_dim=32 train.seq_len=8 nodes=4 gpus_per_node=4 {PEAKS}"
    job += " train.keep_gathered=false train.steps=1000000"
    inputs = "data=text data.path=absent.txt checkpoint.init_from=absent/model eval.every=1 checkpoint.every=1"
    done = succeed(f"{job} {inputs} wandb.mode=offline profile.steps=5000 task=measure run.dir=run format=json")

    assert "rank 0 of 16" in done.stderr
    assert "the network is estimated, not measured" in done.stderr
    assert {path.name for path in Path("run").glob("*/*rank*")} >= {"rank0.log", "step-5000-rank0.trace.json.gz"}
    assert not [name for name in ("logs/rank1.log", "checkpoints", "wandb") if Path("run", name).exists()]
    assert metrics("run") == []
    assert {done.json[key] for key in ("final_loss", "tokens_per_second_per_device", "peak_memory_gib")} == {None}
    assert "completed (mirrored)" in succeed("status run").text
    assert "estimated tokens/s/device" in succeed("report run").text

    found, later = done.json["measurement"], planned(f"{job} {inputs} optimizer.lr=0.1")
    assert found["estimated_speed"]["step_seconds"] > found["compute_seconds"] > 0
    assert later["peak_memory_gib"] == pytest.approx(found["peak_memory_gib"])
    assert later["speed"]["step_seconds"] == pytest.approx(found["estimated_speed"]["step_seconds"])


@pytest.mark.slow
@pytest.mark.thorough
def test_the_peak_memory_is_within_a_tenth_of_the_real_four_rank_jobs(fresh_ranks):
    job = "gpus_per_node=4 model.dim=512 model.n_layers=1 model.vocab_size=98304 train.seq_len=16"
    job += " train.local_batch_size=1 train.steps=2 train.keep_gathered=false run.dir=run format=json"
    job += " +env.THP_MEM_ALLOC_ENABLE=1"  # otherwise page faults are most of the time
    measured = succeed(f"{job} task=measure").json["measurement"]["peak_memory_gib"]
    real = succeed(job)  # in the folder that the measurement has left
    assert real.json["peak_memory_gib"] > 1.2  # of which Python and torch are 0.45
    assert measured == pytest.approx(real.json["peak_memory_gib"], rel=0.1)
    assert "this job's rank 0" in real.stderr
    assert real.json["measurement"] == {}

    before = snapshot("run")
    refused = primus(f"{job} task=measure")
    assert (refused.status, snapshot("run")) == (2, before)
    assert "holds a run of task=train" in refused.stderr


@pytest.mark.slow
@pytest.mark.thorough
def test_a_job_that_the_guard_would_refuse_is_tried_and_running_out_of_memory_is_its_result(tmp_path, cache):
    exhaust = sabotage(tmp_path, rank=0, step=1, code="torch.empty(2**60, dtype=torch.uint8)")
    done = primus(f"{TOY} gpus_per_node=4 hw.memory_gib=0.1 {exhaust} task=measure run.dir=run")
    assert done.status == 1
    assert "It does not fit: rank 0 ran out of memory" in done.stderr
    assert result("run")["measurement"]["out_of_memory"]
    assert not cache.exists()


def test_the_job_has_the_hardwares_gpus_per_node_and_one_card_is_enough(host):
    host(rocminfo=rocminfo("gfx950", "AMD Instinct MI355X", 288, count=1))
    assert resolved(f"{BIG} task=measure").world_size == resolved(f"{BIG} task=plan").world_size == 128
    assert resolved("model=llama3_70b hw=mi355x task=measure").world_size == 8


def test_slurm_is_asked_for_one_gpu():
    script = succeed(f"{BIG} task=measure launcher=slurm dry_run=true format=json").json["command"]
    assert {"--nodes=1", "--ntasks-per-node=1", "--gpus-per-node=1"} <= set(script.split())
    assert "--exclusive" not in script


def test_on_a_cpu_it_is_planned_with_a_real_ranks_share_of_the_memory():
    assert plan("gpus_per_node=4 task=measure").memory.capacity_gib == host_memory_gib() / 4


def test_the_same_job_gets_the_measured_figures_until_the_file_is_removed():
    before = planned(BIG)
    file = pretend(BIG, more_gib=-10, slower=2)
    after = planned(f"{BIG} train.steps=7 optimizer.lr=0.1 seed=3")
    assert after["memory_gib"]["total"] == pytest.approx(before["peak_memory_gib"] - 10 + GPU_RUNTIME_GIB)
    assert 1.5 < after["speed"]["step_seconds"] / before["speed"]["step_seconds"] < 2  # the network is as it was
    assert f"to forget it, remove {file.relative_to(Path.cwd())}" in succeed(f"{BIG} task=plan").text
    assert "it gives the memory and compute time here" in succeed(f"{BIG} dry_run=true").text
    shutil.rmtree(file.parent)
    assert planned(BIG) == before


@pytest.mark.parametrize(("more_gib", "added"), [(10, 10), (-10, 0)])
def test_another_batch_has_its_compute_time_scaled_and_its_memory_only_raised(more_gib, added):
    job = "model=llama3_8b hw=mi355x gpus_per_node=1 train.local_batch_size="  # which has no network
    before = planned(f"{job}4")
    pretend(f"{job}2", more_gib=more_gib, slower=0.5)
    after = planned(f"{job}4")
    assert after["speed"]["step_seconds"] == pytest.approx(before["speed"]["step_seconds"] / 2)
    assert after["peak_memory_gib"] == pytest.approx(before["peak_memory_gib"] + added)
    assert "train.local_batch_size" in after["measurement"]["differs_in"]


@pytest.mark.parametrize(("more_gib", "added"), [(10, 10), (-10, 0)])
def test_an_earlier_releases_measurement_still_counts_but_never_lowers_the_memory(more_gib, added):
    before = planned(BIG)
    folder = pretend(BIG, more_gib=more_gib, slower=2).parent
    folder.rename(folder.with_name("0.1.0"))
    after = planned(BIG)
    assert after["peak_memory_gib"] == pytest.approx(before["peak_memory_gib"] + added)
    assert after["speed"]["step_seconds"] > 1.5 * before["speed"]["step_seconds"]
    assert "a job with another release of Primus" in succeed(f"{BIG} task=plan").text
    pretend(BIG, more_gib=-5, slower=1)
    assert planned(BIG)["peak_memory_gib"] == pytest.approx(after["peak_memory_gib"] - 5)


def test_a_measurement_is_not_scaled_by_the_change_in_the_planner_since_it_was_stored():
    job = "model=llama3_8b hw=mi355x gpus_per_node=1 tune=false train.local_batch_size="  # which has no network
    config = resolved(f"{job}2 task=plan")
    folder = store(config, Measurement(settings_of(config), 150, 150, 1.0, 10.0, 1e9)).parent
    folder.rename(folder.with_name("0.1.0"))
    assert planned(f"{job}2")["speed"]["step_seconds"] == pytest.approx(1.0)
    assert 1.7 < planned(f"{job}4")["speed"]["step_seconds"] < 2  # the optimizer's part does not grow


def test_tuning_leaves_room_for_what_a_measurement_found():
    before = plan(f"{(job := BIG.replace('tune=false', 'tune=true'))} task=plan")
    pretend(job, more_gib=30, slower=1)
    after = plan(f"{job} task=plan")
    assert after.config.train != before.config.train
    assert after.memory.is_measured and after.memory.within(0.92)


def test_a_first_stage_does_not_lower_a_pipelines_memory():
    before = planned(job := f"{BIG} parallelism.pp=2")
    pretend(job, more_gib=-10, slower=1)
    assert planned(job)["peak_memory_gib"] == before["peak_memory_gib"]


@pytest.mark.parametrize("other", ["hw=mi325x", "precision=bf16", "model.n_layers=40", "train.compile=false"])
def test_a_measurement_says_nothing_of_other_kernels(other):
    pretend(BIG, more_gib=10, slower=2)
    assert planned(f"{BIG} {other}")["measurement"] is None


@pytest.mark.parametrize("damage", [lambda text: text[:100], lambda text: text.replace(": 1000000000.0", ": 1e300")])
def test_a_damaged_file_is_ignored(damage):
    file = pretend(BIG, more_gib=10, slower=2)
    file.write_text(damage(file.read_text()))
    assert planned(BIG)["measurement"] is None


def test_the_comparison_with_published_runs_ignores_measurements(monkeypatch):
    runs = published_runs()[:2]
    monkeypatch.setattr(planner, "published_runs", lambda: runs)
    before = planner.compare()
    pretend(" ".join(f"{key}={value}" for key, value in runs[0].settings.items()), more_gib=10, slower=2)
    assert planner.compare() == before


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.one_card(name="mi300x")
def test_on_a_gpu_one_rank_measures_as_it_trains_and_a_shard_of_many_needs_less(hollow_if_software):
    job = "model.dim=2048 model.n_layers=8 model.ffn_dim=8192 train.seq_len=512 train.steps=6 format=json"
    alone = succeed(f"{job} gpus_per_node=1 task=measure").json["measurement"]
    assert alone["peak_memory_gib"] == pytest.approx(succeed(f"{job} gpus_per_node=1").json["peak_memory_gib"], rel=0.1)
    sharded = succeed(f"{job} nodes=16 task=measure")
    assert "not finite" not in sharded.stderr
    assert sharded.json["measurement"]["peak_memory_gib"] < alone["peak_memory_gib"]
