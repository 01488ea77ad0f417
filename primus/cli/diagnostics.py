"""The collectives benchmark and the preflight check, in words."""

from typing import Any

from primus.cli.output import Output
from primus.config.schema import RunConfig
from primus.plan.settle import Plan
from primus.runs.folder import RunFolder
from primus.runs.result import Result


def header(plan: Plan, output: Output) -> None:
    raise NotImplementedError


def dry_run_details(plan: Plan) -> tuple[dict[str, str], dict[str, Any]]:
    """The task's own sections of a dry run, by heading; and its own keys of the JSON document."""
    raise NotImplementedError


def summary(config: RunConfig, folder: RunFolder, result: Result, output: Output) -> None:
    raise NotImplementedError
