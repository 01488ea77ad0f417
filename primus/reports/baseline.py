"""Judges runs against earlier runs of the same job: are they as fast, and do they learn the same?"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from primus.config.convert import format_value
from primus.errors import Refusal
from primus.reports.comparison import ComparedRun
from primus.reports.differences import Flat, chosen_keys, differing_keys, value_of
from primus.reports.findings import Finding, Tolerance, compare_figures, has_figures
from primus.reports.pairing import Described, describe, pair

_LONGEST_LIST, _JOBS_SEARCHED = 8, 64
Outcome = Literal["pass", "fail", "unjudged", "missing"]


@dataclass(frozen=True)
class Verdict:
    run: str
    baseline: str | None
    """The folder of the run that this run was compared with."""
    outcome: Outcome
    findings: list[Finding]
    differences: dict[str, list[str]] = field(default_factory=dict)
    """What differs in `settings`, `versions`, `environment`, `hardware` and `kernels`, as `name: then -> now`."""
    lacks_evidence: bool = False
    """True if something that should have been compared was not, so that the report cannot pass."""


def judge(
    runs: Sequence[ComparedRun], baselines: Sequence[ComparedRun], tolerance: Tolerance, *, expects_all: bool = True
) -> list[Verdict]:
    """Returns a verdict for each run. With `expects_all`, it adds one for each baseline that no run is paired with."""
    if live := next((run for run in runs if not run.result.is_final), None):
        raise Refusal(f"{live.name} is still {live.result.status}, so there is no verdict yet. Wait, or cancel it.")
    ours, theirs = list(map(describe, runs)), list(map(describe, baselines))
    usable = sorted(filter(_is_usable, theirs), key=lambda each: -(each.run.result.ended_at or 0))
    pairs, settings = pair(ours, usable), {each.signature() for each in theirs}
    workloads = list({each.job: each.workload for each in theirs}.values())[:_JOBS_SEARCHED]
    verdicts = [
        _verdict(each, usable[pairs[number]], tolerance)
        if number in pairs
        else _alone(each, workloads, has_same_settings=each.signature() in settings)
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
    """Returns whether the run is a preflight that found a fault. Such a run has still timed its machines."""
    return run.result.status == "failed" and "exchanges" in run.result.diagnostics


def _verdict(ours: Described, theirs: Described, tolerance: Tolerance) -> Verdict:
    run, baseline = ours.run, theirs.run
    result = run.result
    findings = compare_figures(run, baseline, tolerance) if result.status == "completed" or _is_faulty(run) else []
    if result.status != "completed" or (result.diverged and not baseline.result.diverged):
        findings.insert(0, _ending(run))
    if not findings:  # as for a task that has no figures
        nothing = Finding("status", "it has no figure in common with its baseline", is_compared=False)
        return Verdict(
            run.name, baseline.result.run_dir, "unjudged", [nothing], lacks_evidence=has_figures(run.config.task)
        )
    outcome: Outcome = "pass" if all(each.is_compared for each in findings) else "unjudged"
    outcome = "fail" if any(each.fails for each in findings) else outcome
    differences = _differences(ours, theirs) if result.versions else {}
    return Verdict(run.name, baseline.result.run_dir, outcome, findings, differences, outcome == "unjudged")


def _ending(run: ComparedRun) -> Finding:
    return Finding("status", ": ".join(filter(None, [run.result.marked_status, run.result.reason])), fails=True)


def _alone(ours: Described, workloads: Sequence[Flat], *, has_same_settings: bool) -> Verdict:
    """Judges a run that has no baseline. It fails if it broke, unless a baseline with its settings broke too."""
    run = ours.run
    if (run.result.status not in ("completed", "skipped") or run.result.diverged) and not has_same_settings:
        return Verdict(run.name, None, "fail", [_ending(run)])
    gaps = min((_changed(each, ours.workload) for each in workloads), key=len)
    gaps = [each for each in gaps if each.startswith("task:")] or gaps
    why = f"none is the same job; the nearest differs in {', '.join(gaps)}" if gaps else "none has its settings"
    why = (
        "its config cannot be read"
        if not run.has_config
        else "the baseline with its settings did not complete"
        if has_same_settings
        else why
    )
    finding = Finding("baseline", why, is_compared=False)
    return Verdict(run.name, None, "unjudged", [finding], lacks_evidence=run.result.status == "completed")


def _differences(ours: Described, theirs: Described) -> dict[str, list[str]]:
    run, baseline = ours.run, theirs.run
    flats, results = [theirs.settings, ours.settings], (baseline.result, run.result)
    keys = chosen_keys(differing_keys(flats), flats, [each.given for each in results])
    is_recorded = all(each.environment for each in results)
    facts = {
        "settings": [{key: value_of(key, flat) for key in keys if not key.startswith("env.")} for flat in flats],
        "versions": [_versions(each) for each in (baseline, run)],
        "environment": [_environment(each, is_recorded) for each in (theirs, ours)],
        "hardware": [each.hardware | {"hosts": _abridged(sorted(each.hardware.get("hosts", [])))} for each in results],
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


def _abridged(names: Sequence[str]) -> str:
    return ",".join(names[:_LONGEST_LIST]) + (
        f" and {len(names) - _LONGEST_LIST} more" if names[_LONGEST_LIST:] else ""
    )


def _changed(then: Flat, now: Flat) -> list[str]:
    def shown(side: Flat, name: str) -> str:
        return "unset" if side.get(name) is None else format_value(side[name])

    return [
        f"{name}: {shown(then, name)} -> {shown(now, name)}" for name in then | now if then.get(name) != now.get(name)
    ]
