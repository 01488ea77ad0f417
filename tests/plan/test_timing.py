"""Which runs time their settings, and which contender wins."""

import pytest

from primus.plan.timing import fastest, to_time
from primus.runs.tuning import Timing
from tests.support.configs import SMALL, plan

HEADLINE = "model=llama3_70b hw=mi355x precision=fp8 dry_run=true"


def test_a_run_of_days_times_the_planners_pick_and_then_the_recipe():
    tuned = plan(f"{HEADLINE} train.steps=50000")
    own, recipe, *others = (each.settings for each in to_time(tuned))
    written = plan(f"{HEADLINE} tune=false").config.train
    assert own["train.local_batch_size"] == tuned.config.train.local_batch_size
    assert recipe == {key: getattr(written, key.removeprefix("train.")) for key in own}
    assert {each["train.local_batch_size"] * each["train.grad_accum"] for each in (own, recipe, *others)} == {12}


@pytest.mark.parametrize(
    "line",
    [
        f"{HEADLINE} train.steps=1000",  # 1% is ten steps, and two contenders take twelve
        f"{HEADLINE} train.steps=50000 tune=false",
        f"{HEADLINE} train.steps=50000 plan.timing_budget=0",
        f"{SMALL} hw=cpu tune=true train.global_batch_size=8 train.steps=1000000000000",
    ],
)
def test_a_short_run_an_untuned_one_and_a_cpus_are_not_timed(line):
    assert to_time(plan(line)) == []


@pytest.mark.parametrize(
    ("planners", "other", "wins"),
    [
        ([10, 10, 10, 10], [9, 9, 9, 9], True),
        ([10, 10, 10, 10], [9.9, 9.9, 9.9, 9.9], False),
        ([10, 10, 10, 10], [9, 9, 30, 9], True),
        ([10, 10, 10, 10], [7, 11, 7, 11], False),
        ([5, 20, 5, 20], [4.5, 18, 4.5, 18, 30, 30, 30], True),
    ],
    ids=["clear", "slight", "one hiccup", "noisy", "uneven samples"],
)
def test_the_planners_pick_stays_unless_it_is_beaten_beyond_noise(planners, other, wins):
    timings = [Timing({"n": 0}, "timed", planners), Timing({"n": 1}, "timed", other)]
    assert fastest(timings) is timings[wins]
