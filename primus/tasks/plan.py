"""`task=plan`: the estimates in words and bars, and how a finished run compares with them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from primus.config.places import short_path
from primus.config.schema import RunConfig
from primus.plan.derive import describe_layout
from primus.plan.estimate import MEDIAN_MEMORY_ERROR, MEDIAN_SPEED_ERROR, Plan, has_published_runs, plan_document
from primus.plugins import family_of
from primus.runs.comparison import readable_bytes
from primus.tasks.summary import Rows, measurement_rows, pace_of, time_span, tuning_rows
from primus.tasks.train import Training, describe_training
from primus.terminal import Output

_TEXT_COLUMNS, _WIDEST_BAR = 29, 60


class Estimation(Training):
    name, starts, trains = "plan", False, False

    def answer(self, plan: Plan, output: Output) -> dict[str, Any]:
        answer = plan_document(plan)
        output.say(plan.config.run.name, "bold")
        output.rows([*_settings(plan, answer), *_measurement(answer)])
        _show_memory(answer, plan.config, output)
        _show_table("Collectives of one step", _collectives(answer), output)
        _show_table("Layouts that fit, best first", _layouts(answer), output)
        measured = answer["measurement"] and answer["measurement"]["sets_speed"]
        output.say(f"\nSpeed, {'from measured compute and an estimated network' if measured else 'estimated'}", "bold")
        output.rows([*_speed(plan, answer["speed"], measured=bool(measured)), *_published(answer["published"])])
        output.rows(tuning_rows(answer["tuning"]))
        for note in plan.notes:
            output.warn(note)
        return answer


def show_plans(labels: Sequence[str], answers: Sequence[dict[str, Any]], output: Output) -> None:
    """A sweep's plans, a row each. An answer with a `reason` is a point that was refused."""
    heading = ["point", "fits", "GiB", "capacity", "batch", "largest", "speed per device", ""]
    rows = [[label, *_figures(answer)] for label, answer in zip(labels, answers, strict=True)]
    statuses = [{"no": "fail", "narrowly": "warn", "skipped": "skipped"}.get(row[1], "") for row in rows]
    output.table([heading, *rows], statuses, range(2, 7))
    if any(answer.get("measurement") and measurement_rows(answer) for answer in answers):
        output.say("Some of the figures rest on task=measure.", "dim")
    output.say("These are estimates. Leave out -m for one point's parts, collectives and known error.", "dim")


def _figures(answer: dict[str, Any]) -> list[str]:
    if "reason" in answer:
        return ["skipped", *[""] * 5, answer["reason"]]
    capacity, largest = answer["capacity_gib"], answer["max_local_batch_size"]
    return [
        "unknown" if capacity is None else "no" if not answer["fits"] else "narrowly" if answer["remedies"] else "yes",
        f"{answer['memory_gib']['total']:,.1f}",
        f"{capacity:,.1f}" if capacity else "",
        f"{answer['local_batch_size']:,}",
        "" if largest is None else f"{largest:,}",
        pace_of(answer["speed"]) if answer["speed"] else "",
        " ".join(answer["notes"]),
    ]


def _settings(plan: Plan, answer: dict[str, Any]) -> Rows:
    config, sample = plan.config, family_of(plan.config).describe_sample(plan.config)
    flops = f"{answer['flops_per_token'] / 1e9:,.4g} GFLOPs per token"
    if "flops_per_sample" in answer:
        flops = f"{answer['flops_per_sample'] / 1e12:,.4g} TFLOPs per sample"
    return [
        ("model", f"{answer['parameters']:,} parameters, {flops}"),
        *([("source", f"{source}, on {config.backend.name}")] if (source := config.model.hf.source) else []),
        ("hardware", f"{config.nodes} x {config.gpus_per_node} {config.hw.name}, {config.precision.name}"),
        ("layout", describe_layout(config.parallelism)),
        ("batch", f"{config.global_batch_size:,} x {sample}, local {config.train.local_batch_size}"),
        ("training", describe_training(config)),
    ]


def _measurement(answer: dict[str, Any]) -> Rows:
    rows = measurement_rows(answer)
    return rows and [*rows, ("", f"to forget it, remove {short_path(Path(answer['measurement']['file']))}")]


