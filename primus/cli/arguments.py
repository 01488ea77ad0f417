"""Reading flags and folders from the command line, with complaints that are refusals like any other."""

import argparse
import sys
from pathlib import Path
from typing import NoReturn

from primus.errors import Refusal
from primus.runs.folder import RunFolder
from primus.runs.sweep import runs_in

PROGRAM = "python launch.py" if Path(sys.argv[0]).name == "launch.py" else "primus"


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Refusal(f"{message}. See `{self.prog} --help`.")


def find_runs(path: Path) -> list[RunFolder]:
    if folders := runs_in(path.expanduser().absolute()):
        return folders
    raise Refusal(f"{path} is not a run's folder or a sweep's. `{PROGRAM} status` lists the recent ones.")
