"""The kernels that are written in Python, since a CPU lacks them or has other rules for them."""

from tests.support.softgpu import device
from tests.support.softgpu.kernels import attention, gemm, others  # noqa: F401 (each adds its kernels)


def install() -> None:
    device.register_kernels()
