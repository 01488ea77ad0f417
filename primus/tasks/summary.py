"""Describes a run that builds a model: the header before it starts, and the summary when it ends."""

import shlex
import time
from typing import Any

from primus.config.places import short_path
from primus.config.schema import RunConfig
from primus.errors import counted
from primus.families import parameters
from primus.plan.derive import describe_layout
from primus.plan.estimate import Plan, record, tuning
from primus.plan.tune import tuned_rows
from primus.plugins import task_of
from primus.reports.comparison import readable_speed
from primus.runs.events import describe_changes, recorded_errors
from primus.runs.folder import RunFolder
from primus.runs.result import Result
from primus.tasks.timing_rows import after_the_run, before_the_run
from primus.terminal import PROGRAM, Output

_VIDEOS_SHOWN, _SPIKES_SHOWN = 8, 5
_PLAIN_PERPLEXITY = 1e7


Rows = list[tuple[str, str]]


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}"


def held_out(loss: float, perplexity: float | None) -> str:
    if not perplexity:
        return f"loss {loss:.4f}"
    return f"loss {loss:.4f}, perplexity {perplexity:{',.2f' if perplexity < _PLAIN_PERPLEXITY else '.1e'}}"


def rewards(margin: float, accuracy: float) -> str:
    return f"margin {margin:.3f}, accuracy {accuracy:.0%}"


def header_rows(plan: Plan, task_rows: dict[str, str]) -> Rows:
    config = plan.config
    weights, revision, step = config.checkpoint.init_from, config.checkpoint.revision, config.checkpoint.init_step
    version = f", at step {step}" if step else f", at {revision[:12]}" if revision else ""
    precision = config.precision.name + (" (emulated)" if config.on_cpu and config.precision.scaling else "")
    rows = {
        "model": f"{config.model.name}, {parameters(config.model):,} parameters, on {config.backend.name}",
        "hardware": f"{config.nodes} x {config.gpus_per_node} {config.hw.name}, {precision}",
        "container": config.container.name != "none" and f"{config.container.name}, {config.container.image}",
        "layout": describe_layout(config.parallelism),
        **task_rows,
        "weights": not config.branch.parent and weights and weights + version,
        "recipe": config.recipe,
    }
    estimates = plan_rows(plan) if task_of(config).trains else []
    return [(label, value) for label, value in rows.items() if isinstance(value, str)] + estimates


def show_summary(config: RunConfig, folder: RunFolder, result: Result, output: Output) -> None:
    progress = f"{result.steps_done:,} of {result.steps:,} steps" if result.steps else f"task={config.task}"
    if result.status == "failed":
        show_traceback(folder, result, output)
        output.error(f"Failed {'after' if result.steps else 'in'} {progress}: {result.reason}")
    else:
        reason = f": {result.reason}" if result.reason else ""
        style = "bold yellow" if result.diverged else "bold" if reason else "bold green"
        output.say(f"{result.marked_status.capitalize()}, {progress}{reason}", style)
    output.rows([*_figures(config, result), *_health(result), *after_the_run(result), *outcome_rows(result)])
    output.rows(("changed", line) for line in describe_changes(result.changes))
    output.rows(("note", note) for note in result.notes)
    output.rows(("video", short_path(folder.path / name)) for name in result.videos[:_VIDEOS_SHOWN])
    if folder.generations_file.exists():
        output.rows([("answers", short_path(folder.generations_file))])
    if config.profile.listed_steps and (folder.path / "profile").is_dir():
        output.rows([("traces", short_path(folder.path / "profile"))])
    output.rows(_kept_steps(folder, result))
    output.rows([("folder", short_path(folder.path))])
    if result.status == "failed":
        output.rows(_log_of_cause(folder, result))
    if result.status != "completed" and (steps := folder.saved_steps()):
        command = f"{PROGRAM} resume {shlex.quote(short_path(folder.path))}"
        output.rows([("to resume", f"{command}  (from step {steps[-1]})")])


def _log_of_cause(folder: RunFolder, result: Result) -> Rows:
    """Returns the command that shows the log of the rank where the failure began."""
    errors = recorded_errors(folder, result.attempt or "")
    rank = errors[0].rank if errors else 0
    command = f"{PROGRAM} logs {shlex.quote(short_path(folder.path))} --rank {rank}"
    return [("logs", command)] if folder.log_file(rank).exists() else []


