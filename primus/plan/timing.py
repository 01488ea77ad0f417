"""Decides whether a run is long enough to time its best settings, which ones it times, and which of them has won."""

import statistics
from collections.abc import Sequence
from dataclasses import replace

from primus.config.convert import updated
from primus.config.schema import RunConfig
from primus.objectives import Objective
from primus.plan.contenders import contenders
from primus.plan.continuation import has_checkpoint
from primus.plan.estimate import Plan
from primus.plan.memory import memory_of
from primus.plan.speed import relative_speed
from primus.plan.winners import job_name, timing_budget, winner_of
from primus.plugins import objective_of, task_of
from primus.runs.tuning import Timing, Tuning

WARMUP_STEPS = 2
"""The first step compiles, and the second is the first in which the allocator makes room beside the optimizer."""
TIMED_STEPS, MOST_TIMED_STEPS, LEAST_TIMED_SECONDS = 4, 20, 10.0
START_SECONDS, COMPILE_SECONDS = 60.0, 180.0
"""Guesses at what starting the ranks and compiling cost. The first contender's real cost then takes their place."""
MOST_CONTENDERS = 4
CLEAR_WIN = 0.98
"""The share of the planner's pick's time that another must get below, since two starts of one run differ a little."""


def first_record(plan: Plan, earlier: Tuning) -> Tuning:
    """Returns the record with which a start of the run begins, given that of the folder's earlier start."""
    config, job = plan.config, job_name(plan.config, plan.given)
    record = replace(earlier, given=sorted({*earlier.given, *plan.given}), job=job)
    if has_checkpoint(config) or (earlier.winner and earlier.job == job):
        return replace(record, timings=[] if earlier.next_to_time else earlier.timings)
    timings = to_time(plan, has_backed_off=bool(earlier.back_offs))
    return replace(record, timings=timings, timing_seconds=0.0, winner=None)


def to_time(plan: Plan, *, has_backed_off: bool = False) -> list[Timing]:
    """Returns the contenders that a run times: the planner's pick, the recipe, and then the next best."""
    if why_not_timed(plan):
        return []
    config = plan.config
    own, *others = contenders(config, _affordable(config))
    if has_backed_off or winner_of(config, plan.given):  # then anything larger than the plan would run out again
        others = [each for each in others if memory_of(updated(config, each)).total_gib <= plan.memory.total_gib]
    return [Timing(each) for each in (own, *others)] if others else []


def why_not_timed(plan: Plan) -> str | None:
    """Returns the reason that a run times no contenders, as the end of a sentence, or None."""
    config, objective = plan.config, objective_of(plan.config)
    task = task_of(config)
    if not timing_budget(config):
        return "plan.timing_budget is 0"
    if not config.tune:
        return "the run is not tuned, or has no key left to tune"
    if config.rehearse or (task.starts and not task.trains):  # a plan speaks for the real run
        return "only a real training run is timed"
    if has_checkpoint(config):
        return "a run with a checkpoint keeps its settings"
    if objective.makes_batches or type(objective).prepare is not Objective.prepare:
        return f"objective={objective.name} does work of its own, which each timing would repeat"
    if _affordable(config) < 2:
        return "the run is too short for plan.timing_budget to pay for two settings"
    if (winner := winner_of(config, plan.given)) and winner.was_timed:
        return "an earlier job has timed them"
    return None


def _affordable(config: RunConfig) -> int:
    """Returns how many contenders the budget is estimated to pay for."""
    step = config.units_per_step / config.world_size / relative_speed(config)
    timed = min(max(TIMED_STEPS * step, LEAST_TIMED_SECONDS), MOST_TIMED_STEPS * step)
    cost = START_SECONDS + COMPILE_SECONDS * config.train.compile + WARMUP_STEPS * step + timed
    return int(min(allowed_seconds(config, step) / cost, MOST_CONTENDERS))


def allowed_seconds(config: RunConfig, step_seconds: float) -> float:
    """Returns what the whole timing may cost, if each step of the run takes that long."""
    return timing_budget(config) * config.train.steps * step_seconds


def has_enough(step_seconds: Sequence[float]) -> bool:
    """Returns whether that many timed steps will do. Short steps vary more, so more of them are timed."""
    count = len(step_seconds)
    return count >= MOST_TIMED_STEPS or (count >= TIMED_STEPS and sum(step_seconds) >= LEAST_TIMED_SECONDS)


def seconds_of(timing: Timing) -> float:
    return statistics.median(timing.step_seconds)


def fastest(timings: Sequence[Timing]) -> Timing | None:
    """Returns the winner, or None if no contender was timed. The first that was timed stays unless clearly beaten."""
    if not (timed := [each for each in timings if each.outcome == "timed"]):
        return None
    first, *others = timed
    # Every contender gets the same samples, so comparing step by step leaves out what the samples cost.
    ratios = [[ours / its for ours, its in zip(each.step_seconds, first.step_seconds, strict=False)] for each in others]
    wins = [(statistics.median(each), index) for index, each in enumerate(ratios) if _is_beyond_noise(each)]
    return others[min(wins)[1]] if wins else first


def _is_beyond_noise(ratios: Sequence[float]) -> bool:
    return statistics.median(ratios) < CLEAR_WIN and sum(each < 1 for each in ratios) >= 0.75 * len(ratios)
