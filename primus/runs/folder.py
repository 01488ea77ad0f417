"""Where things are in a run's folder, its `config.yaml`, and who may write there."""

import contextlib
import fcntl
import functools
import itertools
import os
import re
import time
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import yaml

from primus.config import keys
from primus.config.convert import from_flat, to_tree
from primus.config.limits import FAST_YAML
from primus.config.schema import Config
from primus.errors import Refusal
from primus.io.files import read_json, records, write_atomically, write_json
from primus.runs import migrate

OUTPUTS = Path("outputs")
CONFIG = "config.yaml"
_FIRST_KEY, _LAST_SECTION = "task", "container"


@dataclass(frozen=True)
class StopRequest:
    cause: str
    at_once: bool = False
    """Without waiting for the end of the step, or saving."""


@dataclass(frozen=True)
class _Inside:
    """A path within the folder, wherever that is by now."""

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
    """Names the weights that DPO's reference scores are of."""
    videos = _Inside("videos")
    logs = _Inside("logs")
    events_file = _Inside("logs/events.jsonl")
    ticket_file = _Inside("logs/job.json")
    """The Slurm job that the run was last submitted as."""
    origin_file = _Inside("logs/origin.json")
    """The run's id, and the folder that it was given to."""
    point_file = _Inside("logs/point.json")
    """The overrides of a sweep's run."""
    first_config_file = _Inside("logs/first-config.yaml")
    """Describes the checkpoints that were saved without a config of their own."""
    parent_curve_file = _Inside("logs/parent-curve.jsonl")
    """Of a branch: as many of the steps before it as a chart can show."""
    caches_file = _Inside("logs/caches.json")
    """The folders of the token cache that its latest start read."""
    plugins = _Inside("logs/plugins")
    """Copies of the plug-ins' packages, as they were when the run was last started."""
    lock_file = _Inside(".lock")
    stop_file = _Inside("logs/stop.json")

    def request_stop(self, request: StopRequest) -> None:
        """A file and not a signal, so that it works from any machine that sees the folder."""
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
        """What the ranks of one start tell each other and the launcher: their address, their errors."""
        return self.logs / "attempts" / attempt

    def saved_steps(self) -> list[int]:
        names = (re.fullmatch(r"step-([1-9]\d*)", path.name) for path in self.checkpoints.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def holds_run(self) -> bool:
        """No one file is needed, so that the loss of one locks nothing out."""
        signs = (self.config_file, self.result_file, self.log_file(0))
        if sum(map(os.path.isfile, signs)) >= 2:
            return True
        try:
            return any(self.checkpoints.glob("step-*/position.json"))
        except OSError:
            return False

    def holds_work(self) -> bool:
        return self.metrics_file.exists() or bool(self.saved_steps())

    def copied_from(self) -> Path | None:
        """The original, whose job and id are not this folder's. A folder that was moved is the original."""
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

    def read_config(self) -> Config:
        """From the newest checkpoint, if `config.yaml` is lost."""
        return read_config_file(self.config_stand_in() or self.config_file, self.path)

    def config_stand_in(self) -> Path | None:
        """What is read in place of a lost `config.yaml`."""
        copies = [self.checkpoints / f"step-{step}" / CONFIG for step in reversed(self.saved_steps())]
        if not find_config_damage(self.config_file, copies[0] if copies else None):
            return None
        return next((each for each in (*copies, self.first_config_file) if not find_config_damage(each)), None)

    def lock(self) -> IO[bytes]:
        """Claims the folder until the returned file is closed, or its process dies."""
        file = self.lock_file.open("ab")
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
        return renamed if self._is_at(renamed) else self.handle  # NFS knows the new name only where it was given

    @property
    def handle(self) -> Path:
        """A way into the folder that no renaming breaks, for a write that takes long."""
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


def read_config_file(file: Path, run_dir: Path) -> Config:
    try:
        if damage := find_config_damage(file):
            raise Refusal(f"{damage}. Restore it from a backup, or start the run in another run.dir.")
        migrate.require_known_version(version := migrate.config_version(content := file.read_bytes()), run_dir)
        flat = migrate.upgrade_config(keys.flatten(_tree(content)), version, records(RunFolder(run_dir).events_file))
        return from_flat(flat | {"run.dir": str(run_dir)})
    except (OSError, Refusal) as error:
        raise Refusal(f"Cannot read {file}: {error}") from None


def find_config_damage(file: Path, copy: Path | None = None) -> str | None:
    """A file that is cut short is mostly valid YAML, and the keys that it lost would take their defaults."""
    try:
        content = file.read_bytes()
        tree = _tree(content)
    except OSError as error:
        return f"it is {'missing' if isinstance(error, FileNotFoundError) else 'unreadable'}"
    except (yaml.YAMLError, RecursionError):
        return "it is not YAML"
    if not isinstance(tree, dict) or not tree:
        return "it holds no settings"
    is_cut = next(iter(tree)) == _FIRST_KEY and not tree.get(_LAST_SECTION)
    with contextlib.suppress(OSError):
        is_cut |= bool(copy and not content.endswith(b"\n") and copy.read_bytes().startswith(content))
    return "it is cut short" if is_cut else None


@functools.lru_cache(maxsize=4)
def _tree(content: bytes) -> Any:
    """As plain YAML: OmegaConf would take a literal `${x}` for a reference."""
    return yaml.load(content, FAST_YAML)
