"""Installs Primus's requirements in an image and leaves its GPU builds alone: `install.py SOURCE_FOLDER`."""

import importlib.metadata
import os
import re
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

# numpy is here because the others were compiled against it.
_BUILT_FOR_THE_IMAGE = re.compile(
    r"torch(ao|audio|vision)?|.*triton.*|transformer-engine.*|flash-attn.*|primus-turbo|aiter|apex|fbgemm.*"
    r"|mamba-ssm|causal-conv1d|flash-linear-attention|fla-core|(amd|rocm|nvidia)(-.*)?|numpy"
)
_PREFERRED = ("transformers", "datasets")
"""The image's own stay, unless they conflict with a requirement."""
_PIP = [sys.executable, "-m", "pip"]
_PIP_SETTINGS = {"PIP_NO_CACHE_DIR": "1", "PIP_BREAK_SYSTEM_PACKAGES": "1", "PIP_ROOT_USER_ACTION": "ignore"}


def installed() -> dict[str, str]:
    """Returns the version of each installed distribution. Of two with one name, it takes the one that imports find."""
    found = [each for each in importlib.metadata.distributions() if each.metadata["Name"]]
    return {re.sub(r"[-_.]+", "-", each.name).lower(): each.version for each in reversed(found)}


def gpu_builds() -> dict[str, str]:
    return {name: at for name, at in installed().items() if _BUILT_FOR_THE_IMAGE.fullmatch(name) or "+rocm" in at}


def install(requirements: Path, kept: dict[str, str], *, upgrade: bool) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        # pip finds these first, and so does not follow the builds' own requirements, which name AMD's index
        # and which AMD's image does not itself keep to.
        for name, version in kept.items():
            (record := Path(scratch, f"{name.replace('-', '_')}-{version}.dist-info")).mkdir()
            (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        pins = kept if upgrade else kept | {name: at for name, at in installed().items() if name in _PREFERRED}
        constraints = Path(scratch, "constraints.txt")
        constraints.write_text("".join(f"{name}=={version}\n" for name, version in pins.items()))
        # peft's bound on accelerate is too loose to bring it along.
        upgrades = ["--upgrade", *{"accelerate"} & installed().keys()] if upgrade else []
        return subprocess.call(
            [*_PIP, "install", "--constraint", constraints, "--requirement", requirements, *upgrades],
            env=os.environ | {"PYTHONPATH": scratch},
        )


def put_ours_first(source: Path) -> None:
    """Makes `import primus` find this source. AMD's package of that name may be installed, on PYTHONPATH, or both."""
    if "primus" in installed():
        subprocess.check_call([*_PIP, "uninstall", "--yes", "primus"])
    Path(sysconfig.get_path("purelib"), "primus.pth").write_text(f"import sys; sys.path.insert(0, {str(source)!r})\n")
    command = Path(sysconfig.get_path("scripts"), "primus")
    command.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -P -m primus "$@"\n')
    command.chmod(0o755)


def main(source: Path) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("Primus needs Python 3.11 or later. Choose a newer BASE_DOCKER.")
    os.environ.update(_PIP_SETTINGS)
    kept = gpu_builds()
    if "torch" not in kept:
        sys.exit("The base image has no torch, and PyPI's is not built for ROCm. Choose another BASE_DOCKER.")
    print("Keeping", ", ".join(f"{name} {version}" for name, version in sorted(kept.items())), flush=True)
    status = install(source / "requirements.txt", kept, upgrade=False)
    if status:  # such as v26.5's transformers 4.55
        print(f"The image's {' or '.join(_PREFERRED)} may be too old. Trying again with upgrades.", flush=True)
        status = install(source / "requirements.txt", kept, upgrade=True)
    if status:
        sys.exit(
            "pip could not install Primus's requirements beside the image's own builds. If it reports a conflict, "
            "choose a BASE_DOCKER whose torch and torchao are within requirements.txt."
        )
    if changed := sorted(name for name, _ in kept.items() - gpu_builds().items()):
        sys.exit(f"pip replaced the image's {', '.join(changed)}, so this image must not be used.")
    put_ours_first(source)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
