"""Primus and the stock program in alternating runs, both compiled: `python -m benchmarks.against_stock`."""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.shapes import ON_A_CPU, ON_A_GPU, SHAPES
from primus.hardware.detect import local_gpus
from primus.runs.files import records

ROOT = Path(__file__).resolve().parent.parent
WARMUP_STEPS = 2


@dataclass(frozen=True)
class Measured:
    steps_per_second: float
    peak_memory_gib: float
    seconds_to_first_step: float
    """From the command to the end of the first step, less the time of a usual step."""
    parameters: int

    @classmethod
    def of(cls, started: float, steps: Sequence[dict[str, Any]], result: dict[str, Any]) -> "Measured":
        usual = statistics.median(each["step_seconds"] for each in steps[WARMUP_STEPS:])
        return cls(1 / usual, result["peak_memory_gib"], steps[0]["time"] - started - usual, result["parameters"])


def launch(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    overrides = [f"{key}={value}" for key, value in (settings | {"run.dir": folder, "format": "json"}).items()]
    return json.loads(_finish(_start(["launch.py", *overrides])))


def run_primus(settings: dict[str, Any], scratch: Path) -> Measured:
    started, result = time.time(), launch(settings | {"train.compile": "true"}, scratch / "primus")
    return Measured.of(started, list(records(scratch / "primus" / "metrics.jsonl")), result)


def run_stock(settings: dict[str, Any], scratch: Path) -> Measured:
    """It is told its sizes by the config that Primus composes, so that the two cannot differ."""
    config = launch(settings | {"dry_run": "true"}, scratch / "stock")["config"]
    ranks, program = config["gpus_per_node"], "stock_wan" if "video" in config["model"] else "stock"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1], "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"WORLD_SIZE": ranks, "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", max(1, _cores() // ranks))}
    started, command = time.time(), ["-m", f"benchmarks.{program}", json.dumps(config)]
    processes = [_start(command, **shared, RANK=rank, LOCAL_RANK=rank) for rank in range(ranks)]
    results = [json.loads(_finish(process).splitlines()[-1]) for process in processes]
    return Measured.of(started, results[0]["steps"], max(results, key=lambda each: each["peak_memory_gib"]))


def compare(name: str, rounds: int) -> None:
    runs: dict[Any, list[Measured]] = {run_primus: [], run_stock: []}
    for number in range(rounds):
        for side in list(runs)[:: -1 if number % 2 else 1]:
            with tempfile.TemporaryDirectory() as scratch:
                runs[side].append(side(SHAPES[name], Path(scratch)))
    ours, theirs = runs.values()
    if ours[0].parameters != theirs[0].parameters:
        raise SystemExit(f"{name}: the two sides built different models.")
    for figure in ("steps_per_second", "peak_memory_gib", "seconds_to_first_step"):
        primus, stock = ([getattr(run, figure) for run in side] for side in (ours, theirs))
        ratios = [mine / other for mine, other in zip(primus, stock, strict=True)]
        print(
            f"{name:<11} {figure:<22} Primus {spread(primus)}  stock {spread(stock)}  ratio {spread(ratios)}",
            flush=True,
        )


def spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.3f} ({min(values):.3f} to {max(values):.3f})"


def _cores() -> int:
    return len(os.sched_getaffinity(0))


def _start(arguments: list[str], **variables: object) -> "subprocess.Popen[str]":
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=environment, text=True, **pipes)


def _finish(process: "subprocess.Popen[str]") -> str:
    output, errors = process.communicate()
    if process.returncode:
        raise SystemExit(f"A run failed:\n{errors[-3000:]}")
    return output


def main() -> None:
    from benchmarks.commands import time_commands

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="runs of each side")
    parser.add_argument("--shapes", nargs="*", choices=SHAPES, help="only these, and not the commands' times")
    flags = parser.parse_args()
    print(f"Medians of {flags.rounds} rounds, with their range. A ratio is Primus's figure over stock's in a round.")
    for name in flags.shapes or (ON_A_GPU if local_gpus() else ON_A_CPU):
        compare(name, flags.rounds)
    if not flags.shapes:
        time_commands(flags.rounds)


if __name__ == "__main__":
    main()
