"""MXFP4's emulation against the format's definition and torchao, and Primus-Turbo's kernels against the emulation."""

import importlib

import pytest
import torch
from torch.nn.functional import linear

from primus.hardware.detect import local_gpus
from primus.hardware.match import precisions_of
from primus.kernels import mxfp4, turbo, turbo_ops
from primus.kernels.catalog import is_installed
from primus.kernels.comparison import TOLERANCES, forward_and_backward
from primus.kernels.mxfp4_emulation import rounded
from tests.support.compiling import keeping, one_graph, worst_error

BF16 = TOLERANCES[torch.bfloat16]
GEMM = "primus_turbo.pytorch.kernels.gemm.gemm_fp4_impl"


@pytest.fixture
def device(device):
    if not is_installed("turbo") or (device == "cuda" and "mxfp4" not in precisions_of(local_gpus()[0])):
        pytest.skip("needs Primus-Turbo on gfx950")
    return device


@pytest.fixture
def library(stand_ins):
    return importlib.import_module("primus_turbo.pytorch.ops.quantization")


def noise(*shapes, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).bfloat16().to(device) for shape in shapes]


def by_torchao(x):
    from torchao.prototype.mx_formats.config import ScaleCalculationMode
    from torchao.prototype.mx_formats.mx_tensor import MXTensor

    cast = MXTensor.to_mx(x.float().contiguous(), torch.float4_e2m1fn_x2, 32, ScaleCalculationMode.EVEN)
    return cast.dequantize(torch.float32)


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ([6, 0.25, 0.26, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -5.01], [6, 0, 0.5, 1, 1, 2, 2, 4, 4, -6]),  # ties go to even
        ([6.99, 0.5], [6, 0.5]),
        ([7, 0.5, 1.1], [8, 0, 1]),  # from 7, the scale doubles
        ([0], [0]),
    ],
)
@pytest.mark.parametrize("scale", [2.0**-40, 1, 2.0**30])
def test_a_block_rounds_to_the_values_of_e2m1(given, wanted, scale):
    given, wanted = (torch.tensor([each + [0.0] * (32 - len(each))]) * scale for each in (given, wanted))
    assert torch.equal(rounded(given, "rows"), wanted)


def test_a_value_that_is_not_finite_is_not_hidden():
    for bad in (torch.nan, torch.inf):
        assert not rounded(torch.tensor([[bad] + [1.0] * 31]), "rows").isfinite().all()


def test_the_emulated_layer_is_amds_recipe_on_torchaos_rounding():
    rows, weight, gradient = noise((64, 96), (32, 96), (64, 32))
    hadamard = torch.ones(1, 1)
    for _ in range(4):
        hadamard = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), hadamard)
    rotation = torch.block_diag(*[hadamard / 4] * 4)
    # A square's largest value, put into each of its rows, gives the rows the square's scale.
    weight[:, ::32] = weight.view(32, 3, 32).abs().amax((0, 2))
    square = by_torchao(weight)
    rotated_gradient, rotated_rows = (by_torchao((rotation @ each.float()).T) for each in (gradient, rows))
    wanted = [by_torchao(rows) @ square.T, by_torchao(gradient) @ square, rotated_gradient @ rotated_rows.T]
    got = forward_and_backward(mxfp4.with_gradient(gradient, mxfp4.linear(emulated=True).multiply), [rows, weight])
    assert all(map(torch.equal, got, (each.bfloat16() for each in wanted)))


@pytest.mark.parametrize("tokens", [256, 37])
def test_turbos_kernels_are_one_graph_with_the_emulations_results(device, tokens):
    inputs = noise((tokens, 160), (96, 160), device=device)
    got = forward_and_backward(
        one_graph(keeping(turbo.GEMM_OPS, mxfp4.linear(emulated=False).multiply), device), inputs
    )
    assert worst_error(got, forward_and_backward(mxfp4.linear(emulated=True).multiply, inputs)) < 1e-3
    assert worst_error(got, forward_and_backward(linear, inputs)) > 0.1


@pytest.mark.parametrize("shuffled", [False, True])
def test_the_fakes_have_the_real_outputs_shapes(device, shuffled):
    def checked(op, *arguments):
        torch.library.opcheck(op, (*arguments, shuffled), test_utils="test_faketensor")
        return op(*arguments, shuffled)

    rows, weight = noise((64, 160), (96, 160), device=device)
    x, w = checked(turbo_ops.mxfp4_cast, rows, "input", False), checked(turbo_ops.mxfp4_cast, weight, "weight", True)
    checked(turbo_ops.mxfp4_mm, *x, *w[:2])


def test_a_transpose_is_cast_only_for_a_gradient_that_is_wanted(library):
    multiply, (rows, weight) = mxfp4.linear(emulated=False).multiply, noise((32, 64), (32, 64))
    library.recipes.clear()
    forward_and_backward(lambda rows: multiply(rows, weight), [rows])
    with torch.no_grad():
        multiply(rows, weight.requires_grad_())
    assert [len(directions) for directions in library.recipes] == [1, 2, 1, 1, 1]


FAULTS = {
    "one operand is not rotated": lambda recipe: recipe._replace(use_rht=recipe.use_rht and recipe.shuffle_out),
    "the values are not in tiles": lambda recipe: recipe._replace(shuffle_out=False),
}


@pytest.mark.parametrize("fault", [None, *FAULTS])
def test_the_start_up_checks_operands_show_a_fault_and_no_rounding(library, monkeypatch, fault):
    multiply, packed = mxfp4.linear(emulated=False).multiply, library._packed
    monkeypatch.setattr(library, "_packed", lambda x, recipe: packed(x, FAULTS[fault](recipe) if fault else recipe))
    *inputs, gradient = mxfp4.exact_operands(100, torch.empty(64, 96, dtype=torch.bfloat16))
    error = worst_error(
        *(forward_and_backward(mxfp4.with_gradient(gradient, each), inputs) for each in (multiply, linear))
    )
    assert error > 0.5 if fault else error == 0


def test_a_version_whose_kernels_do_not_fit_takes_a_slower_way(library, monkeypatch):
    kernel, inputs = importlib.import_module(GEMM).gemm_fp4_impl, noise((37, 160), (96, 160))
    monkeypatch.setattr(f"{GEMM}.gemm_fp4_impl", lambda *given, preshuffled, **named: kernel(*given, **named))
    with pytest.warns(UserWarning, match="through hipBLASLt's GEMM.* With AITER's GEMM, its output is off"):
        gemm = mxfp4.linear(emulated=False)
    results = [forward_and_backward(each.multiply, inputs) for each in (gemm, mxfp4.linear(emulated=True))]
    assert (worst_error(*results) < 1e-3, gemm.breaks_graph) == (True, False)

    mxfp4.linear.cache_clear()
    monkeypatch.delattr(f"{GEMM}.gemm_fp4_impl")
    with pytest.warns(UserWarning, match="through Turbo's public function.*ImportError"):
        assert mxfp4.linear(emulated=False).breaks_graph
