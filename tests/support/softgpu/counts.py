"""What a software GPU did over some stretch of a program: its launches, FLOPs, bytes, host waits and peak memory."""

import dataclasses
import json
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tests.support.softgpu.machine import this_machine

spills: dict[str, int] = {}
"""The registers that each Triton kernel spills, of those launched since the counts were last taken."""
cpu_collectives = Counter[str]()


class Work(NamedTuple):
    launches: float = 0
    bytes: float = 0
    flops: float = 0


@dataclass(frozen=True)
class Counts:
    work: dict[str, Work]
    """By kernel. The name of a GEMM begins with `gemm`, of attention with `attention`, of RCCL's with `collective`."""
    waits: dict[str, int]
    """By the operator in which the host waited, while work was queued."""
    peak_bytes: int
    spills: dict[str, int]
    cpu_collectives: dict[str, int]

    def total(self, prefix: str = "") -> Work:
        return Work(*map(sum, zip(*(each for name, each in self.work.items() if name.startswith(prefix)), strict=True)))

    @property
    def other_bytes(self) -> float:
        """Returns the bytes that are read and written outside GEMMs, attention and collectives."""
        return self.total().bytes - self.total("collective").bytes

    @property
    def host_waits(self) -> int:
        return sum(self.waits.values())

    @property
    def peak_gib(self) -> float:
        return self.peak_bytes / 2**30

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Counts":
        fields = json.loads(text)
        return cls(**fields | {"work": {name: Work(*each) for name, each in fields["work"].items()}})


def read_counts(file: str | Path) -> list[Counts]:
    return [Counts.from_json(line) for line in Path(file).read_text().splitlines()]


def take_counts() -> Counts:
    """Returns what this process's device has done since the last call."""
    from tests.support.softgpu.device import native

    work, waits, peak_bytes = native.take_counts()
    work = {name: Work(*each) for name, each in work.items()}
    counts = Counts(work, waits, peak_bytes, dict(spills), dict(cpu_collectives))
    spills.clear()
    cpu_collectives.clear()
    return counts


def record_steps() -> None:
    """Records each step's counts. They start at the end of the step before, so they include the loop's own work."""
    from primus.worker import loop

    start_engine = loop.start_engine

    def recorded(step: Callable[..., Any], file: Path) -> Callable[..., Any]:
        def take_step(batches: Any) -> Any:
            result = step(batches)
            with file.open("a") as lines:
                print(take_counts().to_json(), file=lines)
            return result

        return take_step

    def start_recorded_engine(rank: Any) -> Any:
        engine, tuning = start_engine(rank)
        if (file := this_machine().counts_file) and rank.world.rank == 0:
            vars(engine)["step"] = recorded(engine.step, Path(file))
            take_counts()
        return engine, tuning

    loop.start_engine = start_recorded_engine
