"""The verbs, such as `status` and `resume`, with their flags and their help."""

import argparse
import contextlib
from pathlib import Path
from typing import get_args

from primus.cli.arguments import Parser
from primus.terminal import PROGRAM
from primus.weights import ExportDtype

VERBS = {
    "status": "show each run's status; with no folder, those of the recent runs in outputs/",
    "logs": "print the log of one of a run's ranks",
    "cancel": "make a run or a sweep save and stop, without being requeued",
    "resume": "continue a run, a sweep or a search from its newest checkpoints",
    "branch": "start a new run from a run's checkpoint, with its optimizer state and its place in the data",
    "report": "compare runs with each other or with a baseline, in report.html; or read an rccl-tests log",
    "export": "write a run's checkpoint as a Hugging Face model, a diffusers pipeline or a LoRA adapter",
    "import": "turn a TorchTitan TOML file, or a YAML file of AMD's Primus, into an experiment",
    "cache": "show the caches' sizes, and remove what no run uses",
}


def verb_parser(verb: str) -> Parser:
    parser = Parser(f"{PROGRAM} {verb}", description=VERBS[verb], allow_abbrev=False)
    add = parser.add_argument
    if verb == "report":
        add("dirs", type=Path, nargs="+", metavar="dir", help="folders of runs or sweeps, or one rccl-tests log")
    elif verb not in ("import", "cache"):
        what = "the folder of a run" + (", or of its checkpoint" if verb in ("branch", "export") else " or a sweep")
        add("dir", type=Path, nargs="?" if verb == "status" else None, help=what)
    match verb:
        case "status":
            add("--json", action="store_true", help="print the runs' results as one JSON list")
        case "report":
            _add_report_flags(parser)
        case "logs":
            add("-f", "--follow", action="store_true", help="keep printing until the run ends")
            add("--rank", type=int, default=0, help="the rank whose log to print (default: 0)")
        case "cancel":
            add("--now", action="store_true", help="end the ranks at once, without saving")
        case "resume":
            add("overrides", nargs="*", default=[], metavar="KEY=VALUE", help="keys to change, such as nodes=2")
        case "branch":
            add("overrides", nargs="*", default=[], metavar="KEY=VALUE", help="keys to change, such as train.steps=900")
            add("--step", type=_step, help="the step to start from: a number, or best (default: the newest)")
            add("--to", type=Path, help="the new run's folder (default: a new folder under outputs/)")
        case "export":
            _add_export_flags(parser)
        case "import":
            add("file", type=Path, help="a TorchTitan .toml file, or a .yaml file of AMD's Primus")
            add("--to", type=Path, help="the .yaml file to write, or its folder (default: conf/experiment/)")
            add("--json", action="store_true", help="print one JSON document")
        case "cache":
            add("dirs", type=Path, nargs="*", metavar="dir", help="more folders of runs whose cached data must stay")
            add("--prune", action="store_true", help="remove what no run uses")
            add("--prepared", action="store_true", help="count prepared tokens that no run has read yet as unused too")
            add("--cache-dir", type=Path, help="a data.cache_dir to look at, in place of the user's cache folder")
            add("--json", action="store_true", help="print one JSON list")
    return parser


def _add_report_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("--json", action="store_true", help="print one JSON document")
    add("--to", type=Path, help="where to write (default: the folder given, or a new folder if several are given)")
    add("--baseline", type=Path, metavar="DIR", help="earlier runs to compare with; exit with 1 if these are worse")
    add("--tolerance", type=_share, metavar="SHARE", help="how much slower a run may be (default: 5%%)")
    add("--loss-tolerance", type=_share, metavar="SHARE", help="how far the two losses may differ (default: 5%%)")
    add = parser.add_argument_group("for an rccl-tests log").add_argument
    add("--hw", help="the GPU whose reference bandwidth to compare with (default: the GPU that the log names)")
    add("--op", help="the collective operation, if the log does not show it")
    add("--ranks", type=int, help="the number of ranks in one group, if the log does not show it")


def _add_export_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("--to", type=Path, required=True, help="the new folder to write")
    add("--step", type=_step, help="the step to export: a number, or best (default: the newest)")
    add(
        "--dtype",
        choices=get_args(ExportDtype),
        help="the data type of the weights (default: that of the base model, if the run computed in BF16)",
    )
    add("--allow-inexact", action="store_true", help="export even if transformers cannot express the model exactly")
    add("--merge", action="store_true", help="merge a LoRA into the base weights, and write the whole model")
    add("--original-keys", action="store_true", help="name the weights as Wan's own code and ComfyUI do")


def _step(text: str) -> int | str:
    if text != "best" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text} is not a step. Give its number, or best")
    return text if text == "best" else int(text)


def _share(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (share := float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)) < 1:
            return share
    raise argparse.ArgumentTypeError(f"{text} is not a fraction below 1. Give a value such as 5% or 0.05")
