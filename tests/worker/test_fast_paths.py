"""Compiled blocks and FP8 layers are checked before a run trusts them."""

import functools
import json
import os
import sys
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from primus.config.convert import updated
from primus.errors import RunFailure
from primus.runs.folder import RunFolder
from primus.runs.result import Result, write_result
from primus.worker.rank import Rank
from primus.worker.startup.kernel_checks import check_fast_paths
from primus.worker.world import World
from tests.support import faults
from tests.support.command import ROOT, losses, primus, result, succeed
from tests.support.configs import SMALL, resolved
from tests.support.forked_ranks import python_path
from tests.support.ranks import on_ranks

pytestmark = [pytest.mark.slow, pytest.mark.thorough]
COMPILED, WAN, DEEPSEEK = "train.compile=true", "model=wan2.2_tiny", f"model=deepseek_v3_tiny {SMALL}"
REORDERING = "+backend.overrides.compile.backend=aot_eager_decomp_partition"
KEEP_CASTS = "TORCHINDUCTOR_EMULATE_PRECISION_CASTS"
TURBO = f"{SMALL} precision=mxfp8 +backend.overrides.model.converters=[primus_turbo.mxfp8]"
BLOCKS = {
    "llama": f"{SMALL} precision=bf16 train.activation_checkpoint=selective",
    "experts": f"{DEEPSEEK} precision=bf16 parallelism.ep=2",
    "wan": f"{WAN} precision=bf16 lora.rank=4 flow.image_share=1",
    "megatron": f"{SMALL} backend=megatron model=deepseek_v3_tiny precision=bf16",
}
FP8 = {"tensorwise": f"{SMALL} precision=fp8 parallelism.tp=2", "rowwise": f"{WAN} precision=fp8_rowwise"}
CASES = {
    **{f"{name}, miscompiled": (f"{line} {COMPILED}", "rank 1 miscompiles") for name, line in BLOCKS.items()},
    "few experts a rank": (f"{DEEPSEEK} parallelism.ep=2 {COMPILED} {REORDERING}", None),
    "latent attention under tp": (f"{DEEPSEEK} parallelism.tp=2 {COMPILED} {REORDERING}", None),
    "cured": (f"{SMALL} model=qwen3_tiny parallelism.tp=2 {COMPILED}", "dropped casts miscompile"),
    **{name: (line, None) for name, line in FP8.items()},
    **{f"{name}, wrong": (line, "rank 1's product is off") for name, line in FP8.items()},
    "emulated mx": (f"{SMALL} precision=mxfp8", None),
    "turbo": (TURBO, None),
    "turbo, swizzled": (TURBO, "swizzled scales"),
    "turbo's kernels": (f"{SMALL} precision=fp8_rowwise precision.dtype=bfloat16 {COMPILED}", "Turbo is chosen"),
}


def run_checks(case):
    line, fault = case
    sys.path.append(str(ROOT / "tests/support/stand_ins"))
    import stand_in_attention
    from primus_turbo.pytorch import ops

    ops.calls.clear()
    rank, inductor = dist.get_rank(), torch._inductor.config
    os.environ.pop(KEEP_CASTS, None)
    inductor.emulate_precision_casts, ops.swizzles = False, fault == "swizzled scales"
    wrong = {
        "rank 1 miscompiles": lambda: rank == 1,
        "dropped casts miscompile": lambda: not inductor.emulate_precision_casts,
    }
    faults.stand_in_for_inductor(wrong.get(fault, lambda: False))
    undo = faults.scale_fp8_products(1.05 if fault == "rank 1's product is off" and rank == 1 else 1)
    config, seed = resolved(f"{line} gpus_per_node=2"), torch.get_rng_state()
    if fault == "Turbo is chosen":
        config = updated(config, {"kernels.attention": "turbo", "kernels.fp8_linear": "turbo"})
    with tempfile.TemporaryDirectory() as scratch:
        (Path(scratch) / "logs").mkdir()
        write_result(folder := RunFolder(Path(scratch)), Result())
        try:
            world = World(rank, 2, torch.device("cpu"), "1", None, dist.group.WORLD)
            check_fast_paths(this_rank := Rank(config, folder, world, None, None))
            outcome = {"compiles": this_rank.config.train.compile}
        except RunFailure as failure:
            outcome = {"failure": str(failure)}
        undo()
        outcome["calls"] = sorted({*stand_in_attention.calls, *(" ".join(call) for call in ops.calls)})
        return outcome | result(scratch)["trials"] | {"kept the generator": torch.equal(seed, torch.get_rng_state())}


