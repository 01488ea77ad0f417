"""The rows that say what a run will time or has taken from an earlier job, and what it timed or backed off from."""

import time

from primus.config.places import short_path
from primus.errors import counted
from primus.plan.continuation import has_checkpoint
from primus.plan.estimate import Plan
from primus.plan.timing import seconds_of, to_time, why_not_timed
from primus.plan.tunable import describe_changes, settings_at
from primus.plan.winners import back_offs_of, job_name, timing_budget, winner_file, winner_of
from primus.runs.result import Result
from primus.runs.tuning import tuning_of


def before_the_run(plan: Plan) -> list[tuple[str, str]]:
    config, rows = plan.config, []
    winner = None if has_checkpoint(config) else winner_of(config, plan.given)
    if any(each.after == settings_at(config, each.after) for each in back_offs_of(config)):
        rows.append(("backed off", "to these settings, after an earlier start of this run ran out of memory"))
    elif winner and winner.settings == settings_at(config, winner.settings):
        day = time.strftime("%Y-%m-%d", time.localtime(winner.time))
        did = (
            "ran out of memory, and went on with these settings" if winner.backed_off else "timed these as the fastest"
        )
        file = short_path(winner_file(job_name(config, plan.given)))
        rows.append(("remembered", f"a job like this on {day} {did}; remove {file} to forget that"))
    if timings := to_time(plan):
        share = f"{100 * timing_budget(config):g}% of the run"
        rows.append(("timing", f"{len(timings)} settings first, in at most {share}; the fastest is kept"))
    elif config.plan.timing_budget and "plan.timing_budget" in plan.given:
        rows.append(("timing", f"none, since {why_not_timed(plan) or 'no other settings come close'}"))
    return rows


def after_the_run(result: Result) -> list[tuple[str, str]]:
    tuning, rows = tuning_of(result), list[tuple[str, str]]()
    for each in tuning.timings if not tuning.next_to_time else ():
        found = f"{seconds_of(each):.3g} s a step" if each.outcome == "timed" else each.outcome
        mark = " (kept)" if each.settings == tuning.winner else ""
        which = describe_changes(tuning.timings[0].settings, each.settings) or "the planner's settings"
        rows.append(("" if rows else "timed", f"{found}{mark}: {which}"))
    for back_off in tuning.back_offs:
        redone = f"after {counted(back_off.step - 1, 'step')}" if back_off.step > 1 else "from the beginning"
        lost = f", which lost {counted(back_off.lost_steps, 'step')}" if back_off.lost_steps else ""
        rows.append(("backed off", f"{describe_changes(back_off.before, back_off.after)}, {redone}{lost}"))
    return rows
