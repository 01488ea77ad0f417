"""A pytest plug-in that says where each test marked `gpu` runs, and gives it AMD's libraries or their stand-ins."""

import os
from collections.abc import Callable, Iterator

import pytest

from primus.hardware.detect import local_gpus
from primus.kernels.catalog import LIBRARIES
from tests.support.softgpu import machine


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("gpu") and not local_gpus():
        pytest.skip("needs a GPU; `make test-softgpu` runs it on a software one")
    if (marker := item.get_closest_marker("hardware")) and machine.is_in_use():
        pytest.skip(f"needs what only hardware has: {marker.args[0]}")
    if item.get_closest_marker("software_only") and not machine.is_in_use():
        pytest.skip("reads what only the software GPU counts or checks")
    if item.get_closest_marker("softgpu") and not (machine.BUILT / ".installed").exists():
        pytest.skip("needs the software GPU, which `make test-softgpu` builds")


@pytest.fixture
def use_machine(monkeypatch: pytest.MonkeyPatch) -> Iterator[Callable[[machine.Machine], None]]:
    """Yields what gives a machine of software GPUs to the commands and ranks that the test then starts."""

    def use(chosen: machine.Machine) -> None:
        for name, value in chosen.environment().items():
            monkeypatch.setenv(name, value)
        # A command may run in this process, whose own path lacks the Triton that its ranks will have.
        monkeypatch.delitem(LIBRARIES, "triton", raising=False)
        local_gpus.cache_clear()

    yield use
    local_gpus.cache_clear()


@pytest.fixture
def hollow_if_software(monkeypatch: pytest.MonkeyPatch) -> None:
    """Makes a software GPU's ranks skip the arithmetic, for a test of a real-size model's memory."""
    if machine.is_in_use():
        monkeypatch.setenv("SOFTGPU_HOLLOW", "1")


@pytest.fixture
def amd_libraries(monkeypatch: pytest.MonkeyPatch) -> None:
    """Gives the test and its ranks stand-ins for Primus-Turbo, AITER and FlashAttention on a software GPU."""
    if machine.is_in_use():
        monkeypatch.syspath_prepend(machine.STAND_INS)
        monkeypatch.setenv("PYTHONPATH", f"{os.environ['PYTHONPATH']}{os.pathsep}{machine.STAND_INS}")
