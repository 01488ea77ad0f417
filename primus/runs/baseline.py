"""Holds runs against earlier ones of the same job: are they as fast, and do they learn the same?"""

import itertools
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from primus.config.convert import spell, to_flat
from primus.config.secrets import without_secrets
from primus.errors import Refusal
from primus.runs.comparison import Run, readable_bytes, readable_speed
from primus.runs.differences import Flat, chosen_keys, differing_keys, value_of

_WORKLOAD = ("task", "hw.name", "nodes", "rehearse")
_WORKLOAD_OF_A_MODEL = (
    *(f"model.{name}" for name in ("name", "dim", "n_layers", "ffn_dim")),
    *("backend.name", "precision.name", "train.seq_len", "lora.rank", "data.frames"),
)
_NO_BEARING = ("experiment", "plan.", "profile.", "checkpoint.", "data.cache_dir", "dry_run")
_DECIDE_THE_CURVE = ("train.steps", "train.global_batch_size", "seed")
_AS_FAST = ("seed", "train.steps", "env.", *(f"optimizer.{name}" for name in ("lr", "warmup", "decay", "weight_decay")))
_LOSS_PARTS, _LOSS_FLOOR = 10, 0.01
"""Curves are compared by their median over each tenth. A gap under the floor counts as none."""
_LARGE_MESSAGE_BYTES = 16 * 2**20
_LONGEST_LIST = 8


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
    outcome: Literal["pass", "fail", "unjudged"]
    findings: list[Finding]
    differences: dict[str, list[str]] = field(default_factory=dict)
    """In `settings`, `versions`, `environment`, `hardware` and `kernels`, each as `name: then -> now`."""


def judge(runs: Sequence[Run], baselines: Sequence[Run], tolerance: Tolerance) -> list[Verdict]:
    """A verdict for each run."""
    for run in (run for run in runs if not run.result.is_final):
        raise Refusal(f"{run.name} is still {run.result.status}, so there is no verdict yet. Wait, or cancel it.")
    usable = [each for each in baselines if each.has_config and (each.result.status == "completed" or _is_faulty(each))]
    pairs = _pairs(runs, sorted(usable, key=lambda each: -(each.result.ended_at or 0)))
    return [
        _verdict(run, pairs[number], tolerance) if number in pairs else _alone(run, baselines)
        for number, run in enumerate(runs)
    ]


def _is_faulty(run: Run) -> bool:
    """A preflight that found a fault has still timed its machines."""
    return run.result.status == "failed" and "exchanges" in run.result.diagnostics


def _settings(run: Run) -> Flat:
    flat = without_secrets(to_flat(run.config))
    return {key: flat[key] for key in flat if key == "checkpoint.init_from" or not key.startswith(_NO_BEARING)}


def _workload(run: Run) -> Flat:
    """A run that was skipped has not had its `gpus_per_node` derived."""
    config, flat = run.config, to_flat(run.config)
    keys = (*_WORKLOAD, *(() if config.task in ("preflight", "collectives") else _WORKLOAD_OF_A_MODEL))
    per_node = config.gpus_per_node or (1 if config.on_cpu else config.hw.gpus)
    return {key: flat[key] for key in keys} | {"gpus_per_node": per_node}


def _pairs(runs: Sequence[Run], baselines: Sequence[Run]) -> dict[int, Run]:
    """By the fewest differences. A baseline that is taken serves again only where those cannot bear on speed."""
    ours, theirs = ([(_workload(each), _settings(each)) for each in side] for side in (runs, baselines))
    candidates = [
        (differing_keys([ours[number][1], theirs[at][1]]), at, number)
        for number, at in itertools.product(range(len(runs)), range(len(baselines)))
        if ours[number][0] == theirs[at][0] and runs[number].has_config
    ]
    candidates.sort(key=lambda each: (len(each[0]), baselines[each[1]].result.run_id != runs[each[2]].result.run_id))
    pairs: dict[int, int] = {}
    for may_share in (False, True):
        for keys, at, number in candidates:
            is_as_fast = runs[number].result.status == "completed" and all(key.startswith(_AS_FAST) for key in keys)
            if number not in pairs and (not keys or at not in pairs.values() or (may_share and is_as_fast)):
                pairs[number] = at
    return {number: baselines[at] for number, at in pairs.items()}


