"""`task=plan`: shows a run's estimated memory, communication and speed, in words and bars."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from primus.config.places import short_path
from primus.config.schema import RunConfig
from primus.errors import one_of
from primus.plan.batch import is_fine_tune
from primus.plan.derive import describe_layout
from primus.plan.estimate import Plan, max_local_batch_size, plan_document, record
from primus.plan.measurements import basis_of
from primus.plan.memory import ROOMY, largest_batch
from primus.plan.speed import planned_compute_seconds, speed_of, speed_record
from primus.plan.tunable import CHECKPOINT, untuned_settings
from primus.plan.tune import tuned_rows
from primus.plugins import family_of
from primus.reports.comparison import readable_bytes
from primus.tasks.summary import Rows, measurement_rows, pace_of, published_rows, time_span, tuning_rows
from primus.tasks.timing_rows import before_the_run
from primus.tasks.train import Training, describe_training
from primus.terminal import Output

_TEXT_COLUMNS, _WIDEST_BAR = 29, 60
_USUAL_BUDGET, _MUCH_WAITING = 10**12, 1 / 3
_OTHER_ERRORS = "docs/reference/planner.md has the errors on other runs"
_KERNELS = {"pytorch": ", with PyTorch's attention", "other": ", with this attention kernel"}
_MODELS = {"dense": "a dense model", "moe": "a mixture of experts", "diffusion": "a diffusion model"}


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
        output.rows(_speed(plan, answer, measured=bool(measured)))
        output.rows([*tuning_rows(answer["tuning"]), *published_rows(answer["nearest_published"])])
        for note in plan.notes:
            output.warn(note)
        return answer


def show_plans(points: Sequence[tuple[str, Plan | str]], output: Output) -> None:
    """Shows a sweep's plans in a table, one row for each label. A refused point has its reason in place of a plan."""
    heading = ["point", "fits", "GiB", "capacity", "local batch", "largest", "speed per device", "MFU", ""]
    rows = [[label, *(_figures(each) if isinstance(each, Plan) else _skipped(each))] for label, each in points]
    statuses = [{"no": "fail", "narrowly": "warn", "skipped": "skipped"}.get(row[1], "") for row in rows]
    output.table([heading, *rows], statuses, range(2, 8))
    if any(isinstance(each, Plan) and basis_of(each.config) and measurement_rows(record(each)) for _, each in points):
        output.say("Some of the figures are based on task=measure.", "dim")
    output.say("These are estimates. Plan one point without -m to see its details and the estimates' error.", "dim")


def _skipped(reason: str) -> list[str]:
    return ["skipped", *[""] * 6, reason]


def _figures(plan: Plan) -> list[str]:
    config, memory = plan.config, plan.memory
    capacity, largest, speed = memory.capacity_gib, max_local_batch_size(config), speed_of(config)
    return [
        "unknown" if capacity is None else "yes" if memory.within(ROOMY) else "narrowly" if memory.fits else "no",
        f"{memory.total_gib:,.1f}",
        f"{capacity:,.1f}" if capacity else "",
        f"{config.train.local_batch_size:,}",
        "" if largest is None else f"{largest:,}",
        pace_of(speed_record(config, speed)) if speed else "",
        f"{speed.mfu:.1%}" if speed else "",
        " ".join(plan.notes),
    ]


def _settings(plan: Plan, answer: dict[str, Any]) -> Rows:
    config, sample = plan.config, family_of(plan.config).describe_sample(plan.config)
    flops = f"{answer['flops_per_token'] / 1e9:,.4g} GFLOPs per token"
    if "flops_per_sample" in answer:
        flops = f"{answer['flops_per_sample'] / 1e12:,.4g} TFLOPs per sample"
    active = f" ({answer['active_parameters']:,} active)" if answer["active_parameters"] else ""
    return [
        ("model", f"{answer['parameters']:,} parameters{active}, {flops}"),
        *([("source", f"{source}, on {config.backend.name}")] if (source := config.model.hf.source) else []),
        ("hardware", f"{config.nodes} x {config.gpus_per_node} {config.hw.name}, {config.precision.name}"),
        ("layout", describe_layout(config.parallelism)),
        ("batch", f"{config.global_batch_size:,} x {sample}, local batch {config.train.local_batch_size}"),
        ("training", describe_training(config)),
        *tuned_rows(config),
        *before_the_run(plan),
    ]


def _measurement(answer: dict[str, Any]) -> Rows:
    rows = measurement_rows(answer)
    return rows and [*rows, ("", f"to forget it, remove {short_path(Path(answer['measurement']['file']))}")]


def _show_memory(answer: dict[str, Any], config: RunConfig, output: Output) -> None:
    """Shows the parts of the peak memory. Each part's bar starts where the last ended, so they add up to the total."""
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
    if largest and largest > (largest_batch(config) or 0):
        is_full = (config.train.activation_checkpoint, config.train.lighter_layers) == ("full", 0)
        price = "recomputation" if CHECKPOINT in untuned_settings(config) and not is_full else "collectives"
        batch = f"With more {price}, the largest local batch that fits is {largest:,}."
    if largest is None:
        batch = "Any local batch fits, since the pipeline takes it a microbatch at a time."
    output.say(
        f"\n{verdict}: {total / capacity:.0%} of the capacity. {batch}", "bold green" if answer["fits"] else "bold red"
    )
    output.rows(("to make room", remedy) for remedy in answer["remedies"])
    if not measured:
        output.rows(_error(answer["accuracy"]["memory"]))


