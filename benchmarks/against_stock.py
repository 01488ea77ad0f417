"""Primus and stock TorchTitan in alternating runs, both compiled: `python -m benchmarks.against_stock`."""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
WARMUP_STEPS = 2

_MODEL_KEYS = ("dim", "n_layers", "n_heads", "n_kv_heads", "ffn_dim", "vocab_size")
SHAPES = {"wide-vocab": (256, 4, 8, 2, 896, 128256), "deep": (512, 8, 8, 2, 1792, 4096)}


@dataclass(frozen=True)
class Measured:
    step_seconds: float
    peak_memory_gib: float
    parameters: int


def run_primus(settings: dict[str, Any]) -> Measured:
    overrides = [f"{key}={value}" for key, value in settings.items()]
    result = json.loads(_output(["launch.py", *overrides, "gpus_per_node=1", "train.compile=true", "format=json"]))
    lines = Path(settings["run.dir"], "metrics.jsonl").read_text().splitlines()
    seconds = [json.loads(line)["step_seconds"] for line in lines]
    return Measured(statistics.median(seconds[WARMUP_STEPS:]), result["peak_memory_gib"], result["parameters"])


def run_stock(settings: dict[str, Any]) -> Measured:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    rank = {
        "RANK": "0",
        "LOCAL_RANK": "0",
        "WORLD_SIZE": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
    }
    output = _output(["-m", "benchmarks.stock", json.dumps(settings)], GLOO_SOCKET_IFNAME="lo", **rank)
    result = json.loads(output.splitlines()[-1])
    return Measured(
        statistics.median(result["step_seconds"][WARMUP_STEPS:]),
        result["peak_memory_gib"],
        result["parameters"],
    )


def compare(name: str, rounds: int, steps: int) -> None:
    shape = {f"model.{key}": size for key, size in zip(_MODEL_KEYS, SHAPES[name], strict=True)}
    settings = shape | {"train.seq_len": 512, "train.local_batch_size": 4, "train.steps": steps}
    runs: dict[Any, list[Measured]] = {run_primus: [], run_stock: []}
    for number in range(rounds):
        for side in list(runs)[:: -1 if number % 2 else 1]:
            with tempfile.TemporaryDirectory() as scratch:
                runs[side].append(side(settings | {"run.dir": scratch}))
    ours, theirs = runs.values()
    if ours[0].parameters != theirs[0].parameters:
        raise SystemExit(f"{name}: the two sides built different models.")
    for figure, unit in (("step_seconds", "s per step"), ("peak_memory_gib", "GiB peak")):
        primus, stock = ([getattr(run, figure) for run in side] for side in (ours, theirs))
        ratio = statistics.median(primus) / statistics.median(stock)
        print(
            f"{name:<11} {unit:<11} Primus {_spread(primus)}  stock {_spread(stock)}  ratio {ratio:.3f}",
            flush=True,
        )


def time_command(label: str, arguments: list[str], status: int, rounds: int) -> None:
    seconds = []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as scratch:
            started = time.perf_counter()
            done = subprocess.run([sys.executable, ROOT / "launch.py", *arguments], cwd=scratch, capture_output=True)
            seconds.append(time.perf_counter() - started)
        if done.returncode != status:
            raise SystemExit(f"{label} exited with {done.returncode}:\n{done.stderr.decode()}")
    print(f"{label:<23} seconds {_spread(seconds)}", flush=True)


def _spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def _output(arguments: list[str], **variables: str) -> str:
    done = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=os.environ | variables, capture_output=True, text=True
    )
    if done.returncode:
        raise SystemExit(f"{' '.join(arguments[:2])} failed:\n{done.stderr[-3000:]}")
    return done.stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="runs of each side")
    parser.add_argument("--steps", type=int, default=7, help=f"steps per run, of which {WARMUP_STEPS} are warm-up")
    parser.add_argument("--shapes", nargs="*", choices=SHAPES, default=list(SHAPES))
    flags = parser.parse_args()
    print(f"Medians of {flags.rounds} runs, with their range. A ratio below 1 favours Primus.")
    for name in flags.shapes:
        compare(name, flags.rounds, flags.steps)
    time_command("python launch.py", [], 0, flags.rounds)
    time_command("a refusal", ["model=llama3_8b", "hw=mi300x", "parallelism.tp=7"], 2, flags.rounds)


if __name__ == "__main__":
    main()
