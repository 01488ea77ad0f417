"""The kernel libraries: stand-ins on a CPU and on a software GPU, and the real ones on hardware."""

import sys

import pytest
import torch

from primus.kernels import attention, external_attention, mxfp4, turbo
from tests.support.softgpu import machine

PACKAGES = ("aiter", "flash_attn", "primus_turbo", "stand_in_attention", "stand_in_launch")


def forget_kernels():
    for cached in (attention.attention_kernel, external_attention.load_library, turbo.linear, turbo.grouped):
        cached.cache_clear()
    turbo._config.cache_clear()
    turbo.grouped_without_clearing.cache_clear()
    mxfp4.linear.cache_clear()
    torch.compiler.reset()


def unload():
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] in PACKAGES}


@pytest.fixture
def stand_ins(monkeypatch):
    real = unload()
    forget_kernels()
    monkeypatch.syspath_prepend(machine.STAND_INS)
    yield
    unload()
    forget_kernels()
    sys.modules.update(real)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cpu" or machine.is_in_use():
        request.getfixturevalue("stand_ins")
    torch.compiler.reset()
    return request.param
