"""Holds runs against earlier ones of the same job: are they as fast, and do they learn the same?"""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from primus.config.convert import format_value, to_flat
from primus.errors import Refusal, counted
from primus.reports.comparison import ComparedRun, readable_bytes, readable_speed
from primus.reports.differences import Flat, chosen_keys, differing_keys, value_of
from primus.reports.pairing import Described, describe, pair

_RESHAPE_THE_CURVE = ("train.steps", "train.global_batch_size")
_LOSS_PARTS, _LOSS_FLOOR = 10, 0.01
"""Curves are compared by their median over each tenth. A gap under the floor counts as none."""
_FEWEST_STEPS, _STEPS_FOR_NOISE = 3, 30
_ERRORS_PER_BEND = 3.2
"""Three standard errors of the gap between two medians of normal noise, in units of its median second difference."""
_WIDEST_FACTOR = 3
"""However noisy the steps are, another seed widens the tolerance by no more."""
_LARGE_MESSAGE_BYTES = 16 * 2**20
_LONGEST_LIST, _JOBS_SEARCHED = 8, 64
Outcome = Literal["pass", "fail", "unjudged", "missing"]


class Tolerance(NamedTuple):
    """As shares of the baseline's figure."""

    speed: float = 0.05
    loss: float = 0.05


@dataclass(frozen=True)
class Finding:
    what: str
    detail: str
    fails: bool = False
    ratio: float | None = None
    """Of speeds: this run's over the baseline's."""
    is_compared: bool = True


@dataclass(frozen=True)
class Verdict:
    run: str
    baseline: str | None
    """The folder of the run that it was held against."""
    outcome: Outcome
    findings: list[Finding]
    differences: dict[str, list[str]] = field(default_factory=dict)
    """In `settings`, `versions`, `environment`, `hardware` and `kernels`, each as `name: then -> now`."""
    lacks_evidence: bool = False
    """Whether something that should have been compared was not, so that the whole cannot pass."""


def judge(
    runs: Sequence[ComparedRun], baselines: Sequence[ComparedRun], tolerance: Tolerance, *, expects_all: bool = True
) -> list[Verdict]:
    """Returns a verdict for each run, and then, with `expects_all`, one for each of the baseline's that is missing."""
    for run in (run for run in runs if not run.result.is_final):
        raise Refusal(f"{run.name} is still {run.result.status}, so there is no verdict yet. Wait, or cancel it.")
    ours, theirs = list(map(describe, runs)), list(map(describe, baselines))
    usable = sorted(filter(_is_usable, theirs), key=lambda each: -(each.run.result.ended_at or 0))
    pairs, settings = pair(ours, usable), {each.signature() for each in theirs}
    workloads = list({each.job: each.workload for each in theirs}.values())[:_JOBS_SEARCHED]
    verdicts = [
        _verdict(each, usable[pairs[number]], tolerance)
        if number in pairs
        else _alone(each, workloads, has_a_like=each.signature() in settings)
        for number, each in enumerate(ours)
    ]
    covered = {usable[at].signature() for at in pairs.values()}
    missing = {each.signature(): each.run for each in reversed(usable) if expects_all}
    lacking = [Finding("run", "no run here is its partner", is_compared=False)]
    return verdicts + [
        Verdict(run.name, run.result.run_dir, "missing", lacking, lacks_evidence=True)
        for signature, run in missing.items()
        if signature not in covered
    ]


def _is_usable(baseline: Described) -> bool:
    return baseline.run.has_config and (baseline.run.result.status == "completed" or _is_faulty(baseline.run))


def _is_faulty(run: ComparedRun) -> bool:
    """A preflight that found a fault has still timed its machines."""
    return run.result.status == "failed" and "exchanges" in run.result.diagnostics


