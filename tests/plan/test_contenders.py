"""The search for the fastest settings, and what a started run asks of it: contenders to time, and leaner settings."""

import itertools

import pytest

from primus.config.convert import updated
from primus.plan.contenders import contenders, expected_speed, leaner
from primus.plan.memory import memory_of
from primus.plan.tunable import current_settings, open_keys
from tests.support.configs import plan, resolved

HEADLINE = "model=llama3_70b hw=mi355x precision=fp8 task=plan"
BATCH, POLICY, LIGHTER = "train.local_batch_size", "train.activation_checkpoint", "train.lighter_layers"


def test_tuning_finds_the_fastest_of_all_settings_that_fit():
    line = "model=llama3_8b model.n_layers=4 hw=mi300x hw.memory_gib=17 train.global_batch_size=32 task=plan"
    picked = resolved(line)
    policies = [*itertools.product(("full", "attention", "projections", "gemms"), range(4)), ("none", 0)]
    keys = (BATCH, "train.grad_accum", POLICY, LIGHTER, "train.keep_gathered", "train.defer_reduction")
    everything = [
        updated(picked, dict(zip(keys, (size, 4 // size, *policy, gathered, deferred), strict=True)))
        for size, policy, gathered, deferred in itertools.product((1, 2, 4), policies, (False, True), ("none", "all"))
    ]
    fitting = [each for each in everything if memory_of(each).within(0.92)]
    assert 0 < len(fitting) < len(everything) / 2
    assert expected_speed(picked) == pytest.approx(max(map(expected_speed, fitting)))


def test_the_contenders_are_the_runs_own_settings_the_recipe_and_another_batch():
    config = resolved(HEADLINE)
    own, recipe, other, *_ = contenders(config)
    assert own == current_settings(config)
    assert (recipe[BATCH], recipe["train.grad_accum"], recipe[POLICY]) == (6, 2, "full")
    assert len({each[BATCH] for each in (own, recipe, other)}) == 3
    assert updated(config, other).global_batch_size == 96
    assert memory_of(updated(config, other)).within(0.92)


def test_no_contender_changes_a_given_key_or_is_estimated_not_to_fit():
    config = resolved(f"{HEADLINE} {BATCH}=2")
    assert all(BATCH not in each for each in contenders(config))
    small = resolved(f"{HEADLINE} hw.memory_gib=200")
    assert not plan(f"{HEADLINE} hw.memory_gib=200 tune=false").fits
    assert all(memory_of(updated(small, each)).fits for each in contenders(small))
    assert contenders(resolved(f"{HEADLINE} tune=false")) == []


def test_a_recipe_with_selective_checkpointing_contends_without_fused_projections():
    config = resolved("model=llama3_8b hw=h100 task=plan")
    own, recipe, *_ = contenders(config)
    assert (own["train.fuse_projections"], recipe[POLICY], recipe["train.fuse_projections"]) == (
        True,
        "selective",
        False,
    )


def test_backing_off_needs_ever_less_memory_and_ends_at_the_leanest_settings():
    config = resolved(HEADLINE)
    sizes = [memory_of(config).total_gib]
    while settings := leaner(config, open_keys(config), 0.85 * sizes[-1]):
        sizes.append(memory_of(config := updated(config, settings)).total_gib)
    assert len(sizes) > 2 and all(after <= 0.85 * before for before, after in itertools.pairwise(sizes[:-1]))
    train = config.train
    assert (train.local_batch_size, train.grad_accum, train.activation_checkpoint) == (1, 12, "full")


def test_an_untuned_run_backs_off_only_from_what_the_planner_picked():
    line = "model=llama3_8b hw=mi355x task=plan tune=false train.local_batch_size=4"
    picked = plan(f"{line} {POLICY}=auto train.defer_reduction=none")
    found = leaner(picked.config, open_keys(picked.config, picked.given), 0)
    assert found == {POLICY: "full", LIGHTER: 0, "train.keep_gathered": False}
    fixed = plan(f"{line} train.keep_gathered=true")
    assert leaner(fixed.config, open_keys(fixed.config, fixed.given), 0) is None
