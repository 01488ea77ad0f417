"""A rank's sockets and file-system calls as the job grows: `python -m benchmarks.many_ranks`. It needs `strace`.

Each job resumes a tiny model on 200 files of text, takes steps and saves. Beside it, gloo connects eagerly.
"""

import contextlib
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from benchmarks.against_stock import ROOT

SIZES, FILES = (2, 8, 16), 200
_TINY = "hw=cpu model.dim=64 model.n_layers=2 model.ffn_dim=96 train.seq_len=32 train.local_batch_size=1"
_LAUNCH = [sys.executable, str(ROOT / "launch.py")]


def most_sockets(command: list[str]) -> tuple[Counter[int], dict[int, int]]:
    """Runs a command, and returns the most sockets that each rank held, and the rank of each process."""
    most, ranks = Counter[int](), dict[int, int]()
    process = psutil.Popen(command, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error, OSError):
            for child in (each for each in process.children(recursive=True) if "RANK" in each.environ()):
                rank = ranks[child.pid] = int(child.environ()["RANK"])
                held = sum(
                    str(each.readlink()).startswith("socket:") for each in Path(f"/proc/{child.pid}/fd").iterdir()
                )
                most[rank] = max(most[rank], held)
        time.sleep(0.05)
    if process.returncode:
        sys.exit(f"{command} failed.")
    return most, ranks


def calls_about(trace: Path, place: Path) -> int:
    """Counts the system calls in a main thread's trace that name this path."""
    return trace.read_text().count(str(place))


def measure(scratch: Path, size: int) -> None:
    run, traces = scratch / f"{size}/run", scratch / f"{size}/trace"
    data = ["data=text", f"data.path={scratch / 'text'}", f"data.cache_dir={scratch / 'cache'}", "checkpoint.every=2"]
    line = [*_LAUNCH, *_TINY.split(), *data, f"gpus_per_node={size}", f"run.dir={run}", "plan.enforce=false"]
    eager, _ = most_sockets([*line, "train.steps=4", "+env.TORCH_GLOO_LAZY_INIT=0"])
    strace = ["strace", "-ff", "--seccomp-bpf", "-e", "trace=%file", "-o", str(traces)]
    lazy, ranks = most_sockets([*strace, *line, "train.steps=12"])
    by_rank = {rank: Path(f"{traces}.{pid}") for pid, rank in sorted(ranks.items(), reverse=True)}
    for name, own in {"rank 0": [0], "the others, at most": range(1, size)}.items():
        sockets = (max(counts[rank] for rank in own) for counts in (lazy, eager))
        calls = (max(calls_about(by_rank[rank], at) for rank in own) for at in (scratch / "text", run / "checkpoints"))
        print(
            f"{size:>2} ranks, {name:<20}", "sockets {} (eagerly {})".format(*sockets),
            " calls about the text {}, about checkpoints {}".format(*calls), flush=True,
        )  # fmt: skip


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "text").mkdir()
        for number in range(FILES):
            Path(scratch, f"text/{number}.txt").write_text(f"story {number} " * 50)
        for size in SIZES:
            measure(Path(scratch), size)


if __name__ == "__main__":
    main()
