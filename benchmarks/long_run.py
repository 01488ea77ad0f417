"""What a million steps in `metrics.jsonl` cost `resume` and `report`, beside the same commands on four steps.

python -m benchmarks.long_run
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

STEPS = 1_000_000
LAUNCH = [sys.executable, str(Path(__file__).resolve().parents[1] / "launch.py")]


def cost(*arguments: object) -> tuple[float, float]:
    """Runs a command, and returns its CPU seconds and the MiB of its largest process."""
    process = subprocess.Popen([*LAUNCH, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments} failed.")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def lengthen(run: Path) -> None:
    """Rewrites a run's files as if its last checkpoint were that of the millionth step."""
    last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    with (run / "metrics.jsonl").open("w") as file:
        for step in range(1, STEPS + 1):
            speed = {"tokens_per_second_per_device": last["tokens_per_second_per_device"] + step * 7919 % 1009}
            print(json.dumps(last | speed | {"step": step}), file=file)
    (run / "checkpoints" / "step-4").rename(run / "checkpoints" / f"step-{STEPS}")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        short, long = Path(scratch, "short"), Path(scratch, "long")
        cost("hw=cpu", "train.steps=4", "checkpoint.every=4", f"run.dir={short}")
        lengthen(shutil.copytree(short, long))
        for run, steps in ((short, 4), (long, STEPS)):
            for command in (["report", run], ["resume", run, f"train.steps={steps + 2}"]):
                seconds, mib = cost(*command)
                print(f"{command[0]} at {steps:,} steps: {seconds:.1f} CPU-seconds, {mib:,.0f} MiB")
            print(f"  its result says {json.loads((run / 'result.json').read_text())['peak_memory_gib']:.2f} GiB")


if __name__ == "__main__":
    main()
