"""The `mad discover|build|run` command, with madengine's flags and exit statuses."""

import argparse
import contextlib
import json
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from primus.cli import mad_run
from primus.cli.arguments import Parser
from primus.cli.mad_build import build
from primus.config.groups import Catalog
from primus.config.overrides import Override, expand
from primus.errors import Refusal, counted, did_you_mean
from primus.launchers.containers.engines import EngineUnavailable
from primus.mad.context import read_context, secret_variables
from primus.mad.image import BuildFailure, read_manifest
from primus.mad.recipes import Recipe, all_recipes, entries_for, select
from primus.terminal import PROGRAM, Output

SUCCESS, FAILURE, BUILD_FAILED, RUN_FAILED, BAD_ARGUMENTS = range(5)
_VERBS = {
    "discover": "list the recipes, each with the overrides that run it",
    "build": "build the image that the recipes run in, and write the manifest",
    "run": "run each recipe in the image, and append its figures to perf.csv",
}
_STATUSES = "Exit status: 0 done, 1 another error, 2 the build failed, 3 a run failed, 4 bad arguments."


def run(arguments: Sequence[str]) -> int:
    try:
        return _carry_out(arguments)
    except EngineUnavailable as unavailable:
        Output().error(str(unavailable))
        return FAILURE
    except Refusal as refusal:
        Output().error(f"Refused: {refusal}")
        return BAD_ARGUMENTS
    except BuildFailure as failure:
        Output().error(str(failure))
        return BUILD_FAILED


def _carry_out(arguments: Sequence[str]) -> int:
    verb = arguments[0] if arguments else ""
    if verb in ("-h", "--help"):
        verbs = "\n".join(f"  {name:<10}{meaning}" for name, meaning in _VERBS.items())
        print(f"Usage: {PROGRAM} mad VERB --tags TAG ... [KEY=VALUE ...] [--help]\n\n{verbs}\n\n{_STATUSES}")
        return SUCCESS
    if verb not in _VERBS:
        raise Refusal(
            f"mad takes discover, build or run first.{did_you_mean(verb, _VERBS)} See `{PROGRAM} mad --help`."
        )
    flags, words = _parse(verb, arguments[1:])
    catalog = Catalog.with_dirs(flags.config_dir)
    typed = [word for word in (*flags.tags, *words) if "=" in word or word.startswith("~")]
    tags = [word for word in (*flags.tags, *words) if word not in typed]
    if verb == "discover":
        if typed:
            raise Refusal("discover takes no overrides. Give them to `mad build` or `mad run`.")
        _discover(select(all_recipes(catalog), tags or ["all"]), as_json=flags.json)
        return SUCCESS

    manifest = read_manifest(flags.manifest_file) if verb == "run" and flags.manifest_file else None
    stored = manifest.context if manifest else {}
    # This comes before any message quotes the other words: a context typed without quotes is split into those words,
    # and may hold a secret.
    context = read_context(flags.additional_context, flags.additional_context_file, stored)
    if verb == "run" and not (tags or manifest):
        raise Refusal("run needs --tags or --manifest-file. `mad discover` lists the recipes.")
    recipes = select(all_recipes(catalog), tags or (manifest.names if manifest else ["all"]))
    (overrides,) = expand([*typed, "dry_run=true"] if flags.dry_run else typed, catalog, multirun=False)
    saved = [Override(key, value) for key, value in manifest.settings.items()] if manifest else []
    entries = entries_for(recipes, context, overrides, catalog, saved)
    output = Output(as_json=entries[0].config.format == "json")
    if context.unused:
        output.say(
            f"Primus has no use for the context's {', '.join(context.unused)}: see docs/reference/madengine.md.", "dim"
        )
    if verb == "build":
        build(entries, context, flags, output)
        return SUCCESS
    with _exported(secret_variables(context, os.environ)):
        outcome = mad_run.run_all(entries, context, manifest, flags, output)
    return {"succeeded": SUCCESS, "failed": RUN_FAILED, "interrupted": FAILURE}[outcome]


def _discover(recipes: Mapping[str, Recipe], *, as_json: bool) -> None:
    if as_json:
        listed = [
            {"name": name, "names": each.names, "tags": each.tags, "overrides": list(map(str, each.overrides))}
            for name, each in recipes.items()
        ]
        print(json.dumps(listed, indent=2))
        return
    output = Output()
    for name, recipe in recipes.items():
        output.say(name + "".join(f"  (also {other})" for other in recipe.names if other != name), "bold")
        output.say(f"  {PROGRAM} {shlex.join(map(str, recipe.overrides))}")
    output.say(f"\n{counted(len(recipes), 'recipe')}. Select by name, backend, GPU, model or precision.")


def _parse(verb: str, arguments: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = Parser(f"{PROGRAM} mad {verb}", description=_VERBS[verb], epilog=_STATUSES, allow_abbrev=False)
    add = parser.add_argument
    add(
        "-t", "--tags", nargs="+", action="extend", default=[], help="recipe names or tags: `A B` is either, `A+B` both"
    )
    add("--config-dir", action="append", default=[], metavar="DIR", help="look for recipes and options here too")
    add("-v", "--verbose", action="store_true", help="print the engine's build commands")
    if verb == "discover":
        add("--json", action="store_true", help="print one JSON list")
    else:
        parser.description = f"{_VERBS[verb]}. Overrides may follow, such as container=podman or train.steps=20."
        add("-c", "--additional-context", metavar="JSON", help="madengine's settings; see docs/reference/madengine.md")
        add("-f", "--additional-context-file", type=Path, metavar="FILE", help="a file with those settings")
        add("-l", "--live-output", action="store_true", help="print the build's and rank 0's output as it comes")
        add("-r", "--registry", help="a registry to push the image to, for a cluster's nodes to pull")
        add("--clean-docker-cache", action="store_true", help="build every layer again")
        add("--dry-run", action="store_true", help="show the commands; write and start nothing")
        names = ["-m", "--manifest-output"] if verb == "build" else ["--manifest-output"]
        add(
            *names,
            type=Path,
            default=Path("build_manifest.json"),
            metavar="FILE",
            help="the manifest to write (default: %(default)s)",
        )
    if verb == "run":
        add("-m", "--manifest-file", type=Path, metavar="FILE", help="use what `mad build` wrote; build nothing")
        add(
            "-o",
            "--output",
            type=Path,
            default=Path("perf.csv"),
            metavar="FILE",
            help="the table to append to (default: %(default)s)",
        )
        add(
            "--timeout",
            type=int,
            default=0,
            metavar="SECONDS",
            help="each recipe's time limit (default, 0 or -1: none)",
        )
    flags, words = parser.parse_known_args(arguments)
    # argparse would quote the value too, which may be a context with a token in it.
    if flag := next((word.partition("=")[0] for word in words if word.startswith("-")), None):
        known = [name for action in parser._actions for name in action.option_strings]
        raise Refusal(f"mad {verb} has no flag {flag}.{did_you_mean(flag, known)} See `{parser.prog} --help`.")
    if verb == "run" and flags.timeout < -1:
        raise Refusal(f"--timeout {flags.timeout} is not a time. Give seconds, or 0 for no limit.")
    return flags, words


@contextlib.contextmanager
def _exported(variables: Mapping[str, str]) -> Iterator[None]:
    """Sets environment variables for a while, so that secrets reach the ranks without a config, script or command."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)