def _verdict(run: Run, baseline: Run, tolerance: Tolerance) -> Verdict:
    result, compare = run.result, _COMPARISONS.get(run.config.task, _training)
    findings = list(compare(run, baseline, tolerance)) if result.status == "completed" or _is_faulty(run) else []
    if result.status != "completed" or (result.diverged and not baseline.result.diverged):
        findings.insert(0, _ending(run))
    if not any(each.is_compared for each in findings):
        findings.insert(0, Finding("status", "it has no figure in common with its baseline", is_compared=False))
        return Verdict(run.name, baseline.result.run_dir, "unjudged", findings)
    outcome: Literal["pass", "fail"] = "fail" if any(each.fails for each in findings) else "pass"
    return Verdict(
        run.name, baseline.result.run_dir, outcome, findings, _differences(run, baseline) if result.versions else {}
    )


def _ending(run: Run) -> Finding:
    return Finding("status", ": ".join(filter(None, [run.result.marked_status, run.result.reason])), fails=True)


def _alone(run: Run, baselines: Sequence[Run]) -> Verdict:
    """One without a partner fails only if it broke, and did not do so in the baseline too."""
    alike = [each for each in baselines if not differing_keys([_settings(each), _settings(run)])]
    if run.result.status not in ("completed", "skipped") and not alike:
        return Verdict(run.name, None, "fail", [_ending(run)])
    gaps = min((_changed(_workload(each), _workload(run)) for each in baselines), key=len)
    gaps = [each for each in gaps if each.startswith("task:")] or gaps
    why = f"none is the same job; the nearest differs in {', '.join(gaps)}" if gaps else "none has its settings"
    why = "its config cannot be read" if not run.has_config else "its like did not complete" if alike else why
    return Verdict(run.name, None, "unjudged", [Finding("baseline", why, is_compared=False)])


def _speed(what: str, now: float, then: float, unit: str, tolerance: Tolerance) -> Finding:
    detail = f"{readable_speed(now)} {unit} against {readable_speed(then)} ({now / then - 1:+.1%})"
    return Finding(what, detail, now < then * (1 - tolerance.speed), now / then)


def _training(run: Run, baseline: Run, tolerance: Tolerance) -> Iterator[Finding]:
    ours, theirs = run.result, baseline.result
    if ours.speed and theirs.speed:
        yield _speed("speed", ours.speed, theirs.speed, f"{run.config.unit}/s/device", tolerance)
    if run.metrics and baseline.metrics:
        yield _loss_curves(run, baseline, tolerance)
    elif ours.eval_loss is not None and theirs.eval_loss is not None:
        gap = _gap(ours.eval_loss, theirs.eval_loss)
        yield Finding("score", f"{ours.eval_loss:.4f} against {theirs.eval_loss:.4f}", abs(gap) > tolerance.loss)


def _loss_curves(run: Run, baseline: Run, tolerance: Tolerance) -> Finding:
    ours, theirs = ({line["step"]: line["loss"] for line in each.metrics} for each in (run, baseline))
    flats, steps = (to_flat(run.config), to_flat(baseline.config)), sorted(ours.keys() & theirs.keys())
    if other := [key for key in _DECIDE_THE_CURVE if flats[0][key] != flats[1][key]] or ([] if steps else ["start"]):
        return Finding("loss", f"not compared, since another {other[0]} gives another curve", is_compared=False)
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


def _gap(now: float, then: float) -> float:
    return 0.0 if abs(now - then) < _LOSS_FLOOR else (now - then) / max(abs(then), _LOSS_FLOOR)


