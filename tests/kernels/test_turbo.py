"""Primus-Turbo's GEMMs as custom operators, against BF16 on values that FP8 holds exactly."""

import importlib

import pytest
import torch
from torch.nn.functional import linear, pad

from primus.hardware.detect import local_gpus
from primus.hardware.match import precisions_of
from primus.kernels import turbo, turbo_ops
from primus.kernels.catalog import is_installed
from primus.kernels.comparison import TOLERANCES, forward_and_backward, powers_of_two
from primus.kernels.fp8_linear import down_projection
from primus.kernels.grouped_mm import grouped_mm_kernel
from tests.support.compiling import keeping, one_graph, worst_error
from tests.support.configs import resolved

BF16 = TOLERANCES[torch.bfloat16]
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


@pytest.fixture
def device(device, request):
    if not is_installed("turbo"):
        pytest.skip("needs Primus-Turbo")
    if (
        device == "cuda"
        and "mx" in request.node.callspec.params.values()
        and "mxfp8" not in precisions_of(local_gpus()[0])
    ):
        pytest.skip("this GPU has no MXFP8")
    return device


@pytest.fixture
def library(stand_ins):
    return importlib.import_module("primus_turbo.pytorch.ops")


def exact(device, *shapes):
    generator = torch.Generator(device)
    return [powers_of_two(torch.empty(shape, dtype=torch.bfloat16, device=device), generator) for shape in shapes]


def linear_inputs(device):
    return exact(device, (64, 96), (32, 96)) if device == "cpu" else exact(device, (1024, 576), (2048, 576))


def padded(multiply, counts):
    return lambda rows, weights: multiply(pad(rows, (0, 0, 0, 16)), weights, counts)[: len(rows)]


@pytest.mark.parametrize("scaling", ["tensorwise", "rowwise", "mx"])
def test_a_linear_layer_is_one_graph_with_bf16s_output_and_gradients(device, scaling):
    gemm, inputs = turbo.linear(scaling), linear_inputs(device)
    got = forward_and_backward(one_graph(keeping(turbo.GEMM_OPS, gemm.multiply), device), inputs)
    assert worst_error(got, forward_and_backward(linear, inputs)) < BF16


@pytest.mark.parametrize("scaling", [None, "tensorwise", "rowwise"])
def test_a_grouped_gemm_is_one_graph_for_any_number_of_rows(device, scaling):
    multiply = one_graph(grouped_mm_kernel("turbo_fp8" if scaling else "turbo", scaling), device)

    def dynamic(rows, weights, counts):
        torch._dynamo.mark_dynamic(rows, 0)
        return multiply(rows, weights, counts)

    for stance, sizes in (("default", [32, 0, 48]), ("fail_on_recompile", [16, 144, 0])):
        inputs = exact(device, (sum(sizes), 256), (3, 128, 256))
        counts = torch.tensor(sizes, dtype=torch.int32, device=device)
        with torch.compiler.set_stance(stance):
            got = forward_and_backward(padded(dynamic, counts), inputs)
        assert worst_error(got, forward_and_backward(padded(grouped_mm_kernel("loop"), counts), inputs)) < BF16


@pytest.mark.parametrize("scaling", [None, "tensorwise"])
def test_a_rank_may_have_a_single_expert(device, scaling):
    inputs, counts = exact(device, (48, 256), (1, 128, 256)), torch.tensor([48], device=device)
    got = forward_and_backward(padded(turbo.grouped(scaling).multiply, counts), inputs)
    assert worst_error(got, forward_and_backward(lambda rows, weights: rows @ weights[0].T, inputs)) < BF16


def test_gfx942_multiplies_without_transposed_copies(library, monkeypatch):
    monkeypatch.setattr("primus_turbo.pytorch.core.utils.is_gfx942", lambda: True)
    counts, inputs = torch.tensor([64]), linear_inputs("cpu")
    gemms = turbo.linear("tensorwise"), turbo.grouped("tensorwise")
    assert [gemm.breaks_graph for gemm in gemms] == [False, False]
    for multiply in (gemms[0].multiply, lambda rows, weight: gemms[1].multiply(rows, weight[None], counts)):
        assert worst_error(forward_and_backward(multiply, inputs), forward_and_backward(linear, inputs)) < BF16


