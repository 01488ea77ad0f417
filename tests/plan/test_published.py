"""The planner against runs that others have measured and published."""

from dataclasses import replace

import pytest

from benchmarks import planner
from primus.plan.efficiency import fitted
from tests.support.command import succeed

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def compared():
    return planner.compare()


@pytest.mark.parametrize(("vendor", "bound"), [("amd", 0.15), ("nvidia", 0.09)])
def test_the_median_errors_are_within_their_targets(compared, vendor, bound):
    runs = [each for each in compared if each.config.hw.vendor == vendor]
    assert planner.median_error([each.memory_error for each in runs]) <= 0.08
    assert planner.median_error([each.speed_error for each in runs]) <= bound


def test_a_run_has_no_part_in_the_fit_that_estimates_it(compared):
    amd = [each for each in compared if each.config.hw.vendor == "amd"]
    misreported = replace(amd[0], timing=amd[0].timing._replace(seconds=2 * amd[0].timing.seconds))
    own, other, *_ = planner.leaving_out([misreported, *amd[1:]], id)
    assert own.tokens_per_second == amd[0].tokens_per_second
    assert other.tokens_per_second < 0.95 * amd[1].tokens_per_second


def test_the_run_that_ran_out_of_memory_is_estimated_not_to_fit(compared):
    assert [each.memory.fits for each in compared if each.run.out_of_memory] == [False]


def test_plans_and_the_docs_have_todays_fit(compared):
    stale = "Run `python -m benchmarks.planner --write`."
    assert fitted() == planner.fitted_document(compared), stale
    assert all(table in planner.PAGE.read_text() for table in planner.tables(compared).values()), stale


def planned(line):
    return succeed(f"{line} tune=false task=plan format=json")


def test_a_plan_shows_the_nearest_published_figure_and_how_its_settings_differ():
    done = planned("model=llama3_8b hw=mi325x precision=fp8 nodes=8 train.local_batch_size=3")
    found = done.json["nearest_published"]
    assert (found["tokens_per_second_per_device"], found["is_inferred"]) == (16186, True)
    assert found["differences"]["backend"] == {"theirs": "megatron", "ours": "torchtitan"}
    assert found["differences"]["train.local_batch_size"] == {"theirs": "2", "ours": "3"}
    assert found["differences"].keys().isdisjoint({"nodes", "train.seq_len"})
    assert "16,186 tokens/s" in done.stderr and "train.local_batch_size=2 (here 3)" in done.stderr
    assert (
        planned("model=wan2.2_ti2v_5b hw=mi355x").json["nearest_published"]["samples_per_second_per_device"] == 0.5693
    )
    assert planned("model=llama3_8b hw=mi325x model.n_layers=4").json["nearest_published"] is None


def test_a_run_with_the_same_settings_but_for_the_loss_is_the_nearest():
    done = planned("model=llama3_8b hw=mi300x recipe=none train.keep_gathered=false kernels.attention=sdpa")
    found = done.json["nearest_published"]
    assert (found["tokens_per_second_per_device"], found["is_inferred"]) == (5376.5, False)
    assert found["differences"] == {"train.loss": {"theirs": "compiled", "ours": "fused"}}
    assert "none had train.loss=fused" in done.stderr


def test_a_plan_gives_mfu_the_bubble_and_the_time_to_a_budget():
    done = planned("model=llama3_70b hw=mi300x nodes=4 parallelism.pp=4 train.local_batch_size=13 train.tokens=10B")
    speed = done.json["speed"]
    assert speed["pipeline_bubble"] == pytest.approx(3 / (13 + 3))  # 1F1B's (p - 1) / (m + p - 1)
    assert speed["mfu"] == pytest.approx(speed["tokens_per_second_per_device"] * done.json["flops_per_token"] / 1307e12)
    days = 10e9 / 32 / speed["tokens_per_second_per_device"] / 86400
    assert f"10B tokens in {days:.1f} days" in done.stderr
