"""Where things are in a run's folder, and who may write there."""

import fcntl
import itertools
import json
import os
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import yaml

from primus.config import keys
from primus.config.convert import from_flat, to_tree
from primus.config.schema import RunConfig
from primus.errors import Refusal
from primus.runs.files import write_atomically, write_json

OUTPUTS = Path("outputs")


@dataclass(frozen=True)
class StopRequest:
    cause: str
    at_once: bool = False
    """Without waiting for the end of the step, or saving."""


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config_file(self) -> Path:
        return self.path / "config.yaml"

    @property
    def result_file(self) -> Path:
        return self.path / "result.json"

    @property
    def metrics_file(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def videos(self) -> Path:
        return self.path / "videos"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def events_file(self) -> Path:
        return self.logs / "events.jsonl"

    @property
    def ticket_file(self) -> Path:
        """The Slurm job that the run was last submitted as."""
        return self.logs / "job.json"

    @property
    def stop_file(self) -> Path:
        return self.logs / "stop.json"

    def request_stop(self, request: StopRequest) -> None:
        """A file and not a signal, so that it works from any machine that sees the folder."""
        write_json(self.stop_file, vars(request))

    def stop_request(self) -> StopRequest | None:
        try:
            return StopRequest(**json.loads(self.stop_file.read_bytes()))
        except FileNotFoundError:
            return None

    def log_file(self, rank: int) -> Path:
        return self.logs / f"rank{rank}.log"

    def attempt_dir(self, attempt: str) -> Path:
        """What the ranks of one start tell each other and the launcher: their address, their errors."""
        return self.logs / "attempts" / attempt

    def holds_run(self) -> bool:
        return os.path.isfile(self.config_file) and os.path.isfile(self.result_file)  # noqa: PTH113

    def check_free(self) -> None:
        """Refuses a place where a new run could not be written, or would write over something."""
        try:
            nearest = next(each for each in (self.path, *self.path.parents) if each.exists())
            ours = (self.config_file, self.metrics_file, self.checkpoints)
            taken = [each.name for each in ours if each.exists()]
            if self.result_file.exists() and b'"format_version"' not in self.result_file.read_bytes():
                taken.append(self.result_file.name)
        except OSError as error:
            raise Refusal(f"run.dir={self.path} cannot be used: {error.strerror}. Choose another.") from None
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise Refusal(f"{nearest} is not a folder that you can write in. Choose another run.dir.")
        if taken:
            raise Refusal(f"{self.path} is not a Primus run, but has its own {taken[0]}. Choose another run.dir.")

    def write_config(self, config: RunConfig) -> None:
        write_atomically(self.config_file, config_yaml(config))

    def read_config(self) -> RunConfig:
        """As plain YAML: OmegaConf would take a literal `${x}` for a reference."""
        try:
            tree = yaml.load(self.config_file.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
            if not isinstance(tree, dict):
                raise Refusal("it holds no settings.")
            return from_flat(keys.flatten(tree) | {"run.dir": str(self.path)})
        except (OSError, yaml.YAMLError, Refusal) as error:
            raise Refusal(f"Cannot read {self.config_file}: {error}") from None

    def lock(self) -> IO[bytes]:
        """Claims the folder until the returned file is closed, or its process dies."""
        file = (self.path / ".lock").open("ab")
        for _ in range(10):  # `is_locked` holds it for an instant
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(0.02)
            except OSError:
                return file  # a file system without locks: better unguarded than unusable
            else:
                return file
        file.close()
        raise Refusal(f"Another job is running in {self.path}. Wait for it, stop it, or choose another run.dir.")

    def is_locked(self) -> bool:
        try:
            with (self.path / ".lock").open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except FileNotFoundError:
            return False
        except OSError:
            return True
        return False


def config_yaml(config: RunConfig) -> str:
    return yaml.safe_dump(to_tree(config), sort_keys=False, allow_unicode=True)


def default_dir(name: str) -> Path:
    """A folder under `outputs/` that says when and what."""
    label = re.sub(r"[^\w.-]+", "-", name)[:48].strip("-.")
    return OUTPUTS.absolute() / f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{label}"


def create_new(wanted: Path) -> Path:
    """Creates `wanted`, or a numbered sibling if another launch got there first."""
    wanted.parent.mkdir(parents=True, exist_ok=True)
    numbers, path = itertools.count(2), wanted
    while True:
        try:
            path.mkdir()
        except FileExistsError:
            path = wanted.with_name(f"{wanted.name}_{next(numbers)}")
        else:
            return path
