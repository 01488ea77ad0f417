"""What the ranks have to tell the user, kept in the folder so that any terminal can follow it."""

import dataclasses
import socket
import time
from dataclasses import dataclass
from typing import Literal

from primus.runs.files import append_line, read_json, write_json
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
    host: str = dataclasses.field(default_factory=socket.gethostname)
    time: float = dataclasses.field(default_factory=time.time)

    def __str__(self) -> str:
        return f"rank {self.rank} on {self.host}: {self.message}"


def record_error(folder: RunFolder, attempt: str, error: RankError) -> None:
    folder.attempt_dir(attempt).mkdir(parents=True, exist_ok=True)
    write_json(folder.attempt_dir(attempt) / f"rank{error.rank}.error.json", dataclasses.asdict(error))


def recorded_errors(folder: RunFolder, attempt: str) -> list[RankError]:
    """Known causes first, then the earliest. The later ones are mostly ranks that lost their peer."""
    files = folder.attempt_dir(attempt).glob("rank*.error.json")
    return sorted(
        (RankError(**error) for error in map(read_json, files) if error),
        key=lambda error: (not error.is_cause, error.time),
    )
