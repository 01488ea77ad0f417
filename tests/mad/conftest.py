import pytest

from primus.hardware.detect import Gpu
from tests.support.containers import StandIn, require_clients


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def engine(tmp_path_factory, monkeypatch):
    require_clients("docker")
    return StandIn(tmp_path_factory, monkeypatch)


@pytest.fixture
def on_mi300x(monkeypatch):
    """Makes the launcher see MI300X GPUs. A rank would find none."""
    for module in ("hardware.match", "launchers.local", "mad.recipes", "cli.mad_run"):
        monkeypatch.setattr(f"primus.{module}.local_gpus", lambda: [Gpu("amd", "Instinct MI300X", "gfx942", 192)] * 8)