def _verdict(ours: Described, theirs: Described, tolerance: Tolerance) -> Verdict:
    run, baseline = ours.run, theirs.run
    result, compare = run.result, _COMPARISONS.get(run.config.task, _training)
    findings = list(compare(run, baseline, tolerance)) if result.status == "completed" or _is_faulty(run) else []
    if result.status != "completed" or (result.diverged and not baseline.result.diverged):
        findings.insert(0, _ending(run))
    if not findings:  # as for a task that has no figures
        nothing = Finding("status", "it has no figure in common with its baseline", is_compared=False)
        has_figures = run.config.task in (*_COMPARISONS, "eval")
        return Verdict(run.name, baseline.result.run_dir, "unjudged", [nothing], lacks_evidence=has_figures)
    outcome: Outcome = "pass" if all(each.is_compared for each in findings) else "unjudged"
    outcome = "fail" if any(each.fails for each in findings) else outcome
    differences = _differences(ours, theirs) if result.versions else {}
    return Verdict(run.name, baseline.result.run_dir, outcome, findings, differences, outcome == "unjudged")


def _ending(run: ComparedRun) -> Finding:
    return Finding("status", ": ".join(filter(None, [run.result.marked_status, run.result.reason])), fails=True)


def _alone(ours: Described, workloads: Sequence[Flat], *, has_a_like: bool) -> Verdict:
    """One without a partner fails if it broke, unless it did so in the baseline too."""
    run = ours.run
    if (run.result.status not in ("completed", "skipped") or run.result.diverged) and not has_a_like:
        return Verdict(run.name, None, "fail", [_ending(run)])
    gaps = min((_changed(each, ours.workload) for each in workloads), key=len)
    gaps = [each for each in gaps if each.startswith("task:")] or gaps
    why = f"none is the same job; the nearest differs in {', '.join(gaps)}" if gaps else "none has its settings"
    why = "its config cannot be read" if not run.has_config else "its like did not complete" if has_a_like else why
    finding = Finding("baseline", why, is_compared=False)
    return Verdict(run.name, None, "unjudged", [finding], lacks_evidence=run.result.status == "completed")


def _not_compared(what: str, why: str) -> Finding:
    return Finding(what, f"not compared, since {why}", is_compared=False)


def _lacking(what: str, *, ours: object) -> Finding:
    return _not_compared(what, f"{'the baseline' if ours else 'this run'} has no such figure")


def _speed(what: str, now: float, then: float, unit: str, tolerance: Tolerance) -> Finding:
    detail = f"{readable_speed(now)} {unit} against {readable_speed(then)} ({now / then - 1:+.1%})"
    return Finding(what, detail, now < then * (1 - tolerance.speed), now / then)


def _training(run: ComparedRun, baseline: ComparedRun, tolerance: Tolerance) -> Iterator[Finding]:
    ours, theirs = run.result, baseline.result
    if ours.speed and theirs.speed:
        yield _speed("speed", ours.speed, theirs.speed, f"{run.config.unit}/s/device", tolerance)
    elif ours.speed or theirs.speed:
        yield _lacking("speed", ours=ours.speed)
    if run.metrics and baseline.metrics:
        yield _loss_curves(run, baseline, tolerance)
    elif run.metrics or baseline.metrics or run.config.task == "train":
        yield _not_compared("loss", f"{'the baseline' if run.metrics else 'this run'} has no metrics.jsonl to read")
    elif ours.eval_loss is not None and theirs.eval_loss is not None:
        gap = _gap(ours.eval_loss, theirs.eval_loss)
        yield Finding("score", f"{ours.eval_loss:.4f} against {theirs.eval_loss:.4f}", abs(gap) > tolerance.loss)