def _show_memory(answer: dict[str, Any], config: RunConfig, output: Output) -> None:
    """Each part's bar starts where the last one ended, so that together they make the total's."""
    parts, capacity = dict(answer["memory_gib"]), answer["capacity_gib"]
    total, device = parts.pop("total"), "rank" if config.on_cpu else "GPU"
    if config.unit != "tokens":
        del parts["logits"]
    width = max(10, min(output.console.width - _TEXT_COLUMNS, _WIDEST_BAR))
    full, empty = ("█", "·") if output.console.encoding.startswith("utf") else ("#", ".")

    def column(gib: float) -> int:
        return round(width * gib / max(total, capacity or 0))

    def row(name: str, start: float, gib: float) -> tuple[str, str]:
        track = (empty * column(capacity or total)).ljust(width)
        first = min(column(start), width - 1)
        last = max(column(start + gib), first + (gib > total / 200))
        return (
            name,
            f"{gib:8,.{1 if total >= 10 else 3}f} GiB {track[:first]}{full * (last - first)}{track[last:]}".rstrip(),
        )

    starts = [sum(list(parts.values())[:index]) for index in range(len(parts))]
    measured = answer["measurement"] and answer["measurement"]["sets_memory"]
    source = "scaled to the measurement" if measured else "estimated"
    output.say(f"\nPeak memory of the {device} that needs most, {source}", "bold")
    output.rows(row(name, start, gib) for (name, gib), start in zip(parts.items(), starts, strict=True))
    output.rows([row("total", 0, total), *([row("capacity", 0, capacity)] if capacity else [])])
    if capacity is None:
        output.say("\nWhether it fits is unknown. Set hw.memory_gib to the memory of one device.", "bold")
        return
    verdict = "It does not fit" if not answer["fits"] else "It fits, narrowly" if answer["remedies"] else "It fits"
    largest = answer["max_local_batch_size"]
    batch = f"The largest local batch that fits is {largest:,}." if largest else "No local batch fits."
    if largest is None:
        batch = "Any local batch fits, since the pipeline takes it a microbatch at a time."
    output.say(
        f"\n{verdict}: {total / capacity:.0%} of the capacity. {batch}", "bold green" if answer["fits"] else "bold red"
    )
    output.rows(("room with", remedy) for remedy in answer["remedies"])
    if not measured:
        output.rows(
            [("error", _error(config, f"{MEDIAN_MEMORY_ERROR:.0%} on published GPU runs; see docs/planner.md"))]
        )


def _error(config: RunConfig, median: str) -> str:
    if has_published_runs(config):
        return f"a median under {median}"
    return f"unknown: the planner has been held to no published run of backend={config.backend.name}"


def _collectives(answer: dict[str, Any]) -> list[list[str]]:
    cells = ("{op}", "{carries}", "{dtype}", "{ranks:,}", "{size}", "{calls:,}")
    rows = [
        [cell.format(**each, size=readable_bytes(each["bytes"])) for cell in cells] for each in answer["collectives"]
    ]
    return [["operation", "of", "type", "ranks", "size", "calls"], *rows]


def _layouts(answer: dict[str, Any]) -> list[list[str]]:
    rows = [
        [each["layout"], str(each["local_batch_size"]), f"{each['memory_gib']:,.1f}", f"{each['relative_speed']:.0%}"]
        for each in answer["layouts"]
    ]
    return [["layout", "batch", "GiB", "speed"], *rows]


def _show_table(title: str, rows: list[list[str]], output: Output) -> None:
    """The first row names the columns, and the last three of those are numbers."""
    if len(rows) == 1:
        return
    output.say(f"\n{title}", "bold")
    indented = [["", *row] for row in rows]
    output.table(indented, [""] * (len(rows) - 1), range(len(indented[0]) - 3, len(indented[0])))


def _speed(plan: Plan, speed: dict[str, float] | None, *, measured: bool) -> Rows:
    if speed is None:
        return [("unknown", "it needs hw.bf16_tflops, hw.memory_tb_s and hw.link_gb_s")]
    config, length = plan.config, time_span(speed["run_seconds"])
    steps = config.train.steps - config.branch.step
    rows = [
        ("speed", f"{pace_of(speed)} per GPU, {speed['step_seconds']:,.3g} s a step"),
        ("run", f"{steps:,} steps in {length}, {speed['gpu_hours']:,.1f} GPU-hours"),
    ]
    if measured:
        return rows
    rows.append(("error", _error(config, f"{MEDIAN_SPEED_ERROR:.0%} on published runs, nearly all on H100s")))
    if config.hw.vendor == "amd":
        rows.append(("", "AMD's share of its peak rests on one MI300X setup"))
    return rows


def _published(run: dict[str, Any] | None) -> Rows:
    if run is None:
        return []
    forms = {"tokens_per_second_per_device": "{:,.0f} tokens/s per GPU", "peak_memory_gib": "{:,.1f} GiB"}
    figures = ", ".join(form.format(run[key]) for key, form in forms.items() if run[key]) or "out of memory"
    return [("published", f"{figures}, with the {run['loss']} loss"), ("", run["source"])]
