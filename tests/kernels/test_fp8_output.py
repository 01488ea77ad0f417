"""The output layer in FP8, against PyTorch's own cross-entropy in float32."""

import pytest
import torch
from torch.nn import functional

from primus import api
from primus.kernels import fp8_output
from primus.kernels.checks import check_fp8
from primus.kernels.comparison import relative_error
from primus.kernels.fp8_output import OutputTypes
from primus.kernels.fp8_output_check import output_layer
from primus.kernels.fused.formats import fp8_types
from primus.kernels.fused_loss import RowChanges, linear_cross_entropy

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def types_of(device):
    arch = torch.cuda.get_device_properties(0).gcnArchName.partition(":")[0] if device == "cuda" else None
    return OutputTypes(*fp8_types(arch))


def problem(device, dim=200):
    """Returns operands of sizes that FP8 GEMMs do not take, with four very large channels as a trained model has."""
    generator = torch.Generator().manual_seed(0)
    hidden, weight = torch.randn(3, 20, dim, generator=generator), torch.randn(101, dim, generator=generator) / 40
    hidden[..., 7::50] *= 60
    labels = torch.randint(101, (3, 20), generator=generator)
    labels[1, 5:] = -100
    return hidden.to(device).requires_grad_(), weight.to(device).requires_grad_(), labels.to(device)


def summed(logits, labels):
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")


def assert_within_fp8_rounding(found, expected, leaves):
    """Compares two losses and their gradients. Rounding to E5M2 and to E4M3 makes an error of about 6%."""
    assert found.item() == pytest.approx(expected.item(), rel=2e-3)
    for ours, theirs in zip(*(torch.autograd.grad(each / 7, leaves) for each in (found, expected)), strict=True):
        assert 1e-3 < relative_error(ours, theirs) < 0.08


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("rows", [20, None])
def test_the_loss_and_its_gradients_are_off_by_fp8s_rounding(device, rows):
    hidden, weight, labels = problem(device)
    found = linear_cross_entropy(hidden, weight, labels, rows=rows, fp8=types_of(device))
    assert_within_fp8_rounding(found, summed(hidden @ weight.T, labels), (hidden, weight))


@pytest.mark.parametrize("device", DEVICES)
def test_it_takes_a_bias_a_soft_cap_and_changed_rows_of_a_frozen_weight(device):
    hidden, weight, labels = problem(device)
    weight, bias, tokens = weight.detach(), torch.linspace(-1, 1, 101, device=device), labels[0, :3].unique()
    values = torch.full_like(weight[tokens], 0.01).requires_grad_()
    options = {"bias": bias, "softcap": 9.0, "changes": RowChanges(tokens, values), "sparse": True, "rows": 16}
    found = linear_cross_entropy(hidden, weight, labels, fp8=types_of(device), **options)
    logits = 9 * torch.tanh(functional.linear(hidden, weight.index_add(0, tokens, values), bias) / 9)
    assert_within_fp8_rounding(found, summed(logits, labels), (hidden, values))


@pytest.mark.parametrize(
    ("device", "compiled"),
    [("cpu", False), pytest.param("cuda", True, marks=[pytest.mark.gpu, pytest.mark.one_card(name="mi300x")])],
)
def test_large_channels_add_little_to_the_error_of_the_logits(device, compiled):
    hidden, weight, _ = problem(device, dim=192)
    hidden, weight, types = hidden.detach().flatten(0, 1)[:48], weight.detach()[:96], types_of(device)
    kernels = fp8_output.Fp8Kernels(types, None, compiled=compiled, any_rows=False)
    channels, table = kernels.cast_weight(weight, hidden)
    states = kernels.cast_hidden(hidden, channels)
    logits = fp8_output.multiply(states, table, torch.float32)

    def rounded(matrix):
        scale = torch.finfo(types.values).max / matrix.abs().max()
        return (matrix * scale).to(types.values).float() / scale

    exact = hidden @ weight.T
    assert relative_error(logits, exact) < relative_error(rounded(hidden) @ rounded(weight).T, exact) / 5


def test_without_gradients_the_output_layer_is_not_rounded():
    hidden, weight, labels = problem("cpu")
    with torch.no_grad():
        found = linear_cross_entropy(hidden, weight, labels, fp8=types_of("cpu"))
        torch.testing.assert_close(found, summed(hidden @ weight.T, labels))


def test_the_start_up_check_passes_the_output_layer_and_catches_a_wrong_gemm(monkeypatch):
    config = api.plan(["precision=fp8", "precision.output=true", "task=plan"]).config
    (path,) = output_layer(config, torch.device("cpu"))
    assert check_fp8(path).passed
    right = fp8_output.multiply
    monkeypatch.setattr("primus.kernels.fused_loss.multiply", lambda *operands: 1.03 * right(*operands))
    assert not check_fp8(path).passed
