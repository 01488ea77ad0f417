"""Routes the arguments to a verb or to composition, and turns errors into messages and exit statuses."""

import contextlib
import io
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence

from primus.cli import verbs
from primus.errors import Refusal, RunFailure
from primus.terminal import DONE, FAILED, REFUSED, Output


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
        if arguments and arguments[0] in verbs.VERBS:
            return verbs.run(arguments)
        if arguments[:1] == ["mad"]:
            from primus.cli import mad

            return mad.run(arguments[1:])
        from primus.cli import launch  # Hydra is a third of a second that a verb does not need

        return launch.run(arguments)
    except Refusal as refusal:
        Output().error(f"Refused: {refusal}")
        return REFUSED
    except RunFailure as failure:
        Output().error(str(failure))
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
