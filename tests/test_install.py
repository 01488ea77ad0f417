"""The wheel, installed outside the checkout beside this environment's packages, and the checkout's own set-up."""

import json
import os
import site
import subprocess
import sys
import venv

import pytest

from scripts import make_venv
from tests.support.command import ROOT
from tests.support.configs import SMALL


@pytest.mark.slow
@pytest.mark.network
@pytest.mark.thorough
def test_the_installed_command_has_its_configs_and_takes_a_users_own(fresh_ranks, tmp_path):
    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    source = tmp_path / "source"  # a copy, since building writes beside the source
    for name in run("git", "-C", ROOT, "ls-files", "--cached", "--others", "--exclude-standard").splitlines():
        if (ROOT / name).is_file():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            (source / name).write_bytes((ROOT / name).read_bytes())
    venv.create(tmp_path / "env", symlinks=True)
    run(sys.executable, "-m", "pip", "--python", tmp_path / "env/bin/python", "install", "--no-deps", source)
    (packages,) = tmp_path.glob("env/lib/python*/site-packages")
    (packages / "dependencies.pth").write_text(os.linesep.join(site.getsitepackages()))

    for folder, installed in (("primus", "primus"), ("conf", "primus/conf"), ("sweeps", "primus/sweeps")):
        files = [path.relative_to(source / folder) for path in (source / folder).rglob("*.*")]
        assert [name for name in files if not (packages / installed / name).exists()] == []

    mine = {
        "model/mine.yaml": "# @package _global_\ndefaults: [llama3_tiny, _self_]\nmodel: {n_kv_heads: 2}\n",
        "hw/card.yaml": "# @package _global_\ndefaults: [mi300x, _self_]\nhw: {memory_gib: 48}\n",
        "sweeps/two.yaml": "overrides: model=mine hw=card\npoints:\n  - seed=1,2\n",
    }
    for name, text in mine.items():
        (tmp_path / "my conf" / name).parent.mkdir(parents=True)
        (tmp_path / "my conf" / name).write_text(text)
    command = (tmp_path / "env/bin/primus", "--config-dir", "my conf", "format=json")
    assert [each["capacity_gib"] for each in json.loads(run(*command, "-m", "sweep=two", "task=plan"))] == [48, 48]
    assert len(json.loads(run(*command, "-m", "sweep=demo", "dry_run=true"))) == 3
    assert json.loads(run(*command, "model=mine", "hw=cpu", *SMALL.split()))["status"] == "completed"


@pytest.mark.slow
def test_set_up_keeps_a_rocm_torch_and_hides_the_primus_beside_it(tmp_path, monkeypatch):
    files = {"torch/lib/libtorch_hip.so": "", "torch/__init__.py": "", "primus/__init__.py": ""}
    files["torch-2.12.0+rocm7.dist-info/METADATA"] = "Name: torch\nVersion: 2.12.0+rocm7\n"
    for name, text in files.items():
        (tmp_path / "image" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "image" / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path / "image")
    monkeypatch.setattr(subprocess, "call", lambda pip: pip[pip.index("--constraint") + 1].read_text())
    venv.create(tmp_path / "env", symlinks=True)

    assert "torch==2.12.0+rocm7\n" in make_venv.main(tmp_path / "env")
    code = "import primus, torch; print(primus.__file__); print(torch.__file__)"
    found = subprocess.check_output([tmp_path / "env/bin/python", "-I", "-c", code], text=True).splitlines()
    assert found == [str(ROOT / "primus/__init__.py"), str(tmp_path / "image/torch/__init__.py")]


def test_without_a_rocm_torch_set_up_asks_for_the_release_that_the_tests_run_on(tmp_path, monkeypatch):
    monkeypatch.setattr(make_venv, "rocm_builds", list)
    monkeypatch.setattr(subprocess, "call", lambda pip: pip[pip.index("--constraint") + 1].read_text())
    venv.create(tmp_path / "env", symlinks=True)
    assert make_venv.main(tmp_path / "env") == "torch==2.13.*\n"
