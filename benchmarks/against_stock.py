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

from benchmarks.kernel_profile import show_profile
from benchmarks.shapes import ON_A_CPU, ON_A_GPU, SHAPES, STOCK_PROGRAMS
from primus.hardware.detect import local_gpus
from primus.io.files import records
from primus.plan.measurements import measurements_folder

ROOT = Path(__file__).resolve().parent.parent
WARMUP_STEPS = 2


@dataclass(frozen=True)
class Measured:
    steps_per_second: float
    peak_memory_gib: float
    parameters: int
    seconds_to_first_step: float | None = None
    """The time from the command to the end of the first step, less that of a usual step."""

    @classmethod
    def of(cls, started: float, steps: Sequence[dict[str, Any]], result: dict[str, Any]) -> "Measured":
        usual = statistics.median(each["step_seconds"] for each in steps[WARMUP_STEPS:])
        return cls(1 / usual, result["peak_memory_gib"], result["parameters"], steps[0]["time"] - started - usual)


def launch(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    overrides = [f"{key}={value}" for key, value in (settings | {"run.dir": folder, "format": "json"}).items()]
    return json.loads(_finish(_start(["launch.py", *overrides], OMP_NUM_THREADS=_threads(settings))))


def run_primus(settings: dict[str, Any], folder: Path) -> Measured:
    started, result = time.time(), launch(settings, folder)
    if found := result.get("measurement"):
        (measurements_folder() / found["stored"]).unlink()  # the user's plans must not rest on a benchmark's shape
        return Measured(1 / found["compute_seconds"], found["peak_memory_gib"], result["parameters"])
    return Measured.of(started, list(records(folder / "metrics.jsonl")), result)


def run_stock(settings: dict[str, Any], folder: Path) -> Measured:
    """Runs the stock program.

    It takes its sizes from the config that Primus composes, so that the two cannot differ.
    """
    config = launch(settings | {"dry_run": "true"}, folder)["config"]
    program = STOCK_PROGRAMS[config["backend"]["name"]]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1], "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"WORLD_SIZE": config["gpus_per_node"], "OMP_NUM_THREADS": _threads(settings)}
    started, command = time.time(), ["-m", f"benchmarks.{program}", json.dumps(config)]
    processes = [_start(command, **shared, RANK=rank, LOCAL_RANK=rank) for rank in range(_processes(settings))]
    results = [json.loads(_finish(process).splitlines()[-1]) for process in processes]
    return Measured.of(started, results[0]["steps"], max(results, key=lambda each: each["peak_memory_gib"]))


def run_program(name: str, *arguments: str) -> dict[str, Any]:
    """Runs a module of `benchmarks` in a process of its own, and returns the JSON on its last line."""
    process = _start(["-m", f"benchmarks.{name}", *arguments], OMP_NUM_THREADS=_threads({}))
    return json.loads(_finish(process).splitlines()[-1])


def compare(name: str, rounds: int, overrides: dict[str, str], *, with_profile: bool) -> None:
    shape = SHAPES[name]
    if shape.least_memory_gib > min((gpu.memory_gib for gpu in local_gpus()), default=0):
        print(f"{name}: left out, since it needs a GPU with {shape.least_memory_gib} GiB")
        return
    shared = shape.settings | {"train.compile": "true", "tune": "false"} | overrides
    sides = {label: (run_stock, shared | own) for label, own in shape.stock.items()}
    sides |= {label: (run_primus, shared | own) for label, own in shape.siblings.items()}
    sides["Primus"] = run_primus, shared | shape.primus
    runs: dict[str, list[Measured]] = {label: [] for label in sides}
    for number in range(rounds):
        for label in list(sides)[:: -1 if number % 2 else 1]:
            run, settings = sides[label]
            if shape.is_capped and label == "Primus" and not number:
                settings["hw.memory_gib"] = statistics.mean(each[0].peak_memory_gib for each in [*runs.values()][:2])
                print(f"{name}: Primus may take {settings['hw.memory_gib']:.3f} GiB")
            with tempfile.TemporaryDirectory() as scratch:
                runs[label].append(run(settings, Path(scratch) / "run"))
    for label in (*shape.stock, *shape.siblings):
        _show(name, label, runs["Primus"], runs[label])
    if published := shape.published_tokens_per_second:
        tokens = int(shared["train.seq_len"]) * int(shared["train.local_batch_size"]) * int(shared["train.grad_accum"])
        speeds = [tokens * run.steps_per_second for run in runs["Primus"]]
        print(f"{name:<12} tokens_per_second      Primus {spread(speeds)}  published {published:,.0f}", flush=True)
    for label, (run, settings) in sides.items() if with_profile else ():
        with tempfile.TemporaryDirectory() as scratch:
            run(settings | {"profile.steps": settings["train.steps"]}, folder := Path(scratch) / "run")
            for trace in folder.glob("profile/*-rank0.trace.json.gz"):  # the Trainer writes none
                show_profile(f"{name}, {label}", trace)


def _show(name: str, label: str, ours: list[Measured], theirs: list[Measured]) -> None:
    if ours[0].parameters != theirs[0].parameters:
        raise SystemExit(f"{name}: the two sides built different models.")
    for figure in ("steps_per_second", "peak_memory_gib", "seconds_to_first_step"):
        primus, stock = ([getattr(run, figure) for run in side] for side in (ours, theirs))
        if None not in primus:
            ratios = [mine / other for mine, other in zip(primus, stock, strict=True)]
            line = f"Primus {spread(primus)}  {label} {spread(stock)}  ratio {spread(ratios)}"
            print(f"{name:<12} {figure:<22} {line}", flush=True)


def spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.3f} ({min(values):.3f} to {max(values):.3f})"


def _processes(settings: dict[str, Any]) -> int:
    return 1 if settings.get("task") == "measure" else int(settings.get("gpus_per_node", 1))


def _threads(settings: dict[str, Any]) -> object:
    """Returns the number of threads for both sides. Left alone, a mirrored rank would take only a part of the cores."""
    return os.environ.get("OMP_NUM_THREADS", max(1, len(os.sched_getaffinity(0)) // _processes(settings)))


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
    parser.add_argument("--profile", action="store_true", help="list where each side spends a step, as on any GPU")
    parser.add_argument("overrides", nargs="*", help="for both sides, such as precision=bf16")
    flags = parser.parse_args()
    overrides = dict(each.split("=", 1) for each in flags.overrides)
    print(f"Medians of {flags.rounds} rounds, with their range. A ratio is Primus's figure over stock's in a round.")
    for name in flags.shapes or (ON_A_GPU if local_gpus() else ON_A_CPU):
        compare(name, flags.rounds, overrides, with_profile=flags.profile or name in ON_A_GPU)
    if not flags.shapes:
        time_commands(flags.rounds)


if __name__ == "__main__":
    main()
