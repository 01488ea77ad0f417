"""Shows a config without checking or starting it: `--help`, `--cfg` and `--info`."""

import sys
import textwrap
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import yaml

import primus
from primus.cli.verbs import VERBS
from primus.config import keys
from primus.config.convert import format_value, to_flat, to_tree
from primus.config.groups import EXPERIMENT, GROUPS, Catalog
from primus.config.places import short_path
from primus.config.schema import Config, Request
from primus.config.sweeps import sweep_files
from primus.errors import Refusal, did_you_mean
from primus.plugins import installed
from primus.runs.folder import config_yaml
from primus.terminal import PROGRAM, Output

TOPICS = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")
_EXAMPLES = {
    "": "Train a tiny Llama on this machine's GPUs, or on its CPU",
    "data=text data.path=book.txt train.steps=300": "Train it on your own text",
    "model=llama3_70b hw=mi355x precision=fp8": "Train from AMD's recipe, tuned for speed",
    "model=llama3_70b hw=mi355x precision=fp8 dry_run=true": "Show what would be started, and start nothing",
    "model=llama3_70b hw=mi355x precision=fp8 task=plan": "Estimate whether it fits, and how fast it will be",
    "model=llama3_70b hw=mi355x precision=fp8 nodes=16 task=measure": "Measure its memory and compute time on one GPU",
    "model=llama3_70b hw=mi355x precision=fp8 rehearse=true": "Try a miniature of it on the CPU",
    "model=llama3_70b hw=mi355x precision=fp8 launcher=slurm nodes=4": "Submit it to Slurm",
    "model=llama3_8b hw=mi300x container=docker": "Train in the image that `mad build` made",
    "-m model=llama3_8b,llama3_70b precision=bf16,fp8 hw=mi300x launcher=slurm": "Submit a sweep of four runs",
    "+experiment=tiny_moe": "Take the settings from an experiment file",
    "-m search=optuna 'optimizer.lr=tag(log, interval(1e-4, 1e-2))'": "Search for the best learning rate",
    "model=deepseek_v3_tiny hw=cpu gpus_per_node=2": "Try expert parallelism on two CPU processes",
}
_FLAGS = {
    "-m": "run a sweep: over values with commas, or over sweep=NAME",
    "--cfg job [-p SECTION]": "print the composed config, or one section of it",
    "--info [TOPIC]": "show which files and overrides the config comes from",
    "--config-dir DIR": "look for options and experiments in DIR first",
    "--config-name NAME": "start from the settings in DIR/NAME.yaml",
    "-sc install=bash": "print the script for shell completion, to eval; also zsh and fish",
    "format=json": "print one JSON document on stdout, and all else on stderr",
    "+env.NAME=value": "set an environment variable for the ranks",
    "+backend.overrides.PATH=value": "set one of the backend's own options",
    "tune=false": "run the recipe as it is written, without tuning it for speed",
    "recipe=none": "leave out the recipe for the model, GPU and precision",
}


def help_text(catalog: Catalog) -> str:
    wrap = partial(textwrap.fill, width=100, subsequent_indent=" " * 15)
    groups = [wrap(", ".join(catalog.options(group)), initial_indent=f"  {group:<13}") for group in GROUPS]
    return "\n".join(
        [
            "Primus composes a training run from config groups, checks it, and starts it.",
            f"\nUsage: {PROGRAM} [GROUP=OPTION ...] [KEY=VALUE ...]\n       {PROGRAM} VERB DIR [--help]",
            f"       {PROGRAM} mad discover|build|run --tags TAG   (madengine's verbs; see mad --help)",
            "\nGroups and their options. model also takes a Hugging Face ORG/NAME, or a folder. By default hw is",
            "detected, and precision, parallelism and backend follow from hw and the model.",
            *groups,
            f"\nExperiments (+experiment=NAME): {', '.join(catalog.options(EXPERIMENT))}",
            f"Sweeps (-m sweep=NAME): {', '.join(sweep_files(catalog))}",
            "\nFlags and common keys:",
            *(f"  {flag:<31}{meaning}" for flag, meaning in _FLAGS.items()),
            "\nVerbs:",
            *(f"  {verb:<13}{meaning}" for verb, meaning in VERBS.items()),
            "\nExamples:",
            *(f"  # {meaning}\n  {PROGRAM} {example}".rstrip() for example, meaning in _EXAMPLES.items()),
            "\nExit status: 0 done, 1 failed or stopped, 2 refused before anything started.",
            "The manual starts at docs/README.md. docs/reference/config.md explains every key, and",
            "docs/troubleshooting.md starts from symptoms.",
        ]
    )


def config_text(config: Config, package: str | None) -> str:
    """Returns the config as YAML. With `package`, it returns only that section or key, as Hydra prints it."""
    is_unicode = "utf" in (sys.stdout.encoding or "utf-8").lower()
    if package in (None, "", "_global_"):
        return config_yaml(config, escaped=not is_unicode)
    node = to_tree(config)
    for name in keys.path_of(package):
        if package in keys.key_types() and keys.is_section(package) and name not in node:
            return f"# @package {package}\n{{}}\n"
        if not isinstance(node, dict) or name not in node:
            known = [*(flat := keys.flatten(to_tree(config))), *(key.partition(".")[0] for key in flat)]
            raise Refusal(f"-p {package} is not a section or key of this run.{did_you_mean(package, known)}")
        node = node[name]
    text = yaml.safe_dump(node, sort_keys=False, allow_unicode=is_unicode).removesuffix("...\n")
    return f"# @package {package}\n{text}" if isinstance(node, dict) else text


def show_info(topic: str, request: Request, catalog: Catalog, output: Output) -> None:
    def table(title: str, rows: Sequence[Sequence[str]]) -> None:
        output.say(title, "bold")
        output.table([["", *row] for row in rows], [""] * (len(rows) - 1), range(0))
        output.say()

    if topic in ("all", "plugins"):
        found = [[kind, name, entry.value] for (kind, name), entry in installed().items()]
        table(f"Plug-ins of Primus {primus.__version__}", [["kind", "name", "code"], *found] if found else [["none"]])
    if topic in ("all", "searchpath", "config"):
        table("Config search path, first match first", [["folder"], *([str(each)] for each in catalog.dirs)])
    if topic in ("all", "defaults", "defaults-tree", "config"):
        files = [[short_path(path), package or "_global_"] for package, path in catalog.defaults_list(request.choices)]
        table("Defaults list, weakest first", [["file", "package"], *files])
        if request.origins:
            flat = to_flat(request.config)
            rows = [
                [
                    key,
                    format_value(flat.get(f"{key}.name", flat.get(key))),
                    short_path(Path(file)) if file else "command line",
                ]
                for key, file in request.origins.items()
            ]
            table("Overrides, which beat those files", [["key", "value", "set by"], *rows])
    if topic in ("all", "config"):
        output.say("Config", "bold")
        output.say(config_text(request.config, None).rstrip())
