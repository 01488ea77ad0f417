"""What the Triton kernels compile to, the bytes that they move, and the addresses that they reach."""

import dataclasses
import mmap
import re

import numpy as np
import pytest
import torch

from primus.kernels import fused
from primus.kernels.fused import Cast
from primus.kernels.fused.cases import cases, shapes_of
from tests.support.configs import resolved
from tests.support.softgpu.counts import take_counts

pytestmark = [pytest.mark.gpu, pytest.mark.software_only, pytest.mark.slow]

OTHER_MODELS = ("llama3_8b", "llama3_70b", "qwen3_0.6b", "qwen3_8b", "qwen3_30b_a3b", "deepseek_v3_16b")


def launch_all(shapes):
    for case in cases(shapes, torch.device("cuda")):
        case.call(fused.operators("triton"), case.fp8_type and Cast(case.fp8_type), *case.inputs)


@pytest.mark.parametrize(
    "model",
    [
        "llama3_405b",
        pytest.param("qwen3_32b", marks=pytest.mark.one_card(name="mi300x")),
        *(pytest.param(name, marks=pytest.mark.exhaustive) for name in OTHER_MODELS),
    ],
)
def test_at_real_widths_no_kernel_spills_or_moves_single_values_or_is_atomic(smollm2, model, monkeypatch):
    from triton.compiler import CompiledKernel

    from tests.support.softgpu.ttir import Kernel

    launched = set()
    monkeypatch.setattr(CompiledKernel, "launch_metadata", lambda compiled, *_: launched.add(compiled))
    monkeypatch.setattr(Kernel, "launch", lambda *_: None)
    config = resolved(f"model={model} hw=mi355x nodes=2 task=plan tune=false")
    launch_all(dataclasses.replace(shapes_of(config), batch=1, tokens=2, arch=smollm2.arch))
    assert len({each.name for each in launched}) == (6 if config.model.has_latent_attention else 8)
    for kernel in launched:
        narrow = set(re.findall(r"global_(?:load|store)_\w*(?:byte|short)\w*|\w+_atomic_\w+", kernel.asm["amdgcn"]))
        assert (kernel.name, kernel.n_spills, narrow) == (kernel.name, 0, set())


@pytest.mark.one_card(name="mi300x")
def test_each_operator_moves_the_bytes_of_its_inputs_and_of_the_layouts_that_are_asked_for(smollm2):
    """The figures are bytes for each value of the result, or of the product in SwiGLU. BF16 takes 2, and FP8 1."""
    budget = {  # with rows only and with both layouts, given the scale; and with both from the current scale
        "the repeated norm": (3, 4, 6),
        "the norm": (3, 5, 6),
        "the residual sum and norm": (7, 9, 10),
        "the norm's backward pass with a cast": (9, 11, 12),
        "SwiGLU": (5, 6, 10),
        "SwiGLU's backward pass": (9, 11, 17),  # one of them is the product's
        "the rotary embedding's backward pass": (3, 4, 6),
    }
    widths = {"SwiGLU": 1536, "SwiGLU's backward pass": 1536, "the rotary embedding's backward pass": 960}
    shapes, scale, moved = dataclasses.replace(smollm2, batch=8, tokens=32), torch.ones((), device="cuda"), {}
    for case in (each for each in cases(shapes, torch.device("cuda")) if each.name in budget):
        moved[case.name] = ()
        for to in (Cast(case.fp8_type, scale, columns=False), Cast(case.fp8_type, scale), Cast(case.fp8_type)):
            take_counts()
            case.call(fused.operators("triton"), to, *case.inputs)
            moved[case.name] += (round(take_counts().total("fused_").bytes / (256 * widths.get(case.name, 576))),)
    assert moved == budget


@pytest.mark.one_card(name="mi300x")
def test_the_last_tile_of_over_two_billion_values_is_addressed_in_64_bits(smollm2, monkeypatch):
    """Each launch is repeated for the last program of far more tokens. An offset that overflowed would be negative."""
    from tests.support.softgpu.ttir import Kernel

    launch, repeated = Kernel.launch, []
    untouched = np.frombuffer(mmap.mmap(-1, 1 << 38, mmap.MAP_PRIVATE | 0x4000), np.uint8)  # 0x4000 is MAP_NORESERVE

    def with_more_tokens(kernel, grid, arguments):
        for factor in (3 << shift for shift in range(11, 17)):  # for each width, one gives 2**31 to 2**32 values
            larger = (grid[0], grid[1] * factor, 1) if grid[1] > 1 else (grid[0] * factor, 1, 1)
            given = [untouched if np.ndim(each) else each * factor if each == 128 else each for each in arguments]
            launch(kernel, larger, given, first=larger[0] * larger[1] - 1)
        repeated.append(kernel)

    monkeypatch.setattr(Kernel, "launch", with_more_tokens)
    launch_all(dataclasses.replace(smollm2, tokens=64))
    assert len(repeated) > 20
