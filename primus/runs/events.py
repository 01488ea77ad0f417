"""Records what happens to a run beside its steps: messages, progress, the ranks' errors, and changed settings."""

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
    """Prints a message in this process's log, and records it for whoever follows the run."""
    print(message, flush=True)
    record_message(folder, message, level)


def record_message(folder: RunFolder, message: str, level: Level = "info") -> None:
    """Records a message without printing it, for a launcher, whose output may be a JSON document."""
    append_line(folder.events_file, {"time": time.time(), "level": level, "message": message})


def report_progress(folder: RunFolder, doing: str, done: int, total: int) -> None:
    """Records the progress of work other than training steps. Whoever follows the run shows it as a bar."""
    append_line(folder.events_file, {"time": time.time(), "doing": doing, "done": done, "total": total})


@dataclass(frozen=True)
class RankError:
    rank: int
    message: str
    traceback: str = ""
    """The traceback, which is empty if the message says enough."""
    is_cause: bool = False
    """True if the error is known not to follow from another rank's, even if it was noticed later."""
    host: str = field(default_factory=socket.gethostname)
    time: float = field(default_factory=time.time)
    exhausted: Literal["gpu", "host"] | None = None
    """Whose memory ran out, if that was the error."""

    def __str__(self) -> str:
        return f"rank {self.rank} on {self.host}: {self.message}"


def out_of_memory(rank: int, exhausted: Literal["gpu", "host"], said: str) -> RankError:
    """Returns the error of a rank that ran out of memory. `said` is the line in which a library reported it."""
    message = (
        f"out of memory ({said}). Lower train.local_batch_size, use train.activation_checkpoint=full, or shard over "
        "more ranks."
    )
    return RankError(rank, message, is_cause=True, exhausted=exhausted)


def record_error(folder: RunFolder, attempt: str, error: RankError) -> None:
    folder.attempt_dir(attempt).mkdir(parents=True, exist_ok=True)
    write_json(folder.attempt_dir(attempt) / f"rank{error.rank}.error.json", asdict(error))


def recorded_errors(folder: RunFolder, attempt: str) -> list[RankError]:
    """Returns the errors of one start: known causes first, and then in order of time.

    The later errors are mostly those of ranks that lost their peer.
    """
    files = folder.attempt_dir(attempt).glob("rank*.error.json")
    return sorted(
        (RankError(**error) for error in map(read_json, files) if error),
        key=lambda error: (not error.is_cause, error.time),
    )


def read_changes(folder: RunFolder) -> list[Record]:
    return migrate.upgrade_changes(records(folder.changes_file))


def is_recorded(key: str) -> bool:
    """Returns whether a change of the key by a resume is written to `changes.jsonl`."""
    return affects(key, LOSS, SPEED, LABEL) and not affects(key, PLANNED)


def record_changes(folder: RunFolder, steps_done: int, before: Config, now: Config) -> list[Record]:
    """Appends the settings that differ between two configs to `changes.jsonl`, and returns those lines.

    It first drops the changes of steps that are about to be taken again.
    """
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
    """Returns a line of text for each step at which settings changed.

    Another precision or GPU counts as one change, however many keys it sets.
    """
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
    """Returns the values that a key or a group has had, such as `0.003 -> 0.001`, or its only value."""
    of_key = [change for change in changes if change["key"].removesuffix(".name") == key]
    values = [of_key[0]["old"], *(change["new"] for change in of_key)] if of_key else [now]
    return " -> ".join(map(format_value, values))
