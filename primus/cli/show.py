"""A run in words: what it is, and how it ended."""

import shlex

from primus.cli import plan_view
from primus.cli.output import Output, short_path
from primus.config.convert import spell
from primus.config.schema import RunConfig
from primus.plan.counts import parameters
from primus.plan.layout import describe_layout
from primus.plan.settle import Plan
from primus.runs.checkpoints import saved_steps
from primus.runs.events import recorded_errors
from primus.runs.folder import RunFolder
from primus.runs.result import Result


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}"


def header(plan: Plan, output: Output) -> None:
    config, train = plan.config, plan.config.train
    precision = config.precision.name + (" (emulated)" if config.on_cpu and config.precision.scaling else "")
    settings = [f"{train.activation_checkpoint} checkpointing".replace("none", "no"), f"{train.loss} loss"]
    settings += ["compiled"] * bool(train.compile) + ["routing forced even"] * train.even_routing
    output.say(config.run.name or "", "bold")
    rows = {
        "model": f"{config.model.name}, {parameters(config.model):,} parameters, on {config.backend.name}",
        "hardware": f"{config.nodes} x {config.gpus_per_node} {config.hw.name}, {precision}",
        "layout": describe_layout(config.parallelism),
        "batch": f"{config.global_batch_size} x {train.seq_len} tokens (local {train.local_batch_size} x "
        f"accumulation {train.grad_accum} x {config.parallelism.dp} data-parallel)",
        "training": f"{train.steps:,} steps, peak lr {config.optimizer.lr:g}, {', '.join(settings)}",
        "data": " ".join([config.data.name, spell(config.data.path or "")]).strip(),
        "weights": config.checkpoint.init_from,
        "recipe": config.recipe,
    }
    output.rows((label, value) for label, value in rows.items() if value)
    output.rows(plan_view.plan_rows(plan))
    for note in plan.notes:
        output.warn(note)


def summary(config: RunConfig, folder: RunFolder, result: Result, output: Output) -> None:
    progress = f"{result.steps_done:,} of {result.steps:,} steps"
    if result.status == "failed":
        errors = recorded_errors(folder, result.attempt or "")
        if errors and errors[0].traceback:
            output.error(errors[0].traceback.rstrip())
        output.error(f"Failed after {progress}: {result.reason}")
    else:
        reason = f": {result.reason}" if result.reason else ""
        output.say(f"{result.marked_status.capitalize()}, {progress}{reason}", "bold green" if not reason else "bold")
    output.rows([*_figures(config, result), *plan_view.outcome_rows(result)])
    output.rows([("folder", short_path(folder.path))])
    if result.status != "completed" and (steps := saved_steps(folder)):
        output.rows([("to go on", f"resume {shlex.quote(short_path(folder.path))}  (from step {steps[-1]})")])


def _figures(config: RunConfig, result: Result) -> list[tuple[str, str]]:
    rows = []
    if result.final_loss is not None:
        rows.append(("loss", f"{result.first_loss:.4f} -> {result.final_loss:.4f}"))
    if result.eval_loss is not None:
        rows.append(("held out", f"loss {result.eval_loss:.4f}, perplexity {result.eval_perplexity:,.2f}"))
    if spread := result.tokens_per_second_per_device_spread:
        speed = f"{result.tokens_per_second_per_device:,.0f} tokens/s per device"
        quartiles = f"median of {spread['steps']} steps; quartiles {spread['p25']:,.0f} to {spread['p75']:,.0f}"
        rows.append(("speed", f"{speed} ({quartiles})"))
        mfu = f", MFU {result.mfu:.1%} of the BF16 peak" if result.mfu else ""
        rows.append(("compute", f"{result.tflops_per_device:.4g} TFLOP/s per device{mfu}"))
    if result.peak_memory_gib is not None:
        kind = "resident" if config.on_cpu else "reserved"
        rows.append(("memory", f"{result.peak_memory_gib:.2f} GiB peak {kind}, on the fullest rank"))
    return rows
