"""What happened to a run, beside its steps: messages, progress, the ranks' errors, and changes of settings."""

import itertools
import socket
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Literal

from primus.config.convert import format_value, to_flat
from primus.config.keys import PINS, affects
from primus.config.schema import Config
from primus.config.schema.effects import LABEL, LOSS, PLANNED, SPEED
from primus.config.secrets import without_secrets
from primus.io.files import Record, append_line, cut_after, read_json, records, write_json
from primus.runs import migrate
from primus.runs.folder import RunFolder

Level = Literal["info", "warning"]


def announce(folder: RunFolder, message: str, level: Level = "info") -> None:
    print(message, flush=True)
    append_line(folder.events_file, {"time": time.time(), "level": level, "message": message})


def report_progress(folder: RunFolder, doing: str, done: int, total: int) -> None:
    """Of work that is not a training step. Whoever follows the run shows it as a bar."""
    append_line(folder.events_file, {"time": time.time(), "doing": doing, "done": done, "total": total})


@dataclass(frozen=True)
class RankError:
    rank: int
    message: str
    traceback: str = ""
    """Empty where the message says it all."""
    is_cause: bool = False
    """Known not to follow from another rank's trouble, though it may be noticed later."""
    host: str = field(default_factory=socket.gethostname)
    time: float = field(default_factory=time.time)

    def __str__(self) -> str:
        return f"rank {self.rank} on {self.host}: {self.message}"


def record_error(folder: RunFolder, attempt: str, error: RankError) -> None:
    folder.attempt_dir(attempt).mkdir(parents=True, exist_ok=True)
    write_json(folder.attempt_dir(attempt) / f"rank{error.rank}.error.json", asdict(error))


def recorded_errors(folder: RunFolder, attempt: str) -> list[RankError]:
    """Known causes first, then the earliest. The later ones are mostly ranks that lost their peer."""
    files = folder.attempt_dir(attempt).glob("rank*.error.json")
    return sorted(
        (RankError(**error) for error in map(read_json, files) if error),
        key=lambda error: (not error.is_cause, error.time),
    )


def read_changes(folder: RunFolder) -> list[Record]:
    return migrate.upgrade_changes(records(folder.changes_file))


def is_recorded(key: str) -> bool:
    """Returns whether a resume that changes the key records that."""
    return affects(key, LOSS, SPEED, LABEL) and not affects(key, PLANNED)


def record_changes(folder: RunFolder, steps_done: int, before: Config, now: Config) -> list[Record]:
    """Returns the new ones. Those of steps that are about to be taken again are dropped."""
    if folder.changes_file.exists():
        cut_after(folder.changes_file, lambda change: change["step"] <= steps_done)
    old, new = (without_secrets(to_flat(each)) for each in (before, now))
    changes = [
        {"step": steps_done + 1, "key": key, "old": old.get(key), "new": new.get(key)}
        for key in new | old
        if old.get(key) != new.get(key) and is_recorded(key) and not (key in PINS and old[key] is None)
    ]
    for change in changes:
        append_line(folder.changes_file, change)
    return changes


def describe_changes(changes: Sequence[Record]) -> list[str]:
    """A line for each step. Another precision or GPU is one change, and not one for each of its keys."""
    lines = []
    for step, group in itertools.groupby(changes, lambda change: change["step"]):
        by_key = {change["key"].removesuffix(".name"): change for change in group}
        shown = {key: each for key, each in by_key.items() if "." not in key or key.partition(".")[0] not in by_key}
        listed = ", ".join(
            f"{key} {format_value(each['old'])} -> {format_value(each['new'])}" for key, each in shown.items()
        )
        lines.append(f"from step {step}: {listed}")
    return lines


def values_over_time(changes: Sequence[Record], key: str, now: object) -> str:
    """`0.003 -> 0.001`, or the one value that a key or group has had."""
    own = [change for change in changes if change["key"].removesuffix(".name") == key]
    return " -> ".join(map(format_value, [own[0]["old"], *(change["new"] for change in own)] if own else [now]))
