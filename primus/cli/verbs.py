"""The commands that act on runs that exist, and their flags."""

import argparse
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from primus.errors import Refusal
from primus.runs.folder import RunFolder
from primus.runs.sweep import runs_in
from primus.terminal import PROGRAM

VERBS = {
    "status": "how runs stand; with no folder, the recent ones in outputs/",
    "logs": "print a rank's log",
    "cancel": "save and stop, and do not requeue",
    "resume": "go on from the newest checkpoint",
    "report": "compare runs, and write summary.csv and report.html; or read an rccl-tests log",
    "export": "write a Hugging Face model, a diffusers pipeline or a LoRA",
}


def run(arguments: Sequence[str]) -> int:
    verb = arguments[0]
    flags = _parser(verb).parse_intermixed_args(arguments[1:])
    # Each imports what it alone needs: matplotlib takes a second, and Hydra a third of one.
    module = {"report": "report", "resume": "resume", "export": "resume"}.get(verb, "status")
    return getattr(import_module(f"primus.cli.{module}"), verb)(flags)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Refusal(f"{message}. See `{self.prog} --help`.")


def _parser(verb: str) -> Parser:
    parser = Parser(f"{PROGRAM} {verb}", description=VERBS[verb], allow_abbrev=False)
    add = parser.add_argument
    what = "the folder of a run or a sweep" + (
        ", or the saved output of rccl-tests or nccl-tests" if verb == "report" else ""
    )
    add("dir", type=Path, nargs="?" if verb == "status" else None, help=what)
    match verb:
        case "status":
            add("--json", action="store_true", help="print one JSON list")
        case "report":
            add("--json", action="store_true", help="print one JSON document")
            add = parser.add_argument_group("for a log").add_argument
            add("--to", type=Path, help="the folder to write in (default: a new one under outputs/)")
            add("--hw", help="whose reference to judge by (default: the GPU that the log names)")
            add("--op", help="the operation, where the log does not show it")
            add("--ranks", type=int, help="the ranks of one group, likewise")
        case "logs":
            add("-f", "--follow", action="store_true", help="keep printing until the run ends")
            add("--rank", type=int, default=0, help="(default: 0)")
        case "cancel":
            add("--now", action="store_true", help="end the ranks at once, without saving")
        case "resume":
            add("overrides", nargs="*", default=[], metavar="KEY=VALUE", help="such as train.steps=2000 or nodes=2")
        case "export":
            add("--to", type=Path, required=True, help="a new folder")
            add("--step", type=int, help="the checkpoint to export (default: the newest)")
            add("--dtype", choices=["float32", "bfloat16"], default="float32", help="(default: float32)")
            add("--allow-inexact", action="store_true", help="even if transformers cannot express the model")
            add("--merge", action="store_true", help="add a LoRA into the weights, and write the whole pipeline")
            add("--original-keys", action="store_true", help="name the weights as Wan's own code and ComfyUI do")
    return parser


def find_runs(path: Path) -> list[RunFolder]:
    if folders := runs_in(path.expanduser().absolute()):
        return folders
    raise Refusal(f"{path} is not a run's folder or a sweep's. `{PROGRAM} status` lists the recent ones.")
