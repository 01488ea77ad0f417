"""Reads the arguments that several commands take: flags, paths, and the folder of a run or a sweep."""

import argparse
from pathlib import Path
from typing import Any, NoReturn

from primus.config.urls import url_problem
from primus.errors import Refusal
from primus.runs.folder import RunFolder
from primus.runs.sweep import runs_in
from primus.terminal import PROGRAM


class Parser(argparse.ArgumentParser):
    """An argument parser that raises a `Refusal` for a bad argument, and refuses a URL where a path is meant."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.register("type", Path, _path)

    def error(self, message: str) -> NoReturn:
        raise Refusal(f"{message}. See `{self.prog} --help`.")


def _path(text: str) -> Path:
    if problem := url_problem(text):
        raise argparse.ArgumentTypeError(problem)
    return Path(text)


def find_runs(path: Path) -> list[RunFolder]:
    """Returns the run in a folder, or the runs of a sweep. A folder without any is refused."""
    if folders := runs_in(path.expanduser().absolute()):
        return folders
    raise Refusal(f"{path} is not a run's folder or a sweep's. `{PROGRAM} status` lists the recent runs.")
