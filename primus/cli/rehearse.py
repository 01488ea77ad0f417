"""Carries out a rehearsal: half of its steps, a save, and the other half in new processes from that save."""

import dataclasses
from collections.abc import Callable

from primus.config.convert import updated
from primus.plan.rehearsal import SAVE_AT
from primus.plan.resolve import Plan
from primus.runs.result import Result
from primus.terminal import Output


def rehearse(plan: Plan, output: Output, train: Callable[[Plan], Result]) -> Result:
    """`train` runs one plan to its end, and shows it."""
    saved = train(dataclasses.replace(plan, config=updated(plan.config, {"train.steps": SAVE_AT})))
    if saved.status != "completed":
        return saved
    output.say(f"\nThe rehearsal now starts again, from its checkpoint of step {SAVE_AT}.\n", "bold")
    result = train(dataclasses.replace(plan, config=updated(plan.config, {"run.dir": saved.run_dir}), notes=()))
    if result.status == "completed":
        output.say(
            "\nThe rehearsal trained, saved and resumed. Leave out rehearse=true for the real run.", "bold green"
        )
    return result
