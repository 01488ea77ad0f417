"""Compares a run's figures with its baseline's, in the way that suits its task."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from primus.config.convert import to_flat
from primus.errors import counted
from primus.reports.comparison import ComparedRun, readable_bytes, readable_speed

_RESHAPE_THE_CURVE = ("train.steps", "train.global_batch_size")
_LOSS_PARTS, _LOSS_FLOOR = 10, 0.01
"""Curves are compared by their median over each tenth. A gap under the floor counts as none."""
_FEWEST_STEPS, _STEPS_FOR_NOISE = 3, 30
_ERRORS_PER_BEND = 3.2
"""Three standard errors of the gap between two medians of normal noise, in units of its median second difference."""
_WIDEST_FACTOR = 3
"""The most by which noisy steps may widen the tolerance for a run with another seed."""
_LARGE_MESSAGE_BYTES = 16 * 2**20


class Tolerance(NamedTuple):
    """How far a run's figures may be from the baseline's, as fractions of the baseline's."""

    speed: float = 0.05
    loss: float = 0.05


@dataclass(frozen=True)
class Finding:
    """The comparison of one figure with the baseline's."""

    what: str
    detail: str
    fails: bool = False
    ratio: float | None = None
    """This run's speed divided by the baseline's, if the figure is a speed."""
    is_compared: bool = True


def compare_figures(run: ComparedRun, baseline: ComparedRun, tolerance: Tolerance) -> list[Finding]:
    return list(_COMPARISONS.get(run.config.task, _training)(run, baseline, tolerance))


def has_figures(task: str) -> bool:
    """Returns whether a task other than training always has figures to compare."""
    return task in (*_COMPARISONS, "eval")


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
    """Compares only the ends of two curves with different seeds.

    Under another seed the loss may fall sooner or later, and each step has other samples.
    """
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
    """Compares each operation by the geometric mean over its large messages. A small message's time is mostly noise."""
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
    """Compares the slowest device, node and link, which set a job's pace, and reports checks that got worse."""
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
    """Returns the lowest speed of each kind in a preflight's results, and where it was measured."""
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
