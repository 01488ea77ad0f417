"""The command that composes runs from overrides, and shows or starts them."""

import sys
import textwrap
from collections.abc import Sequence

from primus import api
from primus.cli.single import carry_out
from primus.cli.sweep import carry_out_sweep
from primus.cli.verbs import VERBS, Parser
from primus.config.files import sweep_files, sweep_name
from primus.config.groups import GROUPS, Catalog
from primus.runs.folder import config_yaml
from primus.terminal import DONE, PROGRAM, Output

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


def run(arguments: Sequence[str]) -> int:
    parser = Parser(PROGRAM, add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("-c", "--cfg", choices=["job"])
    parser.add_argument("--resolve", action="store_true")  # Hydra's flag; the config is always resolved
    parser.add_argument("-cd", "--config-dir", action="append", default=[])
    flags = parser.parse_intermixed_args(arguments)
    if flags.help:
        print(help_text(Catalog.with_dirs(flags.config_dir)))
        return DONE
    if flags.multirun:
        requests = api.compose_sweep(flags.overrides, config_dirs=flags.config_dir)
    else:
        requests = [api.compose(flags.overrides, config_dirs=flags.config_dir)]
    if flags.cfg:
        takes_any = "utf" in (sys.stdout.encoding or "utf-8").lower()
        print("---\n".join(config_yaml(request.config, escaped=not takes_any) for request in requests), end="")
        return DONE
    output = Output(as_json=requests[0].config.format == "json")
    if flags.multirun:
        return carry_out_sweep(api.check_sweep(requests, sweep_name(flags.overrides)), output)
    return carry_out(api.check(requests[0]), output)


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
