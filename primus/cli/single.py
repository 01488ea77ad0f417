"""Carries out one settled run: shows it, prepares its data, or starts it and sees it to its end."""

import dataclasses
import shlex
from typing import Any

from primus.cli import plan_view, show
from primus.cli.dry_run import dry_run
from primus.cli.follow import follow
from primus.cli.rehearse import rehearse
from primus.cli.tokenise import tokenise
from primus.config.schema import RunConfig
from primus.jobs.claim import folder_for, is_done
from primus.jobs.run import is_queued, start
from primus.jobs.status import observe
from primus.plan.continuation import require_same_as_finished
from primus.plan.resolve import Plan
from primus.runs.result import Result, mend_result
from primus.terminal import DONE, FAILED, PROGRAM, Output, short_path


def makes_no_folder(config: RunConfig) -> bool:
    """Whether the command only answers, or works here, without a run's folder of its own."""
    return config.dry_run or config.task == "plan" or config.rehearse or _only_tokenises(config)


def _only_tokenises(config: RunConfig) -> bool:
    return config.task == "preprocess" and not config.needs_ranks and config.uses_this_python


def carry_out(plan: Plan, output: Output) -> int:
    document, succeeded = outcome(plan, output)
    output.document(document)
    return DONE if succeeded else FAILED


def outcome(plan: Plan, output: Output) -> tuple[Any, bool]:
    """The `format=json` document, and whether all went well."""
    config = plan.config
    if config.task == "plan":
        return plan_view.show_plan(plan, output), True
    if config.dry_run:
        return dry_run(plan, output), True
    if _only_tokenises(config):
        return tokenise(config, output), True
    result = rehearse(plan, output, lambda each: run(each, output)) if config.rehearse else run(plan, output)
    return dataclasses.asdict(result), result.status in ("completed", "submitted", "running")


def prepare_text(config: RunConfig, output: Output) -> None:
    """Broken text, or other text than a checkpoint was trained on, is refused before the folder is touched."""
    if tokenise(config, output):
        from primus.plan.trained_inputs import require_trained_inputs

        require_trained_inputs(config)


def run(plan: Plan, output: Output) -> Result:
    config = plan.config
    if is_done(config):
        require_same_as_finished(config)
        folder = folder_for(config)
        result = mend_result(folder)
        output.say("This run is already complete. Raise train.steps to extend it.")
        show.summary(config, folder, result, output)
        return result

    show.header(plan, output)
    if config.uses_this_python:
        prepare_text(config, output)
    job = start(plan)
    place = short_path(job.folder.path)
    output.rows([("folder", place)])
    if is_queued(config):
        (seen,) = observe([job.folder])
        output.say(f"Submitted as job {seen.result.job_id}. Follow it: {PROGRAM} logs -f {shlex.quote(place)}")
        if not config.launcher.wait:
            return seen.result
    result = follow(job, config, output)
    show.summary(config, job.folder, result, output)
    return result
