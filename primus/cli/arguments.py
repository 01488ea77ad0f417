"""An argument parser whose complaints are refusals like any other."""

import argparse
import sys
from pathlib import Path
from typing import NoReturn

from primus.errors import Refusal

PROGRAM = "python launch.py" if Path(sys.argv[0]).name == "launch.py" else "primus"


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Refusal(f"{message}. See `{self.prog} --help`.")
