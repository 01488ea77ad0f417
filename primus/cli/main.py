"""Routes the arguments to a verb or to the command that starts a run, and turns errors into exit statuses."""

import argparse
import contextlib
import io
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence

from primus.cli.verbs import VERBS, verb_parser
from primus.config.secrets import with_secrets_hidden
from primus.errors import Refusal, RunFailure
from primus.terminal import DONE, FAILED, REFUSED, Output


class _Ended(BaseException):
    """Unwinds the program after a signal, whose number is its argument."""


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None and sys.getfilesystemencoding() == "ascii" and os.environ.get("PYTHONUTF8") != "1":
        # Python can be told to read arguments and file names as UTF-8 only at start-up, so start it again.
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONUTF8": "1"})
    if isinstance(sys.stdout, io.TextIOWrapper) and "utf" not in sys.stdout.encoding.lower():
        sys.stdout.reconfigure(errors="backslashreplace")
    with _cleaning_up_on_signals():
        return _route(list(sys.argv[1:] if argv is None else argv))


@contextlib.contextmanager
def _cleaning_up_on_signals() -> Iterator[None]:
    """Lets SIGTERM and SIGHUP end the process only after it has removed the files that it had half written."""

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
            flags = verb_parser(arguments[0]).parse_intermixed_args(arguments[1:])
            return _command_of(arguments[0])(flags)
        if arguments[:1] == ["mad"]:
            from primus.cli import mad

            return mad.run(arguments[1:])
        from primus.cli import launch  # imported here, so that `status` does not wait for Hydra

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


def _command_of(verb: str) -> Callable[[argparse.Namespace], int]:
    """Imports only that verb's code, since matplotlib takes a second to import and Hydra a third of a second."""
    match verb:
        case "status" | "logs" | "cancel":
            from primus.cli import status

            return {"status": status.status, "logs": status.logs, "cancel": status.cancel}[verb]
        case "resume" | "branch" | "export":
            from primus.cli import resume

            return {"resume": resume.resume, "branch": resume.branch, "export": resume.export}[verb]
        case "report":
            from primus.cli.report import report

            return report
        case "import":
            from primus.cli.importing import import_file

            return import_file
        case "cache":
            from primus.cli.cache import cache

            return cache
    raise AssertionError(f"{verb} is in VERBS, and has no code")
