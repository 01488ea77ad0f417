"""The verbs, such as `status` and `resume`, with their flags and their help."""

import argparse
import contextlib
from pathlib import Path
from typing import get_args

from primus.cli.arguments import Parser
from primus.terminal import PROGRAM
from primus.weights import ExportDtype

VERBS = {
    "status": "how runs stand; with no folder, the recent ones in outputs/",
    "logs": "print a rank's log",
    "cancel": "save and stop, and do not requeue",
    "resume": "go on from the newest checkpoint",
    "branch": "start a new run from one of its checkpoints, with its optimizer and its place in the data",
    "report": "compare runs, with each other or a baseline, in report.html; or read an rccl-tests log",
    "export": "write a Hugging Face model, a diffusers pipeline or a LoRA",
    "import": "turn a TorchTitan TOML, or a YAML of AMD's Primus, into an experiment",
    "cache": "show the caches' sizes, and prune what no run uses",
}


def verb_parser(verb: str) -> Parser:
    parser = Parser(f"{PROGRAM} {verb}", description=VERBS[verb], allow_abbrev=False)
    add = parser.add_argument
    if verb == "report":
        add("dirs", type=Path, nargs="+", metavar="dir", help="folders of runs or sweeps, or one log of rccl-tests")
    elif verb not in ("import", "cache"):
        what = "the folder of a run" + ("" if verb in ("branch", "export") else " or a sweep")
        add("dir", type=Path, nargs="?" if verb == "status" else None, help=what)
    match verb:
        case "status":
            add("--json", action="store_true", help="print one JSON list")
        case "report":
            add("--json", action="store_true", help="print one JSON document")
            add("--to", type=Path, help="where to write (default: the one folder given, or a new one under outputs/)")
            add("--baseline", type=Path, metavar="DIR", help="earlier runs to hold these against; exit 1 if worse")
            add("--tolerance", type=_share, metavar="SHARE", help="the speed that may be lost (default: 5%%)")
            add("--loss-tolerance", type=_share, metavar="SHARE", help="how far the loss may depart (default: 5%%)")
            add = parser.add_argument_group("for a log").add_argument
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
        case "branch":
            add("overrides", nargs="*", default=[], metavar="KEY=VALUE", help="such as train.steps=44000")
            add("--step", type=_step, help="the checkpoint to start from, or best (default: the newest)")
            add("--to", type=Path, help="the new run's folder (default: a new one under outputs/)")
        case "export":
            add("--to", type=Path, required=True, help="a new folder")
            add("--step", type=_step, help="the checkpoint to export, or best (default: the newest)")
            add("--dtype", choices=get_args(ExportDtype), help="(default: the base's, if the run computed in bf16)")
            add("--allow-inexact", action="store_true", help="even if transformers cannot express the model")
            add("--merge", action="store_true", help="add a LoRA into the weights, and write the whole model")
            add("--original-keys", action="store_true", help="name the weights as Wan's own code and ComfyUI do")
        case "import":
            add("file", type=Path, help="a TorchTitan .toml, or a .yaml of AMD's Primus")
            add(
                "--to",
                type=Path,
                help="the .yaml file to write, or its folder (default: conf/experiment/)",
            )
            add("--json", action="store_true", help="print one JSON document")
        case "cache":
            add(
                "dirs",
                type=Path,
                nargs="*",
                metavar="dir",
                help="folders with runs, beside outputs/ and those that Primus knows of",
            )
            add("--prune", action="store_true", help="remove what no run uses")
            add("--prepared", action="store_true", help="count tokens that no run has read yet as unused too")
            add("--cache-dir", type=Path, help="a data.cache_dir to look at, in place of the user's cache")
            add("--json", action="store_true", help="print one JSON list")
    return parser


def _step(text: str) -> int | str:
    if text != "best" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text} is not a step. Give its number, or best")
    return text if text == "best" else int(text)


def _share(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (share := float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)) < 1:
            return share
    raise argparse.ArgumentTypeError(f"{text} is not a share. Give one such as 5% or 0.05")