def _kept_steps(folder: RunFolder, result: Result) -> Rows:
    rows, place = [], shlex.quote(short_path(folder.path))
    if result.best_step:
        command = f"{PROGRAM} export {place} --step best --to FOLDER"
        rows.append(("best", f"step {result.best_step:,}, held-out loss {result.best_eval_loss:.4f}: {command}"))
    if result.healthy_step:
        command = f"{PROGRAM} branch {place} --step {result.healthy_step} optimizer.lr=LOWER"
        rows.append(("last healthy", f"step {result.healthy_step:,}: {command}"))
    return rows


def show_traceback(folder: RunFolder, result: Result, output: Output) -> None:
    errors = recorded_errors(folder, result.attempt or "")
    if errors and errors[0].traceback:
        output.error(errors[0].traceback.rstrip())


def _figures(config: RunConfig, result: Result) -> list[tuple[str, str]]:
    rows = []
    if result.first_loss is not None and result.final_loss is not None:
        rows.append(("loss", f"{result.first_loss:.4f} -> {result.final_loss:.4f}"))
    if result.eval_loss is not None:
        scored = f", over {result.eval_tokens:,} tokens" if result.eval_tokens else ""
        rows.append(("score" if scored else "held out", held_out(result.eval_loss, result.eval_perplexity) + scored))
    if result.reward_margin is not None and result.reward_accuracy is not None:
        rows.append(("last rewards", rewards(result.reward_margin, result.reward_accuracy)))
    if result.speed and (spread := result.speed_spread):
        median, low, high = map(readable_speed, (result.speed, spread["p25"], spread["p75"]))
        speed = f"{median} {config.unit}/s per device, {result.step_seconds:.3g} s a step"
        quartiles = f"median of {counted(int(spread['steps']), 'step')}; quartiles {low} to {high}"
        rows.append(("speed", f"{speed} ({quartiles})"))
        if trained := result.trained_tokens_per_second_per_device:
            rows.append(
                ("trained on", f"{readable_speed(trained)} tokens/s per device, counting only the tokens in the loss")
            )
        mfu = f", MFU {result.mfu:.1%} of the BF16 peak" if result.mfu else ""
        if result.tflops_per_device:
            rows.append(("compute", f"{result.tflops_per_device:.4g} TFLOP/s per device{mfu}"))
    if result.step_split:
        rows.append(("step time", _step_time_shares(result.step_split, alone=config.world_size == 1)))
    if result.peak_memory_gib is not None:
        kind = "resident" if config.on_cpu else "reserved"
        rows.append(("memory", f"{result.peak_memory_gib:.2f} GiB peak {kind}, on the rank with the highest peak"))
    return rows


def _health(result: Result) -> Rows:
    rows = [
        ("source", f"{name}: {read['tokens']:,} tokens, {read['epochs']:.3g} epochs")
        for name, read in result.sources.items()
    ]
    if result.expert_load_max is not None and not result.even_routing:
        busiest = f"the busiest expert had {result.expert_load_max:.2f} times the mean load"
        rows.append(
            ("experts", f"in the last step {busiest}, and {result.experts_idle:.0%} of the experts had no tokens")
        )
    if result.spikes:
        shown = ", ".join(f"{each['step']:,} ({each['action']})" for each in result.spikes[-_SPIKES_SHOWN:])
        rows.append(("spikes", f"{'most recently ' if result.spikes[_SPIKES_SHOWN:] else ''}at step {shown}"))
    return rows


def _step_time_shares(seconds: dict[str, float | None], *, alone: bool) -> str:
    known = {name: each for name, each in seconds.items() if each is not None}
    names = {} if alone or "communication" in known else {"compute": "compute and communication"}
    return ", ".join(f"{names.get(name, name)} {each / sum(known.values()):.1%}" for name, each in known.items())


def plan_rows(plan: Plan) -> Rows:
    """Returns the estimates for a run's header. A rehearsal gets none, since its miniature's size is of no interest."""
    if plan.config.rehearse:
        return []
    figures = record(plan)
    memory, speed = plan.memory, figures["speed"]
    capacity = f" of {memory.capacity_gib:,.1f}" if memory.capacity_gib else ""
    pace = f", {pace_of(speed)} per device, {time_span(speed['run_seconds'])} in all" if speed else ""
    rows = tuned_rows(plan.config) + before_the_run(plan)
    rows += [("estimate", f"{memory.total_gib:,.1f}{capacity} GiB per device{pace}"), *measurement_rows(figures)]
    rows += tuning_rows(tuning(plan))
    if runners_up := plan.layouts[1:3]:
        best = plan.layouts[0].relative_speed
        others = [
            f"{describe_layout(each.config.parallelism)} ({each.relative_speed / best:.0%})" for each in runners_up
        ]
        rows.append(("next best", f"{'; '.join(others)}, as a share of this layout's speed"))
    return rows


