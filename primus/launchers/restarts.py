"""Decides whether a run's ranks start again in the same allocation, once they have all ended, and on which settings.

They do after timing a contender, and after running out of memory on settings that Primus chose. Both need fresh
processes: the peers of a rank that ran out of memory hang in a collective, and a timing must leave nothing behind.
"""

import contextlib
import re
import time
from dataclasses import replace

from primus.config.convert import resolved, updated
from primus.config.places import short_path
from primus.errors import Refusal, counted
from primus.io.files import Record, read_json
from primus.plan import winners
from primus.plan.backing_off import next_settings
from primus.plan.estimate import Plan, record
from primus.plan.memory import memory_of
from primus.plan.timing import allowed_seconds, fastest, seconds_of
from primus.plan.tunable import describe_changes, open_keys, settings_at
from primus.plugins import task_of
from primus.runs.events import RankError, record_error, record_message, recorded_errors
from primus.runs.folder import RunFolder
from primus.runs.metrics import steps_from_end
from primus.runs.result import conclude, read_result
from primus.runs.tuning import (
    BackOff,
    Outcome,
    Settings,
    Timing,
    given_at_any_start,
    timing_file,
    tuning_of,
    write_tuning,
)

RESTART_SECONDS = 10.0
"""An allowance for ending and starting processes and containers, which no rank's clock sees."""
CHEAP_STEPS = 20
"""The most steps that a back-off may lose and not count as costly. A start restarts after only one that is costly."""
FIRST_STEPS = 5
"""Settings that run out of memory within so many steps are too large. Later on, the cause may well be a passing one."""


def attempt_name(start: str, restarts: int) -> str:
    """Returns the name under which the ranks meet and leave their errors, after so many restarts within one start."""
    return f"{start}-again{restarts}" if restarts else start


def may_restart(folder: RunFolder, attempt: str) -> bool:
    """Returns whether an attempt that is ending has timed a contender, or has run out of memory."""
    return timing_file(folder, attempt).exists() or any(each.exhausted for each in recorded_errors(folder, attempt))


def prepare_restart(folder: RunFolder, attempt: str) -> bool:
    """Readies the folder for another attempt, and returns whether there is to be one. No rank may be left.

    If the run was asked to stop in the meantime, it keeps what the attempt found, and is concluded as stopped.
    """
    remember_back_off(folder, attempt)
    result, request = read_result(folder), folder.stop_request()
    has_ended = result.is_final and result.attempt == attempt
    if has_ended or (request and request.at_once) or not may_restart(folder, attempt):
        return False
    try:
        restarts = _Restart(folder, attempt, is_stopping=bool(request)).prepare()
    except (OSError, Refusal) as error:
        with contextlib.suppress(OSError):
            record_error(folder, attempt, RankError(0, f"the ranks could not be started again: {error}"))
        return False
    if restarts and request:
        conclude(folder, "stopped", f"{request.cause} before its ranks were started again")
    return restarts and not request


def remember_back_off(folder: RunFolder, attempt: str) -> None:
    """Leaves later jobs the settings that this start backed off to early on, if the ended attempt trained on them."""
    if (start := _start_of(attempt)) == attempt:
        return
    with contextlib.suppress(OSError, Refusal):
        tuning = tuning_of(read_result(folder))
        back_offs, has_run_out = tuning.back_offs, any(each.exhausted for each in recorded_errors(folder, attempt))
        if not back_offs or back_offs[-1].start != start or has_run_out or not _last_step(folder, attempt):
            return
        config = folder.read_config()
        if config.tune and all(each.step + each.lost_steps <= config.branch.step + FIRST_STEPS for each in back_offs):
            _remember(folder, tuning.job, back_offs[-1].after, was_timed=False, backed_off=True)


