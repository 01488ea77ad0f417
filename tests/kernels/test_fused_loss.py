"""The fused loss against PyTorch's own cross-entropy."""

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from primus.kernels.fused_loss import RowChanges, label_log_probabilities, linear_cross_entropy

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def problem(device, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    hidden, weight = torch.randn(3, 20, 16, generator=generator), torch.randn(101, 16, generator=generator)
    labels = torch.randint(101, (3, 20), generator=generator)
    labels[1, 5:] = -100
    return hidden.to(device, dtype).requires_grad_(), weight.to(device, dtype).requires_grad_(), labels.to(device)


def plain(hidden, weight, labels):
    return functional.cross_entropy((hidden @ weight.T).float().flatten(0, 1), labels.flatten(), reduction="sum")


def with_gradients(loss, hidden, weight):
    return loss, *torch.autograd.grad(loss / 7, (hidden, weight))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("rows", "compiled"), [(1, False), (7, False), (None, False), pytest.param(20, True, marks=pytest.mark.slow)]
)
def test_the_fused_loss_matches_the_plain_loss_in_value_and_gradients(device, rows, compiled):
    hidden, weight, labels = problem(device)
    fused = linear_cross_entropy(hidden, weight, labels, rows=rows, compiled=compiled)
    expected = with_gradients(plain(hidden, weight, labels), hidden, weight)
    torch.testing.assert_close(with_gradients(fused, hidden, weight), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("rows", "compiled"), [(7, False), (None, False), pytest.param(20, True, marks=pytest.mark.thorough)]
)
def test_the_fused_loss_takes_a_bias_and_a_soft_cap(device, rows, compiled):
    hidden, weight, labels = problem(device)
    bias = torch.linspace(-2, 2, len(weight), device=device, requires_grad=True)
    fused = linear_cross_entropy(hidden, weight, labels, rows=rows, compiled=compiled, bias=bias, softcap=3.0)
    logits = 3 * torch.tanh(functional.linear(hidden, weight, bias) / 3)
    usual = functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
    torch.testing.assert_close(
        *([loss, *torch.autograd.grad(loss / 7, (hidden, weight, bias))] for loss in (fused, usual))
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("rows", [7, None, "by label"])
def test_changed_rows_of_a_frozen_layer_get_their_own_gradient(device, rows):
    hidden, weight, labels = problem(device)
    tokens, values = labels[0, :3].unique(), torch.ones_like(weight[: len(labels[0, :3].unique())]).detach()
    options = {"changes": RowChanges(tokens, values.requires_grad_()), "softcap": 9.0}
    if rows == "by label":
        fused = -label_log_probabilities(hidden, weight.detach(), labels, **options).sum()
    else:
        fused = linear_cross_entropy(hidden, weight.detach(), labels, rows=rows, sparse=True, **options)
    logits = 9 * torch.tanh(hidden @ weight.index_add(0, tokens, values).T / 9)
    usual = functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
    torch.testing.assert_close(with_gradients(fused, hidden, values), with_gradients(usual, hidden, values))


@pytest.mark.parametrize("device", DEVICES)
def test_in_bf16_the_fused_loss_is_as_near_to_float32_as_the_plain_loss_is(device):
    hidden, weight, labels = problem(device, torch.bfloat16)
    exact = with_gradients(plain(hidden.float(), weight.float(), labels), hidden, weight)
    fused = with_gradients(linear_cross_entropy(hidden, weight, labels, rows=2), hidden, weight)
    usual = with_gradients(plain(hidden, weight, labels), hidden, weight)
    for ours, theirs, truth in zip(fused, usual, exact, strict=True):
        assert (ours - truth).float().norm() <= 1.5 * (theirs - truth).float().norm()


def test_no_tensor_is_as_large_as_the_full_logits():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            out = operation(*args, **(kwargs or {}))
            self.size = max(self.size, out.numel() if isinstance(out, torch.Tensor) else 0)
            return out

    hidden, weight, labels = problem("cpu")
    with Largest() as largest:
        linear_cross_entropy(hidden, weight, labels, rows=16).backward()
    assert largest.size == weight.numel() < labels.numel() * len(weight)


@pytest.mark.parametrize("rows", [2, None], ids=["chunks", "one chunk"])
def test_a_second_backward_pass_gives_the_same_gradients(rows):
    hidden, weight = torch.randn(6, 4, requires_grad=True), torch.randn(9, 4, requires_grad=True)
    loss = 3 * linear_cross_entropy(hidden, weight, torch.arange(6), rows=rows)
    first = [each.clone() for each in torch.autograd.grad(loss, [hidden, weight], retain_graph=True)]
    torch.testing.assert_close(list(torch.autograd.grad(loss, [hidden, weight])), first)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize(
    ("rows", "compiled"), [(7, False), (None, False), pytest.param(16, True, marks=pytest.mark.thorough)]
)
def test_sparse_labels_and_a_frozen_weight_change_nothing(device, rows, compiled, is_frozen):
    hidden, weight, labels = problem(device)
    trained = (hidden,) if is_frozen else (hidden, weight)
    weight.requires_grad_(not is_frozen)
    for kept in (labels, labels.masked_fill(labels % 3 > 0, -100), torch.full_like(labels, -100)):
        losses = (
            linear_cross_entropy(hidden, weight, kept, rows=rows, compiled=compiled, sparse=True),
            plain(hidden, weight, kept),
        )
        torch.testing.assert_close(*((loss, *torch.autograd.grad(loss / 7, trained)) for loss in losses))


def test_the_output_layer_is_computed_only_for_the_labels_that_count():
    hidden, weight, labels = problem("cpu")
    labels[:, 8:], labels[1] = -100, -100
    with FlopCounterMode(display=False) as counter:
        linear_cross_entropy(hidden, weight.detach(), labels, sparse=True).backward()
    assert counter.get_total_flops() == 2 * (2 * 16 * weight.numel())  # 16 labels' logits, and the input's gradient


@pytest.mark.parametrize("device", DEVICES)
def test_each_labels_log_probability_has_its_own_gradient(device, monkeypatch):
    monkeypatch.setattr("primus.kernels.fused_loss.FROZEN_CHUNK_ROWS", 16)
    hidden, weight, labels = problem(device)
    expected = -functional.cross_entropy((hidden @ weight.T).transpose(1, 2), labels, reduction="none")
    found, importance = label_log_probabilities(hidden, weight, labels), torch.randn_like(expected)
    torch.testing.assert_close(
        *((each, *with_gradients((each * importance).sum(), hidden, weight)) for each in (found, expected))
    )
