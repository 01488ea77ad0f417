"""What TorchTitan's models do differently for AMD's GPUs, as far as a CPU can show it."""

import functools
import sys

import pytest
import torch
import torch.distributed as dist

from primus.config.convert import updated
from primus.data.base import open_loader
from primus.kernels.catalog import fp8_expert_kernels
from primus.plugins import backend_of
from tests.support import faults
from tests.support.command import ROOT, primus, succeed
from tests.support.configs import SMALL, resolved
from tests.support.hosts import rocminfo
from tests.support.ranks import on_ranks

DEEPSEEK = f"model=deepseek_v3_tiny {SMALL} train.global_batch_size=4 parallelism.ep=2"
CASES = {
    "fp32": (DEEPSEEK, {}),
    "compiled": (f"{DEEPSEEK} train.compile=true", {}),
    "padded values": (f"{DEEPSEEK} kernels.attention=sdpa_flash", {}),
    "fp8 experts": (f"{DEEPSEEK} precision=fp8 precision.dtype=bfloat16", {"kernels.grouped_mm": "turbo_fp8"}),
    "mxfp8": (f"{DEEPSEEK} precision=mxfp8 +backend.overrides.model.converters=[primus_turbo.mxfp8]", {}),
}


def train(case):
    line, on_the_rank = case
    sys.path.append(str(ROOT / "tests/support/stand_ins"))
    from primus_turbo.pytorch import ops

    ops.calls.clear()
    faults.stand_in_for_inductor(lambda: False)
    config = updated(resolved(f"{line} gpus_per_node={dist.get_world_size()}"), on_the_rank)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.version, "hip", "7" if "sdpa_flash" in line else None)
        engine = backend_of(config).build(config, torch.device("cpu"))
    loader, callers = open_loader(config, engine.data_rank), set()

    def note_callers(*_):
        frame = sys._getframe()
        while frame := frame.f_back:
            callers.add(frame.f_code.co_name)

    for name, module in engine._parts[0].named_modules():
        if name.endswith("moe.experts"):
            module.register_forward_pre_hook(note_callers, prepend=True)
    steps = [engine.step(loader.next_step()) for _ in range(3)]
    figures = [figure for step in steps for figure in (step.loss, step.grad_norm)]
    return {"figures": figures, "facts": engine.facts, "calls": sorted(set(ops.calls)), "callers": sorted(callers)}


@functools.cache
def results():
    return on_ranks(2, train, CASES)


@pytest.mark.slow
@pytest.mark.thorough
def test_no_compiled_frame_encloses_the_exchange_of_tokens():
    compiled, eager = results()["compiled"], results()["fp32"]
    assert "step" in eager["callers"]
    assert compiled["callers"] == eager["callers"]
    assert compiled["figures"] == pytest.approx(eager["figures"], rel=1e-4)


@pytest.mark.slow
@pytest.mark.thorough
def test_padded_values_let_a_kernel_for_equal_heads_serve_latent_attention():
    """The CPU's flash kernel has the restriction that ROCm's efficient one is said to have."""
    assert results()["padded values"]["figures"] == pytest.approx(results()["fp32"]["figures"], rel=1e-4)


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "call", "layer"),
    [
        ("fp8 experts", ["grouped_gemm_fp8", "TENSORWISE"], "moe.experts"),
        ("mxfp8", ["gemm_fp8", "MX_BLOCKWISE"], "feed_forward.w1"),
    ],
)
def test_turbos_fp8_gemms_train_near_float32(name, call, layer):
    assert results()[name]["calls"] == [call]
    assert layer in results()[name]["facts"]["fp8_layer_names"]
    assert results()[name]["figures"] == pytest.approx(results()["fp32"]["figures"], rel=5e-2)


@pytest.mark.parametrize(
    ("line", "kernels"),
    [
        ("hw=mi300x precision=fp8", ["turbo_fp8"]),
        ("hw=mi355x precision=fp8_rowwise", ["turbo_fp8", "torch"]),
        ("hw=h100 precision=fp8", ["torch"]),
        ("hw=mi300x precision=fp8 precision.experts=false", []),
        ("hw=mi300x precision=fp8 kernels.grouped_mm=loop", []),
    ],
)
def test_fp8_experts_prefer_turbos_kernel_on_both_amd_gpus(line, kernels):
    assert fp8_expert_kernels(resolved(f"model=deepseek_v3_16b {line} dry_run=true")) == kernels


def test_mxfp8_on_amd_goes_through_turbo_or_is_refused(host):
    host(rocminfo=rocminfo("gfx950", "AMD Instinct MI355X", 288))
    shown = succeed("precision=mxfp8 launcher=slurm hw=mi355x dry_run=true format=json").json
    assert shown["backend_options"]["model.converters"] == ["primus_turbo.mxfp8"]
    assert "needs Primus-Turbo where the job runs" in " ".join(shown["notes"])
    for line, why in {"": "which is not installed", "parallelism.tp=2 train.compile=false": "tensor-parallel"}.items():
        done = primus(f"precision=mxfp8 {line}")
        assert (done.status, why in done.stderr) == (2, True)
