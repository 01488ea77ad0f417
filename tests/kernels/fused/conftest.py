"""Shapes that the tests share, so that each Triton kernel is compiled once."""

import dataclasses

import pytest

from primus import api
from primus.hardware.detect import local_gpus
from primus.hardware.environment import NO_BUFFER_OPS
from primus.kernels import fused
from primus.kernels.fused import Heads
from primus.kernels.fused.cases import Shapes


@pytest.fixture
def smollm2(monkeypatch):
    """Gives SmolLM2 135M's shapes on 8 ranks. No width is a power of two, and a slice of the keys is part of a head."""
    monkeypatch.setenv(NO_BUFFER_OPS.name, NO_BUFFER_OPS.value)  # as in a run
    arch = api.plan(["task=plan"]).config.hw.arch if local_gpus() else None
    return Shapes(2, 37, 576, 1536, Heads(9, 3, 64, 8), groups=8, arch=arch)


@pytest.fixture
def qwen3(smollm2):
    """Gives shapes with Qwen3's rotary embedding and norms, packed positions, and heads of no power of two."""
    return dataclasses.replace(smollm2, heads=Heads(6, 2, 96, 2), is_qwen3=True, is_packed=True)


@pytest.fixture(params=["inductor", pytest.param("triton", marks=pytest.mark.gpu)])
def implementation(request):
    """Gives the twins with the CPU, and Triton's operators with the GPU."""
    return fused.operators(request.param), "cuda" if request.param == "triton" else "cpu"
