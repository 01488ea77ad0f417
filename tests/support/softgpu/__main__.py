"""Runs a command on software GPUs, as in `python -m tests.support.softgpu --gpus 2 python launch.py precision=fp8`."""

import argparse
import os

from tests.support.softgpu.machine import CARDS, Machine


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.support.softgpu", description=__doc__)
    parser.add_argument("--card", choices=CARDS, default="mi300x")
    parser.add_argument("--gpus", type=int, default=1, help="how many the machine has")
    parser.add_argument("--hollow", action="store_true", help="skip the arithmetic of large tensors, so that any fit")
    parser.add_argument("--libraries", action="store_true", help="add stand-ins for Primus-Turbo, AITER and flash_attn")
    parser.add_argument("--counts", metavar="FILE", type=os.path.abspath, help="append each step's counts, as JSON")
    parser.add_argument("--free-mib", type=int, help="fail allocations past this much, whatever the card has")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    flags = parser.parse_args()
    if not flags.command:
        parser.error("name a command to run")
    machine = Machine(flags.card, flags.gpus, flags.hollow, flags.libraries, flags.counts, flags.free_mib)
    try:
        os.execvpe(flags.command[0], flags.command, machine.environment())
    except OSError as error:
        parser.error(f"cannot run {flags.command[0]}: {error.strerror}")


if __name__ == "__main__":
    main()
