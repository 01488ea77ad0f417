"""The convolution and the scans, against their definitions on each document alone."""

import math
import sys
from functools import partial

import pytest
import torch
from torch.nn import functional

from primus.kernels.comparison import forward_and_backward, relative_error
from primus.kernels.recurrent.convolution import causal_convolution
from primus.kernels.recurrent.scans import gated_delta_rule, state_space_prefill, state_space_scan
from primus.kernels.recurrent.shapes import Scan
from primus.kernels.recurrent_benchmark import scan_inputs, scan_kernel
from tests.support.softgpu import machine

CPU = torch.device("cpu")
LENGTHS = [[1, 1, 62, 70, 406], [540]]
"""Documents of one token, that end with a chunk, that end inside one, and that cross into another segment."""


def positions_of(lengths, device=CPU):
    return torch.tensor([[place for size in sample for place in range(size)] for sample in lengths], device=device)


def by_token(q, k, v, g, beta, *, corrects):
    """Returns the output and the last state of the recurrence as the papers define it, in float64."""
    q, k = (each.repeat_interleave(v.shape[2] // q.shape[2], 2) for each in (q, k))
    state, outputs = torch.zeros(len(v), v.shape[2], k.shape[3], v.shape[3], dtype=torch.float64), []
    for query, key, value, decay, strength in zip(
        *(each.double().unbind(1) for each in (q, k, v, g, beta)), strict=True
    ):
        state = state * decay.exp()[..., None]
        written = value - (key[..., None] * state).sum(-2) if corrects else value
        state = state + key[..., None] * (strength[..., None] * written)[..., None, :]
        outputs.append((query[..., None] * state).sum(-2))
    return torch.stack(outputs, 1).float(), state.float()


def one_by_one(compute, *inputs):
    def sample(row, lengths):
        documents = zip(*(each[row, None].split(lengths, 1) for each in inputs), strict=True)
        return torch.cat([compute(*each) for each in documents], 1)

    return torch.cat([sample(*each) for each in enumerate(LENGTHS)])


def largest_error(ours, theirs, inputs):
    return max(map(relative_error, forward_and_backward(ours, inputs), forward_and_backward(theirs, inputs)))


@pytest.mark.parametrize("channels", [1, 8])
def test_the_delta_rule_gives_each_document_what_it_would_get_alone(channels):
    torch.manual_seed(0)
    q, k, v = torch.randn(2, 540, 2, 8), torch.randn(2, 540, 2, 8), torch.randn(2, 540, 4, 6)
    g = -torch.rand(2, 540, 4, channels) * torch.tensor([1e-3, 0.05, 1, 30])[:, None]

    def defined(q, k, *others):
        unit = partial(functional.normalize, dim=-1)
        return by_token(unit(q) / math.sqrt(8), unit(k), *others, corrects=True)[0]

    ours = partial(gated_delta_rule, "plain", positions_of(LENGTHS))
    assert largest_error(ours, partial(one_by_one, defined), [q, k, v, g, 2 * torch.rand(2, 540, 4)]) < 1e-5


def test_mamba_2s_scan_gives_each_document_what_it_would_get_alone():
    torch.manual_seed(0)
    inputs = [torch.randn(2, 540, 4, 6), torch.rand(2, 540, 4), torch.randn(2, 540, 2, 8), torch.randn(2, 540, 2, 8)]
    rate = -torch.tensor([1e-3, 0.05, 1, 128])

    def defined(rate, x, dt, b, c):
        return by_token(c, b, x, (dt * rate)[..., None], dt, corrects=False)

    def alone(*all_inputs):
        return one_by_one(lambda *each: defined(all_inputs[-1], *each)[0], *all_inputs[:-1])

    assert largest_error(partial(state_space_scan, "plain", positions_of(LENGTHS)), alone, [*inputs, rate]) < 1e-5
    assert relative_error(state_space_prefill(*inputs, rate)[1], defined(rate, *inputs)[1].mT) < 1e-5


def test_the_convolution_reads_no_token_of_another_document():
    def alone(x, weight, bias):
        convolve = partial(functional.conv1d, weight=weight[:, None], bias=bias, groups=6)
        return one_by_one(lambda own: convolve(functional.pad(own.mT, (3, 0))).mT, x)

    inputs = [torch.randn(2, 540, 6), torch.randn(6, 4), torch.randn(6)]
    assert largest_error(partial(causal_convolution, positions=positions_of(LENGTHS)), alone, inputs) < 1e-5


def test_a_scan_keeps_little_more_than_its_inputs():
    x, dt, b, c, rate = (
        torch.ones(1, 2048, 4, 64),
        torch.ones(1, 2048, 4),
        *torch.ones(2, 1, 2048, 1, 64),
        -torch.ones(4),
    )
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each.nbytes), lambda _: None):
        state_space_scan("plain", None, x.requires_grad_(), dt, b, c, rate)
    assert x.nbytes < sum(kept) < 1.2 * (x.nbytes + b.nbytes + c.nbytes)


@pytest.fixture
def libraries(monkeypatch, tmp_path):
    """Gives a software GPU the real libraries, from the imitation of AMD's image. It tunes none of their kernels."""
    if not machine.is_in_use():
        return
    if not (packages := next(machine.ROOT.glob(".image/lib/*/site-packages"), None)):
        pytest.skip("needs `make .image/.installed`")
    for name in ("fla", "mamba_ssm"):
        (tmp_path / name).symlink_to(packages / name)
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("fla.layers", "fla.models"):  # they take seconds to import, and fla does without them
        monkeypatch.setitem(sys.modules, name, None)
    from triton.runtime.autotuner import Autotuner

    def cheapest_only(tuner, *args, stock=Autotuner.__init__, **options):
        stock(tuner, *args, **options)
        tuner.configs = [min(tuner.configs, key=lambda each: (math.prod(each.kwargs.values()), -each.num_warps))]

    monkeypatch.setattr(Autotuner, "__init__", cheapest_only)


@pytest.mark.gpu
@pytest.mark.one_card
@pytest.mark.parametrize("rule", ["delta", "mamba2", pytest.param("delta_by_channel", marks=pytest.mark.exhaustive)])
def test_a_librarys_kernel_agrees_with_the_plain_scan_and_neither_waits_for_the_device(libraries, rule):
    scan, device = Scan(rule, 2, 1, 16, 16), torch.device("cuda", 0)
    load = partial(scan_kernel, scan, positions_of([[1, 1, 1, 61, 70, 16]], device))
    inputs = scan_inputs(scan, 1, 150, torch.bfloat16, device)
    found = {name: forward_and_backward(load(name), inputs) for name in ("plain", scan.library)}
    assert max(map(relative_error, *found.values())) < 0.01
    torch.cuda.set_sync_debug_mode("error")
    try:
        for name in found:
            forward_and_backward(load(name), inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
