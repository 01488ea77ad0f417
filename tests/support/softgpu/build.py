"""Builds the software GPU in `.softgpu`, for the torch of this Python. `make softgpu` runs it."""

import importlib.metadata
import subprocess
import sys
from pathlib import Path

from tests.support.softgpu.machine import BUILT

# They stay out of .venv, where Triton would change what Inductor does for a CPU. Triton's release is AMD's v26.8's.
_PACKAGES = {"triton": "3.8.0", "ml_dtypes": "0.7.0"}
_ROCMINFO = "from tests.support.softgpu.machine import this_machine\n\nprint(this_machine().rocminfo())\n"


def install_packages() -> None:
    site = BUILT / "site"
    found = {each.name: each.version for each in importlib.metadata.distributions(path=[str(site)])}
    if missing := [f"{name}=={version}" for name, version in _PACKAGES.items() if found.get(name) != version]:
        options = ["--quiet", "--no-deps", "--upgrade", "--target", str(site)]
        subprocess.check_call([sys.executable, "-m", "pip", "install", *options, *missing])


def compile_device() -> None:
    torch = Path(str(importlib.metadata.distribution("torch").locate_file("torch")))
    if list(torch.glob("lib/libtorch_cuda.so")) or list(torch.glob("lib/libtorch_hip.so")):
        sys.exit(
            "The software GPU needs the CPU build of torch, and this environment has a GPU build. "
            "With a GPU, run `make test-gpu`. Without one, install the CPU build of the same release in .venv."
        )
    source, libraries = Path(__file__).parent / "csrc/device.cpp", torch / "lib"
    flags = ["-std=c++20", "-O1", "-shared", "-fPIC", "-Wall", "-isystem", str(torch / "include")]
    linked = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lc10", "-ltorch_cpu"]
    draft = BUILT / "device.so.partial"  # since a running process may have the last one mapped
    subprocess.check_call(["g++", *flags, str(source), *linked, "-o", str(draft)])
    draft.replace(BUILT / "device.so")


def write_rocminfo() -> None:
    tool = BUILT / "bin/rocminfo"
    tool.write_text(f"#!{sys.executable}\n{_ROCMINFO}")
    tool.chmod(0o755)


if __name__ == "__main__":
    (BUILT / "bin").mkdir(parents=True, exist_ok=True)
    compile_device()
    install_packages()
    write_rocminfo()
