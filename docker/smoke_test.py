"""Trains a step with each backend on the CPU, so that a broken image fails its build: `smoke_test.py SOURCE_FOLDER`."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

RUNS = {
    "TorchTitan": "model=deepseek_v3_tiny precision=fp8 train.seq_len=32",
    "Megatron": "backend=megatron train.seq_len=32",
    "diffusers": "model=wan2.1_tiny lora.rank=2",
}
_NOBODY = 65534


def trains(source: Path, overrides: str) -> bool:
    with tempfile.TemporaryDirectory() as home:
        command = [sys.executable, str(source / "launch.py"), "hw=cpu", "train.steps=1", *overrides.split()]
        variables = os.environ | {"HOME": home, "XDG_CACHE_HOME": home, "TMPDIR": home, "USER": "primus"}
        return subprocess.call(command, cwd=home, env=variables) == 0


def main(source: Path) -> None:
    if os.geteuid() == 0:  # a rank's container runs as its user, who cannot write in the image
        os.setgid(_NOBODY)
        os.setuid(_NOBODY)
    if broken := [backend for backend, overrides in RUNS.items() if not trains(source, overrides)]:
        sys.exit(f"This image cannot train with {', '.join(broken)}: see the errors above. Choose another BASE_DOCKER.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
