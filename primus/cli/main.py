"""Routes the arguments to a verb or to composition, and turns errors into messages and exit statuses."""

import os
import sys
from collections.abc import Sequence

from primus.cli import verbs
from primus.cli.output import DONE, FAILED, REFUSED, Output
from primus.errors import Refusal, RunFailure


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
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
