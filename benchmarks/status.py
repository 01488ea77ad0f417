"""`status` on a sweep of 1,000 Slurm runs, and how often it asks Slurm: `python -m benchmarks.status`.

The runs are folders written here, and `squeue` is a script that counts its calls and lists a third of them.
"""

import dataclasses
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.against_stock import ROOT
from primus.config.schema import Config
from primus.io.files import append_line, write_json
from primus.launchers import Ticket
from primus.runs.folder import RunFolder, config_yaml
from primus.runs.result import Result, write_result
from primus.runs.sweep import write_points

RUNS = 1000


def write_sweep(root: Path) -> None:
    """Writes a sweep in which a third of the runs have completed, a third are running, and a third were killed."""
    write_points(root, [[f"seed={number}"] for number in range(RUNS)])
    config = config_yaml(Config())
    for number in range(RUNS):
        folder = RunFolder(root / str(number))
        folder.logs.mkdir(parents=True)
        folder.config_file.write_text(config)
        write_result(folder, Result(status="running" if number % 3 else "completed", steps=50, attempt="1"))
        write_json(folder.ticket_file, dataclasses.asdict(Ticket(f"7_{number}", str(root))))
        for step in range(1, 51):
            append_line(folder.metrics_file, {"step": step, "loss": 1 / step})
    (root / "queue").write_text("".join(f"7_{number}|RUNNING|None|{root}/x\n" for number in range(1, RUNS, 3)))
    (root / "squeue").write_text(f"#!/bin/sh\necho >> {root}/calls\ncat {root}/queue\n")
    (root / "squeue").chmod(0o755)


def main(rounds: int = 5) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        write_sweep(Path(scratch))
        environment, seconds = os.environ | {"PATH": f"{scratch}:{os.environ['PATH']}"}, []
        for _ in range(rounds):
            started = time.perf_counter()
            shown = subprocess.check_output([sys.executable, ROOT / "launch.py", "status", scratch], env=environment)
            seconds.append(time.perf_counter() - started)
        queries = len(Path(scratch, "calls").read_text()) / rounds
    counts = ", ".join(f"{shown.count(f' {word} '.encode())} {word}" for word in ("completed", "running", "failed"))
    spread = f"{statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"
    print(f"status of {RUNS} runs ({counts}): {spread}, {queries:g} Slurm query")


if __name__ == "__main__":
    main()
