"""Builds a virtual environment with Primus in it, and keeps a ROCm torch that is already installed.

PyPI's torch is built for CUDA. So if this Python has a ROCm build, the environment sees this Python's
packages, and pip is held to that build: it stops with a conflict sooner than replace it.
Otherwise torch is held to the release that the tests run on, so that pip takes a CPU build of it if it has one.
"""

import importlib.metadata
import site
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TESTED_TORCH = "torch==2.13.*"


def rocm_builds() -> list[importlib.metadata.Distribution]:
    try:
        torch = importlib.metadata.distribution("torch")
    except importlib.metadata.PackageNotFoundError:
        return []
    if not Path(str(torch.locate_file("torch/lib/libtorch_hip.so"))).exists():
        return []
    return [each for each in importlib.metadata.distributions() if each.name.lower() in ("torch", "torchao", "triton")]


def main(folder: Path) -> int:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("Primus needs Python 3.11 or later. Name one with `make PYTHON=python3.11`.")
    python, kept = folder / "bin" / "python", rocm_builds()
    if not python.exists():
        venv.create(folder, with_pip=True, symlinks=True)
    if kept and Path(sys.prefix).resolve() != folder.resolve():
        # --system-site-packages would miss a torch that is itself in a virtual environment, as in AMD's image.
        (packages,) = folder.glob("lib/python*/site-packages")
        # The checkout comes first, since that image holds another package named primus.
        outer = dict.fromkeys([str(ROOT), str(kept[0].locate_file("")), *site.getsitepackages()])
        (packages / "rocm_torch.pth").write_text("".join(f"{path}\n" for path in outer))
    constraints = folder / "constraints.txt"
    constraints.write_text("".join(f"{each.name}=={each.version}\n" for each in kept) or f"{TESTED_TORCH}\n")
    return subprocess.call([python, "-m", "pip", "install", "--constraint", constraints, "--editable", f"{ROOT}[dev]"])


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
