"""Builds the nearest thing to AMD's image that published packages allow: `imitate_image.py FOLDER`.

The packages that the image brings are installed first, and then the Dockerfile's own installer runs on them.
"""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# transformers, datasets and accelerate are those of rocm/primus:v26.9, and torch is v26.8's release.
PACKAGES = ("torch==2.14.1", "torchao==0.14.1", "transformers==5.10.0", "datasets==5.0.1", "accelerate==1.9.0")
# transformers switches to these on a GPU. AMD builds causal-conv1d from nine commits after this release.
HYBRID_KERNELS = ("mamba-ssm==2.3.1", "causal-conv1d==1.5.0.post8", "flash-linear-attention==0.5.2", "fla-core==0.5.2")


def relabel_torchao(folder: Path) -> None:
    """Labels torchao 0.14.1 as 0.15.0, as AMD's snapshot of it does, since libraries go by that number."""
    (record,) = folder.glob("lib/python*/site-packages/torchao-*.dist-info")
    metadata = record / "METADATA"
    metadata.write_text(metadata.read_text().replace("\nVersion: 0.14.1\n", "\nVersion: 0.15.0+imitation\n"))
    record.rename(record.with_name("torchao-0.15.0+imitation.dist-info"))


def install_hybrid_kernels(python: Path) -> None:
    """Installs their Python and Triton code, and leaves out the two extensions that need a GPU's compiler."""
    # Without FORCE_BUILD, each setup.py would download a CUDA wheel from GitHub.
    switches = {
        f"{package}_{switch}": "TRUE"
        for package in ("MAMBA", "CAUSAL_CONV1D")
        for switch in ("SKIP_CUDA_BUILD", "FORCE_BUILD")
    }
    install: list[str | Path] = [python, "-m", "pip", "install", "--quiet"]
    subprocess.check_call([*install, "einops", "wheel"])
    # An isolated build would install a second torch, only for setup.py to import it.
    subprocess.check_call([*install, "--no-build-isolation", "--no-deps", *HYBRID_KERNELS], env=os.environ | switches)


def main(folder: Path) -> None:
    venv.create(folder, clear=True, with_pip=True, symlinks=True)
    python, source = folder / "bin" / "python", folder / "primus"
    subprocess.check_call([python, "-m", "pip", "install", "--quiet", *PACKAGES])
    relabel_torchao(folder)
    install_hybrid_kernels(python)
    source.mkdir()
    shutil.copy(ROOT / "requirements.txt", source)
    subprocess.check_call([python, ROOT / "docker" / "install.py", source])


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
