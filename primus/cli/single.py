"""Carries out one settled run: shows it, prepares its data, or starts it and sees it to its end."""

import dataclasses

from primus.cli import show
from primus.cli.follow import follow, tokenise
from primus.cli.output import DONE, FAILED, Output, short_path
from primus.dispatch.local import LocalJob
from primus.dispatch.record import claim_folder, folder_for, is_done
from primus.plan.settle import Plan
from primus.runs.result import read_result


def carry_out(plan: Plan, output: Output) -> int:
    config = plan.config
    if config.dry_run:
        output.document(show.dry_run(plan, output))
        return DONE
    if config.task == "preprocess":
        output.document(tokenise(config, output))
        return DONE

    if is_done(config):
        folder = folder_for(config)
        result = read_result(folder)
        output.say("This run is already complete. Raise train.steps to extend it.")
    else:
        show.header(plan, output)
        tokenise(config, output)
        folder, lock = claim_folder(plan)
        output.rows([("folder", short_path(folder.path))])
        result = follow(LocalJob(config, folder, lock), config, output)
    show.summary(config, folder, result, output)
    output.document(dataclasses.asdict(result))
    return DONE if result.status == "completed" else FAILED
