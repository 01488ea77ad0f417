"""Runs the tests and the benchmark that need a GPU, and writes gpu-report.md: `make test-gpu`."""

import importlib.metadata
import subprocess
import sys
import time

from benchmarks.against_stock import ROOT
from benchmarks.shapes import ON_A_GPU
from primus.hardware.detect import local_gpus
from primus.hardware.match import describe

PARTS = {
    "Tests": ["pytest", "-m", "gpu", "-v", "-rsfP", "--tb=short", "--disable-warnings"],
    "Against stock": ["benchmarks.against_stock", "--rounds", "2", "--shapes", *ON_A_GPU],
    "Against TRL": ["benchmarks.against_trl", "--rounds", "2"],
}


def main() -> int:
    if not local_gpus():
        sys.exit("Found no GPU: neither rocminfo nor nvidia-smi lists one. `make test` needs none.")
    lines, failed = (
        ["# Primus on a GPU", f"{describe(local_gpus())}, torch {importlib.metadata.version('torch')}"],
        False,
    )
    for title, arguments in PARTS.items():
        started, shown = time.monotonic(), []
        command = [sys.executable, "-u", "-m", *arguments]
        with subprocess.Popen(
            command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as process:
            for line in process.stdout or ():
                print(line, end="")
                shown.append(line)
        failed |= process.returncode != 0
        outcome = f"{'FAILED' if process.returncode else 'passed'} in {time.monotonic() - started:.0f} s"
        lines += [f"## {title}: {outcome}", f"```\n{''.join(shown)}```"]
    (ROOT / "gpu-report.md").write_text("\n\n".join(lines) + "\n")
    print("Wrote gpu-report.md")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
