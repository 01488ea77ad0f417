"""`dry_run=true`: the layout, the environment and the exact commands."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from primus.backends import describe_backend
from primus.cli import diagnostics, show
from primus.config.convert import spell, to_tree
from primus.config.places import CODE_ROOT, worker_command
from primus.config.schema import RunConfig
from primus.config.secrets import is_secret
from primus.hardware.environment import rank_variables
from primus.jobs.claim import folder_for
from primus.jobs.run import is_queued
from primus.jobs.sweep import arrays
from primus.launchers.ranks import rank_invocation
from primus.launchers.slurm.script import script, uses_allocation
from primus.launchers.slurm.submit import next_submission, step_script
from primus.plan.resolve import Plan
from primus.terminal import Output


def dry_run(plan: Plan, output: Output, batch_script: str | None = None) -> dict[str, Any]:
    """`batch_script` is the array's, for a point of a sweep."""
    config, path = plan.config, folder_for(plan.config).path
    variables = rank_variables(config, os.environ)
    variables = {name: "(hidden)" if is_secret(name, value) else value for name, value in variables.items()}
    own_sections, own_keys = (diagnostics.dry_run_details if config.is_diagnostic else _backend_details)(plan)
    contained = _container_command(config, path)
    if is_queued(config):
        title, command = "Batch script", batch_script or script(config, next_submission(path))
    elif uses_allocation(config):
        title, command = "Command, in this allocation", step_script(config, next_submission(path))
    else:
        title = f"Command, once for each RANK from 0 to {config.world_size - 1 if config.needs_ranks else 0}"
        command = contained or shlex.join(worker_command("run", str(path)))
    sections = {
        **own_sections,
        "Environment": "\n".join(f"  {name}={shlex.quote(value)}" for name, value in variables.items()),
        title: command,
    }
    if contained and contained != command:
        sections["What each task starts, with its own RANK and Slurm's variables"] = contained
    show.header(plan, output)
    for heading, text in sections.items():
        output.say(f"\n{heading}", "bold")
        output.say(text)
    output.say("\nThis was a dry run: nothing was written or started.")
    if is_queued(config):
        output.say("It could not check that Slurm takes the job, or what the compute nodes have installed.")
    return {
        "config": to_tree(config),
        **own_keys,
        "environment": variables,
        "command": command,
        "container_command": contained,
        "notes": plan.notes,
    }


def _container_command(config: RunConfig, path: Path) -> str | None:
    if config.container.name == "none":
        return None
    code_root = next_submission(path) / "code" if config.launcher.name == "slurm" else CODE_ROOT
    return rank_invocation(config, path, 0, "ATTEMPT", code_root).shown


def _backend_details(plan: Plan) -> tuple[dict[str, str], dict[str, Any]]:
    options = describe_backend(plan.config).native_options(plan.config)
    listed = "\n".join(f"  {name}={spell(value)}" for name, value in options.items())
    return {f"{plan.config.backend.name} options": listed}, {"backend_options": options}


def array_scripts(root: Path, plans: Sequence[Plan]) -> dict[str | None, str]:
    """The script that each run of a sweep would be submitted with, by its folder."""
    groups = arrays([plan for plan in plans if is_queued(plan.config)])
    texts = [script(group[0].config, next_submission(root, skip), len(group)) for skip, group in enumerate(groups)]
    return {plan.config.run.dir: text for group, text in zip(groups, texts, strict=True) for plan in group}