def _error(accuracy: dict[str, Any]) -> Rows:
    """Returns the rows that say how far an estimate was from the published runs that are like this one."""
    like, runs, median = accuracy["like"], accuracy["runs"], accuracy["median_error"]
    job = f"{'a LoRA on' if like['lora'] else 'full training of'} {_MODELS[like['model']]} on {like['gpu']}"
    job += ", with Transformer Engine's experts" * like["te_experts"] + _KERNELS.get(like.get("attention"), "")
    if not runs:
        lacking = f"with {accuracy['unlike'][0]}" if accuracy["unlike"] else f"like this one: {job}"
        return [("error", f"unknown, since no figure is published for a run {lacking}"), ("", _OTHER_ERRORS)]
    if runs == 1:
        figures = f"{median:.0%} on the one published run"
    else:
        figures = f"a median of {median:.0%}, and at worst {accuracy['worst_error']:.0%}, on {runs} published runs"
    rows = [("error", f"{figures} like this one: {job}")]
    doubts = ["they all come from one source"] if runs > 1 and accuracy["sources"] == 1 else []
    doubts += [f"none had {one_of(accuracy['unlike'])}"] if accuracy["unlike"] else []
    return rows + [("", ", and ".join(doubts))] * bool(doubts)


def _collectives(answer: dict[str, Any]) -> list[list[str]]:
    cells = ("{op}", "{carries}", "{dtype}", "{ranks:,}", "{size}", "{calls:,}")
    rows = [
        [cell.format(**each, size=readable_bytes(each["bytes"])) for cell in cells] for each in answer["collectives"]
    ]
    return [["operation", "carries", "type", "ranks", "size", "calls"], *rows]


def _layouts(answer: dict[str, Any]) -> list[list[str]]:
    rows = [
        [each["layout"], str(each["local_batch_size"]), f"{each['memory_gib']:,.1f}", f"{each['relative_speed']:.0%}"]
        for each in answer["layouts"]
    ]
    return [["layout", "local batch", "GiB", "speed"], *rows]


def _show_table(title: str, rows: list[list[str]], output: Output) -> None:
    """Shows a table if it has any rows below its headings. Its last three columns hold numbers."""
    if len(rows) == 1:
        return
    output.say(f"\n{title}", "bold")
    indented = [["", *row] for row in rows]
    output.table(indented, [""] * (len(rows) - 1), range(len(indented[0]) - 3, len(indented[0])))


def _speed(plan: Plan, answer: dict[str, Any], *, measured: bool) -> Rows:
    if (speed := answer["speed"]) is None:
        return [("unknown", "the estimate needs hw.bf16_tflops, hw.memory_tb_s and hw.link_gb_s")]
    config, length = plan.config, time_span(speed["run_seconds"])
    steps = config.train.steps - config.branch.step
    rows = [
        ("speed", f"{pace_of(speed)} per GPU, {speed['step_seconds']:,.3g} s a step"),
        ("MFU", f"{speed['mfu']:.1%} of the BF16 peak"),
        *([("bubble", f"{idle:.1%} of a pipeline stage's time is idle")] if (idle := speed["pipeline_bubble"]) else []),
        *([] if measured else _waiting(plan, speed)),
        ("run", f"{steps:,} step{'s' * (steps > 1)} in {length}, {speed['gpu_hours']:,.1f} GPU-hours"),
        *_token_budget(config, speed),
    ]
    if measured:
        return rows
    accuracy = answer["accuracy"]["speed"]
    return [*rows, *_attention(config, accuracy["like"]["attention"]), *_error(accuracy)]


def _waiting(plan: Plan, speed: dict[str, float]) -> Rows:
    """Returns a row if collectives take much of the step, which the low MFU alone would not explain."""
    computing = (planned_compute_seconds(plan.config) or 0) / (1 - speed["pipeline_bubble"])
    if (share := 1 - computing / speed["step_seconds"]) < _MUCH_WAITING:
        return []
    ways = "A larger batch" if plan.layouts else "parallelism=auto, or a larger batch,"
    return [("waiting", f"{share:.0%} of a step is spent on collectives. {ways} may be faster")]


def _attention(config: RunConfig, expected: str) -> Rows:
    """Returns the row that says which attention kernel the estimate assumes, where that decides much of the speed."""
    if config.hw.vendor != "amd" or config.kernels.attention != "auto":
        return []
    if expected == "aiter":
        return [("assumes", "AITER's attention, as in AMD's image; kernels.attention=sdpa plans for PyTorch's")]
    return [("assumes", "PyTorch's attention, since AITER's is not installed or cannot serve this run")]


def _token_budget(config: RunConfig, speed: dict[str, float]) -> Rows:
    """Returns the row with the time and cost of `train.tokens`, or else of a trillion tokens if the run pretrains."""
    has_own_length = is_fine_tune(config) or config.checkpoint.init_from or config.train.epochs
    if config.unit != "tokens" or (has_own_length and not config.train.tokens):
        return []
    tokens = config.train.tokens or _USUAL_BUDGET
    seconds = speed["run_seconds"] if config.train.tokens else tokens / config.units_per_step * speed["step_seconds"]
    scale, letter = next(each for each in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1, "")) if tokens >= each[0])
    cost = f"{time_span(seconds)}, {seconds * config.world_size / 3600:,.0f} GPU-hours"
    hint = "" if config.train.tokens else "; set train.tokens for another budget"
    return [("budget", f"{tokens / scale:.4g}{letter} tokens in {cost}{hint}")]
