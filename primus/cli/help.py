"""`--help`: the groups and options that are really there, and examples."""

import textwrap

from primus.cli.arguments import PROGRAM
from primus.cli.verbs import VERBS
from primus.config.groups import GROUPS, Catalog
from primus.config.sweeps import sweep_files

_EXAMPLES = {
    "": "a tiny Llama on whatever is here",
    "data=text data.path=book.txt train.steps=300": "the same on your own text",
    "model=llama3_70b hw=mi355x precision=fp8": "AMD's tuned recipe",
    "model=llama3_70b hw=mi355x precision=fp8 dry_run=true": "show it; start nothing",
    "model=llama3_70b hw=mi355x precision=fp8 task=plan": "will it fit, and how fast will it be?",
    "model=llama3_70b hw=mi355x precision=fp8 rehearse=true": "try it in miniature on the CPU",
    "model=llama3_70b hw=mi355x precision=fp8 launcher=slurm nodes=4": "submit it",
    "model=llama3_8b hw=mi300x container=docker": "in the image that `mad build` made",
    "-m model=llama3_8b,llama3_70b precision=bf16,fp8 hw=mi300x launcher=slurm": "a sweep of four runs",
    "model=deepseek_v3_tiny hw=cpu gpus_per_node=2": "expert parallelism on two processes",
}
_FLAGS = {
    "-m": "sweep over values with commas, or sweep=NAME",
    "--cfg job": "print the composed config, with every key",
    "--config-dir DIR": "look for options in DIR first",
    "format=json": "stdout is one JSON document",
    "+env.NAME=value": "a variable for the ranks",
    "+backend.overrides.PATH=value": "one of the backend's own options",
    "recipe=none": "leave the tuned settings out",
}


def help_text(catalog: Catalog) -> str:
    groups = [
        textwrap.fill(
            ", ".join(catalog.options(group)),
            100,
            initial_indent=f"  {group:<13}",
            subsequent_indent=" " * 15,
        )
        for group in GROUPS
    ]
    return "\n".join(
        [
            "Primus composes a training run from config groups, checks it, and starts it.",
            f"\nUsage: {PROGRAM} [GROUP=OPTION ...] [KEY=VALUE ...]\n       {PROGRAM} VERB DIR [--help]",
            f"       {PROGRAM} mad discover|build|run --tags TAG   (madengine's verbs; see mad --help)",
            "\nGroups (hw is detected; precision, parallelism and backend follow it and the model):",
            *groups,
            f"\nSweeps (-m sweep=NAME): {', '.join(sweep_files(catalog))}",
            "\nAlso:",
            *(f"  {flag:<31}{meaning}" for flag, meaning in _FLAGS.items()),
            "\nVerbs, for a run that exists:",
            *(f"  {verb:<13}{meaning}" for verb, meaning in VERBS.items()),
            "\nExamples:",
            *(f"  # {meaning}\n  {PROGRAM} {example}".rstrip() for example, meaning in _EXAMPLES.items()),
            "\nExit status: 0 done, 1 failed or stopped, 2 refused before anything started.",
        ]
    )
