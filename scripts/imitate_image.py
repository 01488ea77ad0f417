"""Builds the nearest thing to AMD's image that published packages allow: `imitate_image.py FOLDER`.

The packages that the image brings are installed first, and then the Dockerfile's own installer runs on them.
"""

import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# transformers, datasets and accelerate are those of rocm/primus:v26.9, and torch is v26.8's release.
PACKAGES = ("torch==2.14.1", "torchao==0.14.1", "transformers==5.10.0", "datasets==5.0.1", "accelerate==1.9.0")


def relabel_torchao(folder: Path) -> None:
    """AMD's is a snapshot from just after 0.14.1 that calls itself 0.15.0, and libraries go by that number."""
    (record,) = folder.glob("lib/python*/site-packages/torchao-*.dist-info")
    metadata = record / "METADATA"
    metadata.write_text(metadata.read_text().replace("\nVersion: 0.14.1\n", "\nVersion: 0.15.0+imitation\n"))
    record.rename(record.with_name("torchao-0.15.0+imitation.dist-info"))


def main(folder: Path) -> None:
    venv.create(folder, clear=True, with_pip=True, symlinks=True)
    python, source = folder / "bin" / "python", folder / "primus"
    subprocess.check_call([python, "-m", "pip", "install", "--quiet", *PACKAGES])
    relabel_torchao(folder)
    source.mkdir()
    shutil.copy(ROOT / "requirements.txt", source)
    subprocess.check_call([python, ROOT / "docker" / "install.py", source])


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
