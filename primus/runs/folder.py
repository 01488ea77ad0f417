"""Says where things are in a run's folder, and locks the folder for one job at a time."""

import contextlib
import fcntl
import itertools
import os
import re
import time
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import yaml

from primus.config.convert import to_tree
from primus.config.schema import Config
from primus.errors import Refusal
from primus.io.files import read_json, write_atomically, write_json
from primus.runs import migrate
from primus.runs.config_file import find_config_damage, read_config_file

OUTPUTS = Path("outputs")
CONFIG = "config.yaml"


@dataclass(frozen=True)
class StopRequest:
    cause: str
    at_once: bool = False
    """True if the run is to stop without finishing its step or saving."""


@dataclass(frozen=True)
class _Inside:
    """An attribute that gives a path inside the folder, and follows the folder if that is renamed."""

    name: str

    def __get__(self, folder: "RunFolder", _: type) -> Path:
        return folder.path / self.name


@dataclass(frozen=True)
class RunFolder:
    path: Path

    config_file = _Inside(CONFIG)
    result_file = _Inside("result.json")
    metrics_file = _Inside("metrics.jsonl")
    changes_file = _Inside("changes.jsonl")
    checkpoints = _Inside("checkpoints")
    generations_file = _Inside("generations.jsonl")
    reference_weights_file = _Inside("reference/weights.json")
    """The file that names the weights from which DPO's reference scores were computed."""
    videos = _Inside("videos")
    logs = _Inside("logs")
    events_file = _Inside("logs/events.jsonl")
    ticket_file = _Inside("logs/job.json")
    """The file that names the Slurm job that the run was last submitted as."""
    origin_file = _Inside("logs/origin.json")
    """The file with the run's id, and the folder in which the run got that id."""
    point_file = _Inside("logs/point.json")
    """The file with the run's overrides in its sweep."""
    first_config_file = _Inside("logs/first-config.yaml")
    """The config for any checkpoint that has no `config.yaml` inside."""
    parent_curve_file = _Inside("logs/parent-curve.jsonl")
    """The metrics of a branch's parent up to the branching, thinned to what a chart can show."""
    caches_file = _Inside("logs/caches.json")
    """The list of the token cache's folders that the run's latest start read."""
    plugins = _Inside("logs/plugins")
    """The folder with copies of the plug-ins' packages, as they were when the run was last started."""
    lock_file = _Inside(".lock")
    stop_file = _Inside("logs/stop.json")

    def request_stop(self, request: StopRequest) -> None:
        """Asks the run to stop. It writes a file, which unlike a signal works from any machine that sees the folder."""
        write_json(self.stop_file, vars(request))

    def stop_request(self) -> StopRequest | None:
        if not self.stop_file.exists():
            return None
        request = read_json(self.stop_file) or {}
        return StopRequest(request.get("cause", "cancelled"), request.get("at_once", False))

    def stop_cause(self) -> str:
        return request.cause if (request := self.stop_request()) else "a signal"

    def log_file(self, rank: int) -> Path:
        return self.logs / f"rank{rank}.log"

    def attempt_dir(self, attempt: str) -> Path:
        """Returns the folder in which the ranks of one start leave their address and their errors."""
        return self.logs / "attempts" / attempt

    def saved_steps(self) -> list[int]:
        names = (re.fullmatch(r"step-([1-9]\d*)", path.name) for path in self.checkpoints.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def holds_run(self) -> bool:
        """Returns whether the folder is a run's. It relies on no single file, so that losing one hides no run."""
        signs = (self.config_file, self.result_file, self.log_file(0))
        if sum(map(os.path.isfile, signs)) >= 2:
            return True
        try:
            return any(self.checkpoints.glob("step-*/position.json"))
        except OSError:
            return False

    def holds_work(self) -> bool:
        """Returns whether the run has metrics or a checkpoint."""
        return self.metrics_file.exists() or bool(self.saved_steps())

    def copied_from(self) -> Path | None:
        """Returns the folder that this one is a copy of, or None.

        A copy must not take the original's job and id for its own. A folder that was moved is still the original.
        """
        origin = read_json(self.origin_file) or read_json(self.result_file) or {}
        place = Path(origin.get("run_dir") or self.path)
        with contextlib.suppress(OSError):
            if place.samefile(self.path):
                return None
        if "inode" in origin:
            return None if origin["inode"] == self.path.stat().st_ino else place
        return place if RunFolder(place).holds_run() else None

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

    def write_config(self, config: Config) -> None:
        write_atomically(self.config_file, stored_config_yaml(config))

    def read_config(self, file: Path | None = None) -> Config:
        """Reads the run's config, or the copy in `file`. If `config.yaml` is lost, it reads the newest checkpoint's."""
        return read_config_file(file or self.config_stand_in() or self.config_file, self.path, self.events_file)

    def config_stand_in(self) -> Path | None:
        """Returns the copy to read in place of a lost `config.yaml`, or None if none is needed or left."""
        copies = [self.checkpoints / f"step-{step}" / CONFIG for step in reversed(self.saved_steps())]
        if not find_config_damage(self.config_file, copies[0] if copies else None):
            return None
        return next((each for each in (*copies, self.first_config_file) if not find_config_damage(each)), None)

    def lock(self) -> IO[bytes]:
        """Claims the folder until the returned file is closed, or its process dies."""
        file = self.lock_file.open("ab")
        for _ in range(10):  # `is_locked` takes the lock for an instant
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(0.02)
            except OSError:
                return file  # the file system has no locks, and an unguarded run is better than none
            else:
                return file
        file.close()
        raise Refusal(f"Another job is running in {self.path}. Wait for it, stop it, or choose another run.dir.")

    def is_locked(self) -> bool:
        try:
            with self.lock_file.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except FileNotFoundError:
            return False
        except OSError:
            return True
        return False


class FollowedFolder(RunFolder):
    """The folder of a live run. Its `path` stays true when the folder, or one above it, is renamed."""

    _first_path: Path
    _descriptor: int

    def __init__(self, path: Path) -> None:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        vars(self).update(_first_path=path, _descriptor=descriptor)
        weakref.finalize(self, os.close, descriptor)

    @property
    def path(self) -> Path:
        if self._is_at(self._first_path) or self.is_gone:
            return self._first_path
        renamed = self.handle.resolve()
        return renamed if self._is_at(renamed) else self.handle  # NFS may not know the new name on this node

    @property
    def handle(self) -> Path:
        """Returns a path into the folder that still works if the folder is renamed during a long write."""
        link = Path(f"/proc/self/fd/{self._descriptor}")
        return link if link.is_symlink() else self._first_path

    @property
    def is_gone(self) -> bool:
        try:
            return os.fstat(self._descriptor).st_nlink == 0 and not self._is_at(self._first_path)
        except OSError:
            return True

    def _is_at(self, path: Path) -> bool:
        try:
            return os.path.samestat(path.stat(), os.fstat(self._descriptor))
        except OSError:
            return False


def config_yaml(config: Config, *, escaped: bool = False) -> str:
    return yaml.safe_dump(to_tree(config), sort_keys=False, allow_unicode=not escaped)


def stored_config_yaml(config: Config) -> str:
    """Returns the text of the `config.yaml` of a run or a checkpoint, which begins with its format version."""
    return migrate.CONFIG_HEADER + config_yaml(config)


def default_dir(name: str) -> Path:
    """Returns a path under `outputs/` that is made of the time and the run's name."""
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
