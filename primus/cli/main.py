"""Routes the arguments to a verb or to composition, reads the verbs' flags, and turns errors into exit statuses."""

import argparse
import contextlib
import io
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn, get_args

from primus.config.secrets import with_secrets_hidden
from primus.config.urls import url_problem
from primus.errors import Refusal, RunFailure
from primus.runs.folder import RunFolder
from primus.runs.sweep import runs_in
from primus.terminal import DONE, FAILED, PROGRAM, REFUSED, Output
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
_CODE = {verb: f"resume.{verb}" for verb in ("resume", "branch", "export")}
_CODE |= {"report": "report.report", "import": "importing.import_file", "cache": "cache.cache"}


class _Ended(BaseException):
    """By the signal that is its argument."""


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None and sys.getfilesystemencoding() == "ascii" and os.environ.get("PYTHONUTF8") != "1":
        # Only as it starts can Python be told to take arguments and files' names as UTF-8.
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONUTF8": "1"})
    if isinstance(sys.stdout, io.TextIOWrapper) and "utf" not in sys.stdout.encoding.lower():
        sys.stdout.reconfigure(errors="backslashreplace")
    with _cleaning_up_on_signals():
        return _route(list(sys.argv[1:] if argv is None else argv))


@contextlib.contextmanager
def _cleaning_up_on_signals() -> Iterator[None]:
    """SIGTERM and SIGHUP still end the process, but only once it has removed what it had half written."""

    def unwind(number: int, _: object) -> None:
        raise _Ended(number)

    numbers = (signal.SIGTERM, signal.SIGHUP) if threading.current_thread() is threading.main_thread() else ()
    fatal = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, unwind)
    try:
        yield
    except _Ended as ended:
        signal.signal(ended.args[0], signal.SIG_DFL)
        signal.raise_signal(ended.args[0])
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


def _route(arguments: list[str]) -> int:
    try:
        if arguments and arguments[0] in VERBS:
            return _run_verb(arguments)
        if arguments[:1] == ["mad"]:
            from primus.cli import mad

            return mad.run(arguments[1:])
        from primus.cli import launch  # Hydra is a third of a second that a verb does not need

        return launch.run(arguments)
    except Refusal as refusal:
        Output().error(with_secrets_hidden(f"Refused: {refusal}"))
        return REFUSED
    except RunFailure as failure:
        Output().error(with_secrets_hidden(str(failure)))
        return FAILED
    except KeyboardInterrupt:
        Output().error("Interrupted.")
        return FAILED
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return DONE
    except OSError as error:
        Output().error(f"{error.strerror or error}{f': {error.filename}' if error.filename else ''}.")
        return FAILED


def _run_verb(arguments: Sequence[str]) -> int:
    verb = arguments[0]
    flags = _parser(verb).parse_intermixed_args(arguments[1:])
    # Each imports what it alone needs: matplotlib takes a second, and Hydra a third of one.
    module, _, function = _CODE.get(verb, f"status.{verb}").partition(".")
    return getattr(import_module(f"primus.cli.{module}"), function)(flags)


class Parser(argparse.ArgumentParser):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.register("type", Path, _path)

    def error(self, message: str) -> NoReturn:
        raise Refusal(f"{message}. See `{self.prog} --help`.")


def _parser(verb: str) -> Parser:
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


def _path(text: str) -> Path:
    if problem := url_problem(text):
        raise argparse.ArgumentTypeError(problem)
    return Path(text)


def _step(text: str) -> int | str:
    if text != "best" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text} is not a step. Give its number, or best")
    return text if text == "best" else int(text)


def _share(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (share := float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)) < 1:
            return share
    raise argparse.ArgumentTypeError(f"{text} is not a share. Give one such as 5% or 0.05")


def find_runs(path: Path) -> list[RunFolder]:
    if folders := runs_in(path.expanduser().absolute()):
        return folders
    raise Refusal(f"{path} is not a run's folder or a sweep's. `{PROGRAM} status` lists the recent ones.")
