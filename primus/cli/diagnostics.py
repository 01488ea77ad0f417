"""The collectives benchmark and the preflight check, in words."""

import dataclasses
import os
import shlex
from typing import Any

from primus.backends.costs import ITEM_BYTES
from primus.config.schema import RunConfig
from primus.diagnostics import results
from primus.plan.layout import describe_layout
from primus.plan.resolve import Plan
from primus.runs.comparison import readable_bytes
from primus.runs.events import recorded_errors
from primus.runs.folder import RunFolder
from primus.runs.result import Result
from primus.tasks.collectives import rccl_commands
from primus.tasks.collectives.bandwidth import tensor_sizes
from primus.tasks.collectives.messages import messages_of
from primus.tasks.preflight.checks import broken_nodes, exclusion, some
from primus.terminal import PROGRAM, Output, aligned, short_path, show_table


def header(plan: Plan, output: Output) -> None:
    config, settings = plan.config, plan.config.collectives
    library = "gloo" if config.on_cpu else {"amd": "RCCL", "nvidia": "NCCL", None: "RCCL or NCCL"}[config.hw.vendor]
    rows = [("hardware", f"{config.nodes} x {config.gpus_per_node} {config.hw.name}, over {library}")]
    if config.container.name != "none":
        rows.append(("container", f"{config.container.name}, {config.container.image}"))
    if config.task == "collectives":
        if settings.sizes is None:
            rows.append(("model", f"{config.model.name} in {config.precision.name}, on {config.backend.name}"))
            rows.append(("layout", describe_layout(config.parallelism)))
        sizes = sorted(each.bytes for each in messages_of(config))
        span = " to ".join(dict.fromkeys(map(readable_bytes, (sizes[0], sizes[-1]))))
        rows.append(("messages", f"{len(sizes)} of {span}, each timed {settings.iterations} times"))
    output.say(config.run.name or "", "bold")
    output.rows(rows)
    for note in plan.notes:
        output.warn(note)


def dry_run_details(plan: Plan) -> tuple[dict[str, str], dict[str, Any]]:
    """The task's own sections of a dry run, by heading; and its own keys of the JSON document."""
    config = plan.config
    if config.task != "collectives":
        return {}, {}
    messages = [
        dataclasses.asdict(each)
        | {"bytes": each.bytes, **tensor_sizes(each.op, each.ranks, each.bytes, ITEM_BYTES[each.dtype])}
        for each in messages_of(config)
    ]
    table = results.table_of([results.message_cells(each) for each in messages], [])
    script, suite = "\n".join(rccl_commands.script(config, os.environ)), rccl_commands.suite(config)
    sections = {
        "Messages": "\n".join(f"  {line}" for line in aligned(table.rows, table.figures)),
        f"The same with {suite}, built with MPI=1{', on a machine with GPUs' * config.on_cpu}": script,
    }
    return sections, {"collectives": messages, "test_suite": suite, "test_script": script}


def show_diagnosis(document: dict[str, Any], output: Output) -> None:
    output.say()
    show_table(*results.table(document), output)
    output.say()
    output.rows(results.findings(document))


def summary(config: RunConfig, folder: RunFolder, result: Result, output: Output) -> None:
    document, place = result.diagnostics, short_path(folder.path)
    if document:
        show_diagnosis(document, output)
    output.rows([("folder", place)])
    if result.status == "completed" and config.task == "collectives":
        output.rows([("to plot it", f"{PROGRAM} report {shlex.quote(place)}")])
    if result.status != "failed":
        reason = f": {result.reason}" if result.reason else ""
        output.say(f"{result.status.capitalize()}, task={config.task}{reason}", "bold" if reason else "bold green")
        return

    errors = recorded_errors(folder, result.attempt or "")
    if errors and errors[0].traceback:
        output.error(errors[0].traceback.rstrip())
    is_the_verdict = result.reason == document.get("explanation")
    output.error(f"Failed, task={config.task}" + f": {result.reason}" * (not is_the_verdict))
    if config.task == "preflight" and (broken := broken_nodes(config, document, errors)):
        exclude = exclusion(config, sorted({*broken, *document.get("bad_nodes", [])}))
        output.error(f"The trouble began on {some(broken)}." + f" Run it again with {exclude}" * bool(exclude))