def _loss_curves(run: ComparedRun, baseline: ComparedRun, tolerance: Tolerance) -> Finding:
    ours, theirs = ({line["step"]: line["loss"] for line in each.metrics} for each in (run, baseline))
    flats, steps = (to_flat(run.config), to_flat(baseline.config)), sorted(ours.keys() & theirs.keys())
    if other := [key for key in _RESHAPE_THE_CURVE if flats[0][key] != flats[1][key]]:
        return _not_compared("loss", f"another {other[0]} gives another curve")
    if 2 * len(steps) < max(len(ours), len(theirs)) or run.result.steps_done != baseline.result.steps_done:
        return _not_compared("loss", f"the two metrics.jsonl share only {counted(len(steps), 'step')}")
    if flats[0]["seed"] != flats[1]["seed"]:
        return _final_losses([ours[step] for step in steps], [theirs[step] for step in steps], tolerance)
    size = -(-len(steps) // _LOSS_PARTS)
    parts = [steps[start : start + size] for start in range(0, len(steps), size)]
    medians = [[statistics.median(curve[step] for step in part) for curve in (ours, theirs)] for part in parts]
    gaps = [_gap(*each) for each in medians]
    if (worst := max(map(abs, gaps))) <= tolerance.loss:
        return Finding("loss", f"within {worst:.1%} of the baseline's over {len(steps):,} steps")
    first = next(part[0] for part, gap in zip(parts, gaps, strict=True) if abs(gap) > tolerance.loss)
    at = list(map(abs, gaps)).index(worst)
    figures = f"{medians[at][0]:.4f} against {medians[at][1]:.4f} ({gaps[at]:+.1%}) around step {parts[at][-1]:,}"
    return Finding("loss", f"departs from step {first:,}; at worst {figures}", True)


def _final_losses(ours: Sequence[float], theirs: Sequence[float], tolerance: Tolerance) -> Finding:
    """Under another seed the loss may fall sooner or later, and each step has other samples. So only the ends count."""
    count = max(-(-len(ours) // _LOSS_PARTS), _FEWEST_STEPS)
    now, then = (statistics.median(curve[-count:]) for curve in (ours, theirs))
    end = theirs[-max(count, _STEPS_FOR_NOISE) :]
    bends = [abs(before - 2 * at + after) for before, at, after in zip(end, end[1:], end[2:], strict=False)]
    noise = _ERRORS_PER_BEND * statistics.median(bends or [0]) / math.sqrt(count) / max(abs(then), _LOSS_FLOOR)
    limit, gap = min(max(tolerance.loss, noise), _WIDEST_FACTOR * tolerance.loss), _gap(now, then)
    detail = f"ends at {now:.4f} against {then:.4f} ({gap:+.1%}) under another seed, which may move it by {limit:.1%}"
    return Finding("loss", detail, abs(gap) > limit)


def _gap(now: float, then: float) -> float:
    if not (math.isfinite(now) and math.isfinite(then)):
        return math.inf
    return 0.0 if abs(now - then) < _LOSS_FLOOR else (now - then) / max(abs(then), _LOSS_FLOOR)


def _measurement(run: ComparedRun, baseline: ComparedRun, tolerance: Tolerance) -> Iterator[Finding]:
    now, then = (each.result.measurement.get("compute_seconds") for each in (run, baseline))
    if now and then:
        yield _speed("compute", 1 / now, 1 / then, "steps/s on rank 0", tolerance)


def _collectives(run: ComparedRun, baseline: ComparedRun, tolerance: Tolerance) -> Iterator[Finding]:
    """Each operation by the geometric mean over its large messages, since one small message's time is mostly noise."""
    ours, theirs = (
        {(row["op"], row["bytes"], row["dtype"], row["ranks"], row["group"]): row["busbw_gb_s"] for row in rows}
        for rows in (each.result.diagnostics.get("rows", []) for each in (run, baseline))
    )
    for op in dict.fromkeys(message[0] for message in (*ours, *theirs)):
        shared = [message for message in ours if message[0] == op and ours[message] and theirs.get(message)]
        if judged := [message for message in shared if message[1] >= _LARGE_MESSAGE_BYTES] or shared:
            now, then = (statistics.geometric_mean(side[message] for message in judged) for side in (ours, theirs))
            worst = min(judged, key=lambda message: ours[message] / theirs[message])
            found = _speed(op, now, then, "GB/s busbw", tolerance)
            where = f"; at worst {ours[worst] / theirs[worst] - 1:+.1%}, at {readable_bytes(worst[1])}"
            yield Finding(op, found.detail + where * (len(judged) > 1), found.fails, found.ratio)
        elif any(speed for message, speed in (ours | theirs).items() if message[0] == op):
            yield _not_compared(op, "the two runs timed no message of it in common")


def _preflight(run: ComparedRun, baseline: ComparedRun, tolerance: Tolerance) -> Iterator[Finding]:
    """By the slowest device, node and link, which set a job's pace."""
    ours, theirs = (_slowest(each.result.diagnostics) for each in (run, baseline))
    for (what, unit), (speed, where) in ours.items():
        if (what, unit) in theirs:
            found = _speed(what, speed, theirs[what, unit][0], unit, tolerance)
            yield Finding(what, f"{found.detail}, on {where}", found.fails, found.ratio)
    yield from (_lacking(what, ours=False) for what, unit in theirs if (what, unit) not in ours)
    before = {check["name"]: check["status"] for check in baseline.result.diagnostics.get("checks", [])}
    for check in run.result.diagnostics.get("checks", []):
        if check["status"] in ("warn", "fail") and before.get(check["name"]) != check["status"]:
            yield Finding(check["name"], f"now {check['status']}s: {check['detail']}", check["status"] == "fail")


def _slowest(document: Mapping[str, Any]) -> dict[tuple[str, str], tuple[float, str]]:
    speeds: dict[tuple[str, str], list[tuple[float, str]]] = {}
    for device in document.get("devices", []):
        for key, name in (("matmul_tflops", ("matmul", "TFLOP/s")), ("copy_gb_s", ("memory copy", "GB/s"))):
            speeds.setdefault(name, []).append((device.get(key) or 0, f"{device['node']} device {device['index']}"))
    for each in document.get("exchanges", []):
        what = {1: "within nodes", 2: "between nodes"}.get(len(each["nodes"]), "over all nodes")
        where = " and ".join(each["nodes"]) if len(each["nodes"]) <= 2 else f"{len(each['nodes'])} nodes"
        speeds.setdefault((what, "GB/s busbw"), []).append((each["busbw_gb_s"], where))
    return {name: min(found) for name, found in speeds.items() if min(found)[0]}


_COMPARISONS = {"collectives": _collectives, "preflight": _preflight, "measure": _measurement}


def _differences(ours: Described, theirs: Described) -> dict[str, list[str]]:
    run, baseline = ours.run, theirs.run
    flats, results = [theirs.settings, ours.settings], (baseline.result, run.result)
    keys = chosen_keys(differing_keys(flats), flats, [each.given for each in results])
    is_recorded = all(each.environment for each in results)
    facts = {
        "settings": [{key: value_of(key, flat) for key in keys if not key.startswith("env.")} for flat in flats],
        "versions": [_versions(each) for each in (baseline, run)],
        "environment": [_environment(each, is_recorded) for each in (theirs, ours)],
        "hardware": [each.hardware | {"hosts": _some(sorted(each.hardware.get("hosts", [])))} for each in results],
        "kernels": [{kind: choice["chosen"] for kind, choice in result.kernels.items()} for result in results],
    }
    shared = facts["versions"][0].keys() & facts["versions"][1].keys()  # a version that is not recorded has not changed
    facts["versions"] = [{name: side[name] for name in side if name in shared} for side in facts["versions"]]
    return {name: changed for name, sides in facts.items() if (changed := _changed(*sides))}


def _versions(run: ComparedRun) -> Flat:
    return run.result.versions | {"commit": run.result.git_commit and run.result.git_commit[:12]}


def _environment(each: Described, is_recorded: bool) -> Flat:
    stated = {key.removeprefix("env."): value for key, value in each.settings.items() if key.startswith("env.")}
    return (each.run.result.environment if is_recorded else {}) | stated


def _some(names: Sequence[str]) -> str:
    return ",".join(names[:_LONGEST_LIST]) + (
        f" and {len(names) - _LONGEST_LIST} more" if names[_LONGEST_LIST:] else ""
    )


def _changed(then: Flat, now: Flat) -> list[str]:
    def shown(side: Flat, name: str) -> str:
        return "unset" if side.get(name) is None else format_value(side[name])

    return [
        f"{name}: {shown(then, name)} -> {shown(now, name)}" for name in then | now if then.get(name) != now.get(name)
    ]