def tuning_rows(found: dict[str, Any] | None) -> Rows:
    return [("tune=true", f"would make the run an estimated {found['relative_speed'] - 1:.0%} faster")] if found else []


def measurement_rows(figures: dict[str, Any]) -> Rows:
    """Returns the row that says which of a plan's figures are based on `task=measure`, if any are."""
    if not (basis := figures["measurement"]):
        return []
    resting = [name for name, key in (("memory", "sets_memory"), ("compute time", "sets_speed")) if basis[key]]
    when = time.strftime("%Y-%m-%d", time.localtime(basis["time"]))
    if not basis["differs_in"]:
        found = f"{basis['peak_memory_gib']:,.2f} GiB and {basis['compute_seconds']:.3g} s of compute a step"
        use = f"; it gives the {' and '.join(resting)} here" if resting else ""
        return [("measured", f"this job's rank 0 on {when}: {found}{use}")]
    job = f"a job with another {', '.join(basis['differs_in'])}"
    return [("measured", f"{job}, on {when}; it scales the {' and '.join(resting)} here")] if resting else []


def outcome_rows(result: Result) -> Rows:
    """Returns the summary's rows that compare the run with its plan and with the nearest published run."""
    if result.rehearsal or not result.plan or result.peak_memory_gib is None:
        return []
    planned = result.plan | (result.plan.get("speed") or {})
    rows = [("planned", _beside_measured(planned, result))]
    return rows + published_rows(result.plan.get("nearest_published"), result)


def published_rows(run: dict[str, Any] | None, result: Result | None = None) -> Rows:
    """Returns the rows that show the nearest published run, and why its figures may differ from this run's."""
    if not run:
        return []
    differences = [f"{key}={each['theirs']} (here {each['ours']})" for key, each in run["differences"].items()]
    doubts = [run["note"], run["is_inferred"] and "some settings are inferred"]
    doubts += [f"{', '.join(run['unstated'])} not stated"] if run["unstated"] else []
    rows = {
        "published": f"{_beside_measured(run, result or Result())} per GPU",
        "source": run["source"],
        "its settings": ", ".join(differences) or "the same as this run's, as far as they are known",
        "caveat": "; ".join(filter(None, doubts)),
    }
    return [(label, text) for label, text in rows.items() if text]


def _beside_measured(figures: dict[str, Any], result: Result) -> str:
    """Formats estimated or published figures, each with the percentage by which this run's measurement differs."""

    def beside(text: str, figure: float, measured: float | None) -> str:
        if not measured:
            return text
        return f"{text} (this run: {abs(measured / figure - 1):.0%} {'less' if measured < figure else 'more'})"

    shown = []
    if memory := figures.get("peak_memory_gib"):
        shown.append(beside(f"{memory:,.2f} GiB", memory, result.peak_memory_gib))
    if speed := _rate(figures)[0]:
        shown.append(beside(pace_of(figures), speed, result.speed))
    if tflops := figures.get("tflops_per_device"):
        shown.append(f"{tflops:,.0f} TFLOP/s as its source counts them")
    return ", ".join(shown) or "out of memory"


def _rate(figures: dict[str, Any]) -> tuple[float, str]:
    unit = "samples" if "samples_per_second_per_device" in figures else "tokens"
    return figures.get(f"{unit}_per_second_per_device") or 0, unit


def pace_of(figures: dict[str, Any]) -> str:
    """Formats the speed per device in a plan's or a published run's figures, with its unit."""
    speed, unit = _rate(figures)
    return f"{readable_speed(speed)} {unit}/s"


def time_span(seconds: float) -> str:
    units = [("days", 86400), ("hours", 3600), ("minutes", 60)]
    name, length = next((unit for unit in units if seconds >= 2 * unit[1]), ("seconds", 1))
    return f"{seconds / length:,.1f} {name}"
