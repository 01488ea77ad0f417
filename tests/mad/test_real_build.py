"""Podman really builds the Dockerfile, with no network, on a small base that is laid out like AMD's image.

Python and pip are real. The base's packages are empty, with the real ones' versions and requirements, to test
pip's choice among them. For the build's last step, which trains, this Python's real ones are mounted in.
"""

import importlib.metadata
import json
import os
import re
import shlex
import shutil
import site
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from pathlib import Path

import pytest

from tests.support.command import primus, succeed
from tests.support.containers import REAL_CLIENTS, require, require_clients

pytestmark = [pytest.mark.slow, pytest.mark.thorough]

# From AMD's Dockerfile.primus-v26.5 and release notes; the requirements, from PyPI.
ROCM_BUILDS = {
    "torch": ("2.12.0+rocm7.15.0a20260720", ["rocm[libraries]==7.15.0a20260720"]),
    "torchao": ("0.15.0+gite9c7bead9", []),
    "triton": ("3.7.0", []),
    "transformer_engine": ("2.15.0.dev0+rocm7.15.0a20260716.a07e607", []),
}
OTHERS = {
    "transformers": ("4.55.0", ["huggingface-hub<1.0,>=0.34.0", "tokenizers<0.22,>=0.21"]),
    "huggingface_hub": ("0.36.0", []),
    "tokenizers": ("0.21.4", []),
    "datasets": ("3.6.0", ["huggingface-hub>=0.24.0"]),
    "primus": ("26.5", []),
}
PACKAGES = "/opt/venv/lib/*/site-packages"
PROGRAMS = ("/bin/sh", "/bin/chmod")
BUILD = "mad build --tags MI300X container=podman format=json"
OFFLINE = ("--pull-never", "--network=none", "--layers=false")


def package_files(name, version, requires):
    info = f"{name}-{version}.dist-info"
    lines = [
        "Metadata-Version: 2.1",
        f"Name: {name}",
        f"Version: {version}",
        *(f"Requires-Dist: {r}" for r in requires),
    ]
    files = {f"{name}_stand_in.txt": version, f"{info}/METADATA": "\n".join(lines) + "\n"}
    files[f"{info}/WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    return files | {f"{info}/RECORD": "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])}


def write_wheels(folder):
    """Writes a wheel for all that is installed here, which includes a newer torch and torchao to tempt pip."""
    folder.mkdir()
    for each in importlib.metadata.distributions():
        name = re.sub(r"[-_.]+", "_", each.name).lower()
        with zipfile.ZipFile(folder / f"{name}-{each.version}-py3-none-any.whl", "w") as wheel:
            for path, text in package_files(name, each.version, each.requires or []).items():
                wheel.writestr(path, text)


def copy_python(root):
    """Copies the interpreter, its library and pip to their own paths under `root`. Returns where it finds packages."""
    python, stdlib = Path(sys.executable).resolve(), Path(sysconfig.get_path("stdlib"))
    unused = ("site-packages", "test", "config-*", "idlelib", "lib2to3", "ensurepip", "__pycache__", "_tkinter*")
    shutil.copytree(stdlib, f"{root}{stdlib}", ignore=shutil.ignore_patterns(*unused))
    # A module may find its libraries by a path relative to itself, so the originals are asked and not the copies.
    modules = [stdlib / "lib-dynload" / each.name for each in Path(f"{root}{stdlib}").glob("lib-dynload/*.so")]
    linked = subprocess.run(["ldd", python, *PROGRAMS, *modules], capture_output=True)
    for path in {str(python), *PROGRAMS, *re.findall(r"(/\S+) \(0x", linked.stdout.decode())}:
        Path(f"{root}{path}").parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, f"{root}{path}")
    packages = root / "opt" / "venv" / "lib" / stdlib.name / "site-packages"
    # Asking the import system for pip, even with `find_spec`, breaks setuptools, which torch.compile needs.
    pip = importlib.metadata.distribution("pip").locate_file("pip")
    shutil.copytree(pip, packages / "pip", ignore=shutil.ignore_patterns("__pycache__"))
    (root / "opt/venv/bin").mkdir()
    (root / "opt/venv/bin/python3").symlink_to(python)
    (root / "opt/venv/pyvenv.cfg").write_text(f"home = {python.parent}\n")
    return packages


@pytest.fixture(scope="module")
def runroot():
    """Gives Podman a short runroot. It refuses one of more than 50 characters, which pytest's folders can exceed."""
    with tempfile.TemporaryDirectory(prefix="podman", dir="/tmp") as folder:
        yield folder