@functools.cache
def results():
    return on_ranks(2, run_checks, CASES, preload="torchtitan megatron transformers diffusion")


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_that_one_rank_miscompiles_is_caught_and_no_rank_compiles(name):
    outcome = results()[f"{name}, miscompiled"]
    assert [check["passed"] for check in outcome["compile"]] == [False, False]
    assert "the gradient of" in outcome["compile"][0]["problem"]
    assert outcome["compile"][0]["problem"].endswith("on rank 1")
    assert (outcome["compiles"], outcome["compiled"], outcome["kept the generator"]) == (False, False, True)


def test_the_safe_setting_is_tried_and_kept_if_it_cures_the_block():
    outcome = results()["cured"]
    checks = [(check["setting"], check["passed"]) for check in outcome["compile"]]
    assert (checks, outcome["compiles"]) == ([("the run's settings", False), (f"{KEEP_CASTS}=1", True)], True)


def test_a_right_block_of_experts_passes_and_its_routers_gradient_is_more_than_rounding():
    (check,) = results()["few experts a rank"]["compile"]
    assert check["passed"]
    assert check["tolerance"] < 1e-3


@pytest.mark.parametrize("name", [*FP8, "emulated mx", "turbo"])
def test_a_right_fp8_layer_is_exact_on_what_fp8_can_hold(name):
    (check,) = results()[name]["fp8"]
    assert (check["passed"], len(check["tried"]) > 2) == (True, True)
    assert check["error"] < 2**-8  # Turbo's output is BF16


@pytest.mark.parametrize("name", FP8)
def test_an_fp8_product_that_is_five_percent_off_on_one_rank_fails_the_run(name):
    outcome = results()[f"{name}, wrong"]
    assert "is off by 5.00%, where rounding explains 2.00%, on rank 1" in outcome["failure"]
    assert outcome["fp8"][0]["error"] == pytest.approx(0.05, rel=1e-3)


def test_a_compiled_block_computes_with_turbos_attention_and_linear_layers():
    outcome = results()["turbo's kernels"]
    assert [check["passed"] for kind in ("fp8", "compile") for check in outcome[kind]] == [True, True]
    assert outcome["calls"] == ["backward", "forward", "gemm_fp8 ROWWISE"]


def test_block_scales_in_the_wrong_order_fail_the_run():
    assert "precision=mxfp8 computes wrongly here" in results()["turbo, swizzled"]["failure"]


def with_fault(folder, code):
    Path(folder, "fault.py").write_text(f"import torch\nfrom tests.support import faults\n{code}\n")
    return f"+env.PYTHONPATH={python_path(folder, ROOT)} +backend.overrides.experimental.custom_import=fault"


def test_a_wrong_fp8_product_ends_the_command_before_its_first_step(tmp_path):
    fault = with_fault(tmp_path, "faults.scale_fp8_products(float('nan'))")
    done = primus(f"hw=cpu {SMALL} precision=fp8 {fault} run.dir={tmp_path}/run")
    assert (done.status, losses(tmp_path / "run")) == (1, [])
    assert "precision=fp8 computes wrongly here: in the block's attention.wq, the output is not finite" in done.text
    stored = json.loads((tmp_path / "run/result.json").read_text(), parse_constant=pytest.fail)
    assert (stored["status"], stored["trials"]["fp8"][0]["passed"]) == ("failed", False)


def test_a_run_whose_inductor_miscompiles_swiglus_gradient_trains_as_an_eager_one_does(tmp_path):
    wrong = "lambda grad, x: grad * torch.sigmoid(x)"
    table = "from torch._inductor.decomposition import decompositions, select_decomp_table"
    fault = with_fault(tmp_path, f"{table}\nselect_decomp_table()[torch.ops.aten.silu_backward.default] = {wrong}")
    fault += f" +env.TORCHINDUCTOR_FX_GRAPH_CACHE=0 +env.TORCHINDUCTOR_AUTOGRAD_CACHE=0 +env.{KEEP_CASTS}=1"
    done = succeed(f"hw=cpu {SMALL} {COMPILED} {fault} run.dir={tmp_path}/caught")
    assert "Compiled code computes wrongly" in done.text
    assert "goes on with train.compile=false" in done.text
    succeed(f"hw=cpu {SMALL} run.dir={tmp_path}/eager")
    assert losses(tmp_path / "caught") == losses(tmp_path / "eager")


def test_latent_attention_is_checked_with_a_tensor_parallel_ranks_heads():
    assert results()["latent attention under tp"]["compile"][0]["passed"]