def _measurement(run: Run, baseline: Run, tolerance: Tolerance) -> Iterator[Finding]:
    now, then = (each.result.measurement.get("compute_seconds") for each in (run, baseline))
    if now and then:
        yield _speed("compute", 1 / now, 1 / then, "steps/s on rank 0", tolerance)


def _collectives(run: Run, baseline: Run, tolerance: Tolerance) -> Iterator[Finding]:
    """Each operation by the geometric mean over its large messages, since one small message's time is mostly noise."""
    ours, theirs = (
        {(row["op"], row["bytes"], row["dtype"], row["ranks"], row["group"]): row["busbw_gb_s"] for row in rows}
        for rows in (each.result.diagnostics.get("rows", []) for each in (run, baseline))
    )
    for op in dict.fromkeys(message[0] for message in ours):
        shared = [message for message in ours if message[0] == op and ours[message] and theirs.get(message)]
        if judged := [message for message in shared if message[1] >= _LARGE_MESSAGE_BYTES] or shared:
            now, then = (statistics.geometric_mean(side[message] for message in judged) for side in (ours, theirs))
            worst = min(judged, key=lambda message: ours[message] / theirs[message])
            found = _speed(op, now, then, "GB/s busbw", tolerance)
            where = f"; at worst {ours[worst] / theirs[worst] - 1:+.1%}, at {readable_bytes(worst[1])}"
            yield Finding(op, found.detail + where * (len(judged) > 1), found.fails, found.ratio)


def _preflight(run: Run, baseline: Run, tolerance: Tolerance) -> Iterator[Finding]:
    """By the slowest device, node and link, which set a job's pace."""
    ours, theirs = (_slowest(each.result.diagnostics) for each in (run, baseline))
    for (what, unit), (speed, where) in ours.items():
        if (what, unit) in theirs:
            found = _speed(what, speed, theirs[what, unit][0], unit, tolerance)
            yield Finding(what, f"{found.detail}, on {where}", found.fails, found.ratio)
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


def _differences(run: Run, baseline: Run) -> dict[str, list[str]]:
    flats, results = [_settings(baseline), _settings(run)], (baseline.result, run.result)
    keys = chosen_keys(differing_keys(flats), flats, [each.given for each in results])
    is_recorded = all("kernel" in each.versions for each in results)  # an earlier release recorded neither
    facts = {
        "settings": [{key: value_of(key, flat) for key in keys if not key.startswith("env.")} for flat in flats],
        "versions": [_versions(each) for each in (baseline, run)],
        "environment": [_environment(each, is_recorded) for each in (baseline, run)],
        "hardware": [each.hardware | {"hosts": _some(sorted(each.hardware.get("hosts", [])))} for each in results],
        "kernels": [
            {name: each for name, each in result.kernels.items() if isinstance(each, str)} for result in results
        ],
    }
    shared = facts["versions"][0].keys() & facts["versions"][1].keys()  # an earlier release recorded fewer
    facts["versions"] = [{name: side[name] for name in side if name in shared} for side in facts["versions"]]
    return {name: changed for name, sides in facts.items() if (changed := _changed(*sides))}


def _versions(run: Run) -> Flat:
    return run.result.versions | {"commit": run.result.git_commit and run.result.git_commit[:12]}


def _environment(run: Run, is_recorded: bool) -> Flat:
    stated = {key.removeprefix("env."): value for key, value in _settings(run).items() if key.startswith("env.")}
    return (run.result.environment if is_recorded else {}) | stated


def _some(names: Sequence[str]) -> str:
    return ",".join(names[:_LONGEST_LIST]) + (
        f" and {len(names) - _LONGEST_LIST} more" if names[_LONGEST_LIST:] else ""
    )


def _changed(then: Flat, now: Flat) -> list[str]:
    def shown(side: Flat, name: str) -> str:
        return "unset" if side.get(name) is None else spell(side[name])

    return [
        f"{name}: {shown(then, name)} -> {shown(now, name)}" for name in then | now if then.get(name) != now.get(name)
    ]
