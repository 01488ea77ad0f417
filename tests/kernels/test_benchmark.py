"""Choosing among implementations: real ones on the CPU, and some that are wrong on purpose."""

import functools

import pytest
import torch

from primus.kernels.attention import attention_kernel
from primus.kernels.benchmark import KernelTiming, fastest, merge_ranks, time_kernels
from primus.kernels.catalog import candidates
from primus.kernels.grouped_mm import grouped_mm_kernel
from tests.support.command import primus
from tests.support.configs import resolved


def causal(name):
    return functools.partial(attention_kernel(name), causal=True)


def test_what_raises_disagrees_or_is_missing_is_dropped_with_its_reason():
    wrong = {
        "sees the future": functools.partial(attention_kernel("sdpa"), causal=False),
        "wrong gradient": lambda q, k, v: causal("sdpa")(q, k, 2 * v - v.detach()),
        "not a number": lambda q, k, v: causal("sdpa")(q, k, v) * torch.nan,
    }
    torch.manual_seed(0)
    inputs = [torch.randn(2, 32, heads, 16) for heads in (4, 2, 2)]
    names = ["sdpa_flash", "sdpa_math", "sdpa_efficient", "turbo", *wrong]
    timings = time_kernels(names, lambda name: wrong.get(name) or causal(name), causal("sdpa"), inputs)
    assert {name: (timing.problem or "")[:22] for name, timing in timings.items()} == {
        "sdpa_flash": "",
        "sdpa_math": "",
        "sdpa_efficient": "it raised RuntimeError",
        "turbo": "primus_turbo is not in",
        "sees the future": "its output is off by 0",
        "wrong gradient": "its gradient is off by",
        "not a number": "its output is off by n",
    }
    assert fastest(timings) in ("sdpa_flash", "sdpa_math")


def test_ranks_agree_on_what_works_everywhere_and_is_fastest_on_the_slowest():
    merged = merge_ranks(
        [
            {"a": KernelTiming(1.0), "b": KernelTiming(2.0), "c": KernelTiming(3.0)},
            {"a": KernelTiming(problem="it raised"), "b": KernelTiming(5.0), "c": KernelTiming(4.0)},
        ]
    )
    assert merged == {"a": KernelTiming(problem="it raised, on rank 1"), "b": KernelTiming(5.0), "c": KernelTiming(4.0)}
    assert fastest(merged) == "c"
    assert fastest({"a": merged["a"]}) is None


@pytest.mark.parametrize(("name", "dtype"), [("loop", torch.float32), ("torch", torch.bfloat16)])
def test_a_grouped_product_equals_each_row_times_its_own_experts_matrix(name, dtype):
    torch.manual_seed(0)
    counts, padding = torch.tensor([16, 0, 32]), torch.zeros(16, 32, dtype=dtype)
    owners = torch.arange(3).repeat_interleave(counts)

    def multiply(rows, weights):
        return grouped_mm_kernel(name)(torch.cat([rows, padding]), weights, counts)[:48]

    def by_row(rows, weights):
        return torch.einsum("ti,toi->to", rows, weights[owners])

    inputs = [torch.randn(48, 32, dtype=dtype), torch.randn(3, 64, 32, dtype=dtype)]
    assert time_kernels([name], lambda _: multiply, by_row, inputs)[name].problem is None


@pytest.mark.parametrize(
    ("line", "attention", "grouped_mm"),
    [
        ("hw=cpu", "sdpa", "loop"),
        ("hw=mi300x", "sdpa sdpa_flash sdpa_efficient flash aiter turbo", "torch turbo loop"),
        (
            "hw=mi355x precision=fp8 parallelism.cp=2 kernels.context=ring",
            "sdpa sdpa_flash sdpa_efficient",
            "torch loop",
        ),
        ("hw=h100", "sdpa sdpa_flash sdpa_efficient flash", "torch loop"),
        ("hw=h100 precision=fp32 kernels.attention=flex", "flex", "loop"),
    ],
)
def test_auto_tries_only_what_could_work(line, attention, grouped_mm):
    config = resolved(f"model=deepseek_v3_tiny {line} dry_run=true")
    assert [" ".join(candidates(config, kind)) for kind in ("attention", "grouped_mm")] == [attention, grouped_mm]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("hw=cpu kernels.attention=flex", "needs a GPU"),
        ("hw=cpu kernels.tunable_op=true", "needs a GPU"),
        ("hw=mi300x kernels.attention=turbo", "needs primus_turbo, which is not installed"),
        ("hw=mi300x kernels.attention=flash parallelism.cp=2 kernels.context=ring dry_run=true", "cannot be split"),
        ("hw=cpu profile.steps=[3,51]", "past train.steps=50"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(line, message):
    done = primus(line)
    assert done.status == 2
    assert message in done.stderr
