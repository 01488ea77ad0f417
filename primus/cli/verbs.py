"""The commands that act on a run that exists."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from primus.cli.arguments import PROGRAM, Parser
from primus.cli.output import DONE, Output, short_path
from primus.errors import Refusal
from primus.runs.folder import RunFolder

VERBS = {
    "resume": "go on from the newest checkpoint",
    "export": "write a Hugging Face model folder",
}


def run(arguments: Sequence[str]) -> int:
    verb = arguments[0]
    parser = Parser(f"{PROGRAM} {verb}", description=VERBS[verb].capitalize() + ".", allow_abbrev=False)
    parser.add_argument("dir", type=Path, help="the run's folder")
    if verb == "resume":
        parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="such as train.steps=2000 or nodes=2")
        return _resume(parser.parse_intermixed_args(arguments[1:]))
    parser.add_argument("--to", type=Path, required=True, help="a new folder")
    parser.add_argument("--step", type=int, help="the checkpoint to export (default: the newest)")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32", help="(default: float32)")
    parser.add_argument("--allow-inexact", action="store_true", help="even if transformers cannot express the model")
    return _export(parser.parse_args(arguments[1:]))


def _open(path: Path) -> RunFolder:
    folder = RunFolder(path.expanduser().absolute())
    if not folder.holds_run():
        raise Refusal(f"{path} is not a run's folder: it has no config.yaml and result.json. Look in outputs/.")
    return folder


def _resume(flags: argparse.Namespace) -> int:
    from primus.cli.single import carry_out
    from primus.config.compose import recompose
    from primus.plan.settle import settle

    request = recompose(_open(flags.dir).read_config(), flags.overrides)
    return carry_out(settle(request), Output(as_json=request.config.format == "json"))


def _export(flags: argparse.Namespace) -> int:
    from primus.dispatch.export import export

    output, to = Output(), flags.to.expanduser().absolute()
    step = export(
        _open(flags.dir),
        to,
        step=flags.step,
        dtype=flags.dtype,
        inexact=flags.allow_inexact,
        warn=output.warn,
    )
    output.say(f"Exported step {step} to {short_path(to)}")
    return DONE