@pytest.mark.parametrize("scaling", ["tensorwise", "rowwise", "mx"])
def test_the_fakes_have_the_real_outputs_shapes_and_strides(device, scaling):
    from primus_turbo.pytorch.core.low_precision import float8_e4m3 as dtype

    def checked(op, *arguments):
        torch.library.opcheck(op, arguments, test_utils="test_faketensor")
        return op(*arguments)

    inputs = linear_inputs(device)
    if scaling == "mx":
        x, w = (checked(turbo_ops.mx_cast, each, dtype, False)[:2] for each in inputs)
    else:
        x, w = (checked(turbo_ops.cast, each, dtype, scaling, -1) for each in inputs)
        kept = checked(turbo_ops.cast, inputs[0], dtype, scaling, -2)
        lengths, offsets = (torch.tensor(each, device=device) for each in ([len(x[0])], [0, len(x[0])]))
        stacked = checked(turbo_ops.cast, inputs[1][None], dtype, scaling, -1)
        checked(turbo_ops.grouped_mm, x[0], stacked[0], [x[1], stacked[1]], lengths, offsets, scaling, True)
        checked(turbo_ops.grouped_weight_grad, kept[0], kept[0], [kept[1], kept[1]], lengths, offsets, scaling)
    checked(turbo_ops.fp8_mm, *x, *w, scaling, "NTN")


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("kept", "gemms"), [(turbo.GEMM_OPS, 3), ((), 4)], ids=["selective", "full"])
def test_a_policy_that_keeps_gemms_does_not_repeat_them(library, compiled, kept, gemms):
    multiply = turbo.linear("tensorwise").multiply
    layer = keeping(kept, lambda rows, weight: multiply(rows, weight).sin())
    library.calls.clear()
    forward_and_backward(one_graph(layer, "cpu") if compiled else layer, linear_inputs("cpu"))
    assert len(library.calls) == gemms


@pytest.mark.parametrize("scaling", ["tensorwise", "rowwise"])
def test_a_compiled_layer_keeps_its_input_in_fp8_and_no_copy_of_its_weight(library, scaling):
    rows, weight = linear_inputs("cpu")
    multiply, weight = turbo.linear(scaling).multiply, torch.nn.Parameter(weight)
    out = one_graph(lambda rows: multiply(rows * 2, weight), "cpu")(rows.requires_grad_())
    large = [each for each in out.grad_fn.saved_tensors if each.numel() >= weight.numel()]
    assert [(each.numel(), each.dtype) for each in large if each.data_ptr() != weight.data_ptr()] == [(64 * 96, E4M3)]


@pytest.mark.parametrize(("scaling", "casts"), [("tensorwise", 4), ("rowwise", 6), ("mx", 3)])
def test_no_operand_is_cast_more_often_than_its_gemms_need(library, scaling, casts):
    multiply = turbo.linear(scaling).multiply
    library.casts.clear()
    forward_and_backward(multiply, linear_inputs("cpu"))
    assert len(library.casts) == casts


@pytest.mark.parametrize(("precision", "tolerance"), [("fp8", 2**-7), ("fp8_rowwise", 0.06)])
def test_a_linear_layer_rounds_as_torchaos_does(library, precision, tolerance):
    """Rowwise, torchao's scales are powers of two, so that the two round independently, each by about 3.6%."""
    from torchao.float8 import Float8LinearConfig

    torch.manual_seed(0)
    config, inputs = resolved(f"precision={precision}"), [torch.randn(n, 96).bfloat16() for n in (64, 64, 32)]
    ours, torchaos = (down_projection(config, name) for name in ("turbo", "torchao"))
    library.casts.clear()
    assert worst_error(forward_and_backward(ours, inputs), forward_and_backward(torchaos, inputs)) < tolerance
    recipe = Float8LinearConfig.from_recipe_name(config.precision.scaling)
    assert dict(library.casts) == {
        (64, 96): recipe.cast_config_input.target_dtype,
        (32, 96): recipe.cast_config_weight.target_dtype,
        (64, 32): recipe.cast_config_grad_output.target_dtype,
    }


def test_a_version_with_other_kernels_is_called_through_its_public_functions(library, monkeypatch):
    kernels = "primus_turbo.pytorch.kernels"
    monkeypatch.delattr(f"{kernels}.gemm.gemm_fp8_impl.gemm_fp8_impl")
    monkeypatch.setattr(f"{kernels}.grouped_gemm.grouped_gemm_fp8_impl.grouped_gemm_fp8_impl", lambda a, b: None)
    with pytest.warns(UserWarning, match="cuts compiled blocks in two") as said:
        assert (turbo.linear("mx").breaks_graph, turbo.grouped("rowwise").breaks_graph) == (True, True)
    assert ["ImportError" in str(said[0].message), "TypeError" in str(said[1].message)] == [True, True]
    inputs, counts = linear_inputs("cpu"), torch.tensor([64])
    experts = padded(grouped_mm_kernel("turbo_fp8", "rowwise"), counts)
    for multiply in (turbo.linear("mx").multiply, lambda rows, weight: experts(rows, weight[None])):
        assert worst_error(forward_and_backward(multiply, inputs), forward_and_backward(linear, inputs)) < BF16


def test_unused_rows_are_cleared_only_if_turbo_lacks_the_kernel_beneath(library, monkeypatch):
    (rows, weights), counts = exact("cpu", (48, 64), (2, 32, 64)), torch.tensor([5, 11])
    assert turbo.grouped_without_clearing()(rows, weights, counts)[16:].isnan().all()
    turbo.grouped_without_clearing.cache_clear()
    monkeypatch.delattr("primus_turbo.triton.grouped_gemm.grouped_gemm_kernel.grouped_gemm_triton_kernel")
    with pytest.warns(UserWarning, match="clears DeepEP's unused rows.*ImportError"):
        assert not turbo.grouped_without_clearing()(rows, weights, counts)[16:].any()
