"""Shows what a run would start, for `dry_run=true`."""

import os
import shlex
from typing import Any

from primus.config.convert import to_tree
from primus.config.secrets import is_secret
from primus.hardware.environment import rank_variables
from primus.jobs.claim import folder_for
from primus.launchers.ranks import container_command
from primus.plan.estimate import Plan
from primus.plugins import launcher_of, task_of
from primus.terminal import Output


def show_dry_run(plan: Plan, output: Output, array_command: tuple[str, str] | None) -> dict[str, Any]:
    """Shows the layout, the environment and the exact commands, and returns them as the `format=json` document."""
    config, path = plan.config, folder_for(plan.config).path
    task, launcher = task_of(config), launcher_of(config)
    variables = rank_variables(config, os.environ)
    variables = {name: "(hidden)" if is_secret(name, value) else value for name, value in variables.items()}
    task_sections, task_keys = task.dry_run_details(config)
    title, command = array_command or launcher.command(config, path)
    contained = container_command(config, path, launcher.code_root(path))
    if contained and config.runs_here:
        command = contained
    sections = {
        **task_sections,
        "Environment": "\n".join(f"  {name}={shlex.quote(value)}" for name, value in variables.items()),
        title: command,
    }
    if contained and contained != command:
        sections[f"What each task starts, with its own RANK and {launcher.title}'s variables"] = contained
    task.header(plan, output)
    for heading, text in sections.items():
        output.say(f"\n{heading}", "bold")
        output.say(text)
    output.say("\nThis was a dry run: nothing was written or started.")
    if launcher.queues(config):
        output.say(f"It could not check that {launcher.title} takes the job, or what the compute nodes have installed.")
    return {
        "config": to_tree(config),
        **task_keys,
        "environment": variables,
        "command": command,
        "container_command": contained,
        "notes": plan.notes,
    }
