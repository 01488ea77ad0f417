"""How long whole commands take, and how long training waits for real text: `python -m benchmarks.commands`."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks.against_stock import ROOT, launch, spread

_PLAN = "model=llama3_70b hw=mi355x precision=fp8 task=plan"
_PLANS = f"-m {_PLAN} nodes=range(1,101) train.local_batch_size=range(1,21)"
COMMANDS = {
    "python launch.py": ("", 0),
    "a refusal": ("model=llama3_8b hw=mi300x parallelism.tp=7", 2),
    "a plan": (_PLAN, 0),
    "2,000 plans": (_PLANS, 0),
    "2,000 plans as JSON": (f"{_PLANS} format=json", 0),
}


def time_commands(rounds: int = 3) -> None:
    for label, (line, status) in COMMANDS.items():
        print(f"{label:<34} seconds {spread([_seconds(line, status) for _ in range(rounds)])}", flush=True)
    print(f"{'waiting for real text':<34} % of a step {spread([_waiting() for _ in range(rounds)])}")


def _seconds(line: str, status: int) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        started = time.perf_counter()
        done = subprocess.run([sys.executable, ROOT / "launch.py", *line.split()], cwd=scratch, capture_output=True)
        if done.returncode != status:
            raise SystemExit(f"{line} exited with {done.returncode}:\n{done.stderr.decode()}")
        return time.perf_counter() - started


def _waiting() -> float:
    """Returns the percentage of a step that the tiny Llama, whose steps are the shortest, waits for real text."""
    with tempfile.TemporaryDirectory() as scratch:
        (book := Path(scratch, "book.txt")).write_text("\n".join(topics.values()), encoding="utf-8")
        settings = {"data": "text", "data.path": book, "data.cache_dir": Path(scratch, "cache"), "checkpoint.every": 0}
        split = launch(settings, Path(scratch, "run"))["step_split"]
    return 100 * split["data"] / (split["data"] + split["compute"])


if __name__ == "__main__":
    time_commands()