@pytest.fixture(scope="module")
def podman(tmp_path_factory, runroot):
    """Sets Podman up with a store of its own, which holds the base image."""
    require_clients("podman")
    require(os.geteuid() == 0 and shutil.which("runc"), "the real build needs root and runc")
    folder = tmp_path_factory.mktemp("podman")
    flags = f"--root {folder}/store --runroot {runroot} --storage-driver vfs --cgroup-manager cgroupfs --runtime runc"
    (folder / "bin").mkdir()
    (program := folder / "bin" / "podman").write_text(f'#!/bin/sh\nexec {REAL_CLIENTS["podman"]} {flags} "$@"\n')
    program.chmod(0o755)

    root = folder / "base"
    packages = copy_python(root)
    for name, (version, requires) in (ROCM_BUILDS | OTHERS).items():
        for path, text in package_files(name, version, requires).items():
            (packages / path).parent.mkdir(exist_ok=True)
            (packages / path).write_text(text)
    write_wheels(root / "wheels")
    (root / "workspace" / "primus").mkdir(parents=True)
    (root / "workspace" / "primus" / "__init__.py").write_text("raise SystemExit('this is AMD\\'s primus')")
    (root / "tmp").mkdir(exist_ok=True)
    (root / "tmp").chmod(0o1777)
    subprocess.run(["tar", "-cf", folder / "base.tar", "-C", root, "."], check=True)
    settings = ["PATH=/opt/venv/bin:/bin", "PYTHONPATH=/workspace", "PIP_NO_INDEX=1", "PIP_FIND_LINKS=/wheels"]
    changes = [f"--change=ENV {setting}" for setting in settings]
    command = [program, "import", *changes, folder / "base.tar", "localhost/base:1"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{folder}/bin:{os.environ['PATH']}")
        yield
    shutil.rmtree(folder)  # vfs keeps a whole copy for each layer


def build_on(base, *options):
    context = json.dumps({"gpu_vendor": "AMD", "guest_os": "UBUNTU", "docker_build_arg": {"BASE_DOCKER": base}})
    return (
        f"{BUILD} container.build_options=[{','.join(OFFLINE + options)}] --additional-context {shlex.quote(context)}"
    )


def derive(name, base, *steps):
    """Runs commands in an image the only way that works everywhere: as steps of a build. Returns their output."""
    Path("Containerfile").write_text("\n".join([f"FROM {base}", *(f"RUN {json.dumps(step)}" for step in steps)]))
    command = ["podman", "build", "--layers=false", "--pull-never", "--network=none", "--tag", name, "."]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_image_keeps_the_rocm_builds_upgrades_the_rest_and_runs_our_primus(podman):
    (built,) = succeed(build_on("localhost/base:1", "--target=installed")).json["built_images"].values()
    said = derive(
        "localhost/checked",
        built["docker_image"],
        ["python3", "-m", "pip", "list", "--format=freeze"],
        ["/bin/sh", "-c", "cd /workspace; python3 -P -c 'import primus; print(primus.__file__)'; primus 2>&1; true"],
        ["python3", "-c", "import os; print('holds', *sorted(os.listdir('/opt/primus')))"],
    )
    versions = {name.lower().replace("-", "_"): at for name, at in re.findall(r"^(\S+)==(\S+)$", said, re.MULTILINE)}
    assert {name: versions[name] for name in ROCM_BUILDS} == {name: at for name, (at, _) in ROCM_BUILDS.items()}
    for name in ("diffusers", "transformers", "huggingface_hub", "datasets", "torchtitan", "megatron_core"):
        assert versions[name] == importlib.metadata.version(name)
    assert "primus" not in versions
    assert "\n/opt/primus/primus/__init__.py\n" in said
    assert '"/opt/primus/primus/cli/main.py"' in said  # as far as it gets with empty packages
    assert "holds conf docker install.py launch.py primus requirements.txt sweeps\n" in said


def test_the_current_images_pre_release_of_torch_and_its_own_transformers_and_datasets_are_kept(podman):
    versions = {"torch": "2.16.0a0+rocm10.2.0a20261020", "transformers": "5.10.0", "datasets": "5.0.1"}
    steps = [
        [
            "/bin/sh",
            "-c",
            f"for f in {PACKAGES}/{name}-*/METADATA; do printf 'Name: {name}\\nVersion: {at}\\n' > $f; done",
        ]
        for name, at in versions.items()
    ]
    derive("localhost/current:1", "localhost/base:1", *steps)
    (built,) = succeed(build_on("localhost/current:1", "--target=installed")).json["built_images"].values()
    code = f"import importlib.metadata as m; print('has', *map(m.version, {[*versions, 'diffusers']}))"
    said = derive("localhost/checked", built["docker_image"], ["python3", "-c", code])
    assert f"\nhas {' '.join(versions.values())} {importlib.metadata.version('diffusers')}\n" in said


def test_an_image_is_built_only_if_each_backend_trains_in_it(podman):
    broken = primus(build_on("localhost/base:1"))
    assert broken.status == 2
    assert "This image cannot train with TorchTitan, Megatron, diffusers" in broken.stderr

    (real,) = site.getsitepackages()
    link = ["/bin/sh", "-c", f"for f in {PACKAGES}; do echo {real} > $f/real.pth; done"]
    uninstall = ["python3", "-m", "pip", "uninstall", "--yes", *ROCM_BUILDS, *OTHERS]
    derive("localhost/real:1", "localhost/base:1", uninstall, link)
    volumes = [f"--volume={folder}:{folder}:ro" for folder in (real, f"/lib/{sysconfig.get_config_var('MULTIARCH')}")]
    done = succeed(f"{build_on('localhost/real:1', *volumes)} --live-output")
    assert done.text.count("Completed, 1 of 1 steps") == 3


def test_a_base_whose_torch_is_out_of_range_fails_the_build_sooner_than_lose_it(podman):
    metadata = f"{PACKAGES}/torch-{ROCM_BUILDS['torch'][0]}.dist-info/METADATA"
    older = ["/bin/sh", "-c", f"for f in {metadata}; do printf 'Name: torch\\nVersion: 2.9.0+rocm7\\n' > $f; done"]
    derive("localhost/older:1", "localhost/base:1", older)
    done = primus(build_on("localhost/older:1"))
    assert done.status == 2
    assert "torch==2.9.0+rocm7" in done.stderr
    assert "choose a BASE_DOCKER whose torch" in done.stderr
