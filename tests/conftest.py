import os

import pytest

from primus.hardware.detect import local_gpus


@pytest.fixture(autouse=True, scope="session")
def away_from_the_users_settings(tmp_path_factory):
    """No site file, no W&B account, and a token cache of the tests' own."""
    scratch = tmp_path_factory.mktemp("user")
    (scratch / "site.yaml").touch()
    os.environ.setdefault("HF_HOME", os.path.expanduser("~/.cache/huggingface"))  # noqa: PTH111
    os.environ |= {"PRIMUS_SITE": str(scratch / "site.yaml"), "XDG_CACHE_HOME": str(scratch)}
    os.environ |= {"WANDB_ERROR_REPORTING": "false", "WANDB_CONFIG_DIR": str(scratch)}
    os.environ.pop("WANDB_API_KEY", None)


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


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not local_gpus():
        pytest.skip("needs a GPU")