class _Restart:
    """What follows from one attempt."""

    def __init__(self, folder: RunFolder, attempt: str, *, is_stopping: bool) -> None:
        self._is_stopping = is_stopping
        self._folder, self._attempt, result = folder, attempt, read_result(folder)
        self._config, self._tuning = resolved(folder.read_config()), tuning_of(result)
        self._keys = open_keys(self._config, given_at_any_start(result))
        self._chose_deepep = result.kernels.get("dispatch", {}).get("chosen") == "deepep"
        self._errors = recorded_errors(folder, attempt)
        device = "host" if self._config.on_cpu else "gpu"  # no setting makes room in the host of a GPU
        self._exhausted = next((each for each in self._errors if each.exhausted == device), None)

    def prepare(self) -> bool:
        contender, report = self._tuning.next_to_time, read_json(timing_file(self._folder, self._attempt))
        if report:  # with no contender, result.json was lost meanwhile, and the run starts as it was planned
            return not contender or self._after_timing(contender, report)
        return bool(self._exhausted and task_of(self._config).trains and not contender and self._back_off())

    def _after_timing(self, contender: Timing, report: Record) -> bool:
        outcome: Outcome = report.get("outcome") or ("out of memory" if self._exhausted else "failed")
        timed = replace(contender, outcome=outcome, step_seconds=report.get("step_seconds", []), hosts=report["hosts"])
        cost = time.time() - report["began_at"] + RESTART_SECONDS
        timings = [timed if each is contender else _if_comparable(each, timed) for each in self._tuning.timings]
        self._tuning = replace(self._tuning, timings=timings, timing_seconds=self._tuning.timing_seconds + cost)
        self._say(f"Timed {self._title(timed.settings)}: {self._finding(timed)}.")

        meanwhile = winners.read_winner(winners.winner_file(self._tuning.job))
        if meanwhile and meanwhile.was_timed and meanwhile.settings.keys() == contender.settings.keys():
            return self._keep(meanwhile.settings, "which another job has meanwhile found fastest")
        if self._tuning.next_to_time and self._is_worth_another(timed, cost):
            write_tuning(self._folder, self._tuning)
            return True
        ran_out = timings[0].outcome == "out of memory"
        if not (best := fastest(timings)) or not (ran_out or timings[0].outcome == "timed"):
            self._end_timing(None, "No settings have won")
            return not ran_out or self._back_off()
        if is_a_contest := sum(each.outcome in ("timed", "out of memory") for each in timings) > 1:
            _remember(self._folder, self._tuning.job, best.settings, was_timed=True, backed_off=ran_out)
        if best is not timings[0]:
            return self._keep(best.settings, "the fastest")
        return self._keep(best.settings, "which nothing clearly beat" if is_a_contest else "which alone was timed")

    def _is_worth_another(self, timed: Timing, cost: float) -> bool:
        """Returns whether to time another contender, which should cost about as much as this one."""
        if timed.outcome == "over budget" or self._tuning.timings[0].outcome == "failed":
            return False  # a failure of the first is probably the run's own, which its start then reports
        best = fastest(self._tuning.timings)
        return not best or self._tuning.timing_seconds + cost <= allowed_seconds(self._config, seconds_of(best))

    def _keep(self, winner: Settings, why: str) -> bool:
        self._apply(winner)  # first, so that a kill cannot leave a finished timing beside the planner's settings
        self._end_timing(winner, f"The run takes {self._title(winner)}, {why}")
        return True

    def _end_timing(self, winner: Settings | None, verdict: str) -> None:
        timings = [
            replace(each, outcome="skipped") if each.outcome == "waiting" else each for each in self._tuning.timings
        ]
        self._tuning = replace(self._tuning, timings=timings, winner=winner)
        write_tuning(self._folder, self._tuning)
        self._say(f"{verdict}. The timing took {self._tuning.timing_seconds:,.0f} s.")

    def _back_off(self) -> bool:
        """Changes to leaner settings if there are any, and returns whether the run may go on with them."""
        start, config = _start_of(self._attempt), self._config
        earlier = [each for each in self._tuning.back_offs if each.start == start]
        saved, cause = max(self._folder.saved_steps(), default=0), self._exhausted
        too_large = [each.before for each in earlier]
        if not (after := next_settings(config, self._keys, too_large, chose_deepep=self._chose_deepep)):
            self._take_back([each for each in earlier if each.step > saved])
            return False
        before, lost = settings_at(config, after), max(_last_step(self._folder, self._attempt) - saved, 0)
        reason = str(cause or "out of memory while it was timed")
        back_off = BackOff(before, after, saved + 1, reason, winners.layout_of(config), start, lost)
        self._tuning = replace(self._tuning, back_offs=[*self._tuning.back_offs, back_off])
        self._apply(after)

        who = f"Rank {cause.rank} on {cause.host}" if cause else "The run"
        since = f"step {saved:,}'s checkpoint" if saved else "the beginning"
        since += f", which loses {counted(lost, 'step')}" if lost else ""
        is_too_costly = lost > CHEAP_STEPS and any(each.lost_steps > CHEAP_STEPS for each in earlier)
        then = f"The ranks start again from {since}."
        if is_too_costly or self._is_stopping:
            then = f"`resume {short_path(self._folder.path)}` goes on with those settings from {since}."
        if is_too_costly:
            then += " The run has lost steps this way before, so it ends here. A smaller checkpoint.every loses fewer."
        self._say(
            f"{who} ran out of memory on settings that Primus chose. Backing off: {describe_changes(before, after)}. "
            f"{then}",
            is_warning=True,
        )
        return self._is_stopping or not is_too_costly

    def _take_back(self, in_vain: list[BackOff]) -> None:
        """Returns to the settings from before back-offs that did not help, since something else may hold the memory."""
        if not in_vain:
            return
        kept = [each for each in self._tuning.back_offs if each not in in_vain]
        self._tuning = replace(self._tuning, back_offs=kept)
        self._apply({key: value for each in reversed(in_vain) for key, value in each.before.items()})
        self._say("No leaner settings are left to try. A resume has the settings from before them.", is_warning=True)

    def _apply(self, settings: Settings) -> None:
        """Makes the folder that of a run that was given these settings."""
        self._config = config = updated(self._config, settings)
        self._folder.write_config(config)
        # As at a resume, the next attempt makes the notes that still hold.
        write_tuning(self._folder, self._tuning, plan=record(Plan(config, memory_of(config))), notes=[])

    def _title(self, settings: Settings) -> str:
        changes = describe_changes(self._tuning.timings[0].settings, settings)
        return f"the planner's settings with {changes}" if changes else "the planner's settings"

    def _finding(self, timing: Timing) -> str:
        if timing.outcome == "timed":
            return f"{seconds_of(timing):.3g} s a step (median of {counted(len(timing.step_seconds), 'step')})"
        if timing.outcome == "failed" and self._errors:
            return f"failed ({str(self._errors[0]).rstrip('.')})"
        return "cut short, to stay within plan.timing_budget" if timing.outcome == "over budget" else timing.outcome

    def _say(self, message: str, *, is_warning: bool = False) -> None:
        record_message(self._folder, message, "warning" if is_warning else "info")


def _start_of(attempt: str) -> str:
    return re.sub(r"-again\d+$", "", attempt)


def _last_step(folder: RunFolder, attempt: str) -> int:
    """Returns the last step that the attempt recorded, or 0 if it recorded none."""
    last = next(steps_from_end(folder), {})
    return int(last["step"]) if last.get("attempt") == attempt else 0


def _remember(folder: RunFolder, job: str, settings: Settings, *, was_timed: bool, backed_off: bool) -> None:
    try:
        winners.remember(job, winners.Winner(settings, was_timed, backed_off, time.time()))
    except OSError as error:
        lost = f"Later jobs cannot start with these settings: {error}. Export a writable XDG_CACHE_HOME."
        record_message(folder, lost, "warning")


def _if_comparable(earlier: Timing, latest: Timing) -> Timing:
    """Returns a contender to the queue if it was timed on other nodes, before a requeue."""
    return Timing(earlier.settings) if earlier.outcome == "timed" and earlier.hosts != latest.hosts else earlier
