import gc
import os
import shutil
import subprocess
import sys

import pytest

from primus.hardware.detect import local_gpus
from tests.support import fork_server
from tests.support.command import ROOT
from tests.support.forking.rank_relay import SOCKET_VARIABLE

pytest_plugins = ["tests.support.softgpu.plugin", "tests.support.durations", "tests.support.scheduling"]


@pytest.fixture(autouse=True, scope="session")
def away_from_the_users_settings(tmp_path_factory):
    """No site file, no W&B account, and a token cache of the tests' own."""
    scratch = tmp_path_factory.mktemp("user")
    (scratch / "site.yaml").touch()
    os.environ.setdefault("HF_HOME", os.path.expanduser("~/.cache/huggingface"))  # noqa: PTH111
    os.environ |= {"PRIMUS_SITE": str(scratch / "site.yaml"), "XDG_CACHE_HOME": str(scratch)}
    os.environ |= {"WANDB_ERROR_REPORTING": "false", "WANDB_CONFIG_DIR": str(scratch)}
    os.environ.pop("WANDB_API_KEY", None)


@pytest.fixture(autouse=True, scope="session")
def toy_plug_in():
    """For the commands that tests start. `pythonpath` in pyproject.toml gives it to this process."""
    folders = [str(ROOT / "tests/support/plugins"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))


@pytest.fixture(autouse=True, scope="session")
def forked_ranks(away_from_the_users_settings, toy_plug_in):
    with fork_server.serving() as variables:
        os.environ |= variables
        yield


@pytest.fixture
def fresh_ranks(monkeypatch):
    """For a test of how ranks start and end, or of their memory. They start as they do for a user."""
    monkeypatch.delenv(SOCKET_VARIABLE)


@pytest.fixture(scope="session")
def example_plug_in(tmp_path_factory):
    """The folder that pip has installed `examples/plugin` in."""
    scratch = tmp_path_factory.mktemp("example")
    source = shutil.copytree(ROOT / "examples/plugin", scratch / "source")  # building writes beside the source
    options = ["--quiet", "--no-index", "--no-build-isolation", "--target", scratch / "site"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True)
    return scratch / "site"


@pytest.fixture
def host(tmp_path_factory, monkeypatch):
    """`host(rocminfo=TEXT)` puts a tool of that name on the PATH, which prints the text."""
    folder = tmp_path_factory.mktemp("tools")
    monkeypatch.setenv("PATH", str(folder), prepend=":")

    def install(**outputs):
        for name, text in ({"rocminfo": "", "amd_smi": "", "nvidia_smi": ""} | outputs).items():
            tool = folder / name.replace("_smi", "-smi")
            tool.write_text(f"#!/bin/sh\ncat <<'END'\n{text}\nEND\n")
            tool.chmod(0o755)
        local_gpus.cache_clear()

    yield install
    local_gpus.cache_clear()


def pytest_configure():
    """Inductor's kernels for the CPU compile in half the time without vector instructions.

    It also spares each process a trial of every instruction set. Only the tests in AMD's image use them.
    """
    os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "0"


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk through all that the tests have imported
