"""Lower precisions really apply, and stay near float32."""

import functools

import pytest

from tests.support.configs import SMALL
from tests.support.ranks import on_ranks
from tests.support.training import train

pytestmark = pytest.mark.slow
SHARED = f"{SMALL} train.global_batch_size=4"
DEEPSEEK = "model=deepseek_v3_tiny"
# Layouts sum the gradient norm in different orders, and BF16 magnifies the last bit of a factor that clips.
UNCLIPPED = "precision=bf16 optimizer.max_grad_norm=1e9"
CASES = {
    "fp32": "",
    "fp8": "precision=fp8",
    "fp8 without all-gather": "precision=fp8 precision.all_gather=false",
    "fp8_rowwise": "precision=fp8_rowwise",
    "mxfp8": "precision=mxfp8",
    "fp8 tp": "precision=fp8 parallelism.tp=2",
    "fp8 pp": "precision=fp8 parallelism.pp=2",
    "fp8 ddp": "precision=fp8 parallelism=ddp",
    "bf16 fsdp": "precision=bf16",
    "bf16 ddp": "precision=bf16 parallelism=ddp",
    "unclipped fsdp": UNCLIPPED,
    "unclipped ddp": f"{UNCLIPPED} parallelism=ddp",
    "bf16 tp": "precision=bf16 parallelism.tp=2",
    "bf16 pp": "precision=bf16 parallelism.pp=2",
    "fused fp8": "precision=fp8 train.fuse_projections=true",
    "deepseek fp32": DEEPSEEK,
    "deepseek fp8": f"{DEEPSEEK} precision=fp8",
    "deepseek bf16": f"{DEEPSEEK} precision=bf16",
    "deepseek bf16 ddp": f"{DEEPSEEK} precision=bf16 parallelism=ddp",
    "deepseek bf16 tp": f"{DEEPSEEK} precision=bf16 parallelism.tp=2",
}


@functools.cache
def results():
    return on_ranks(2, train, {name: f"{line} {SHARED}" for name, line in CASES.items()})


def assert_near_but_not_equal(name, baseline):
    assert results()[name]["loss"] == pytest.approx(results()[baseline]["loss"], rel=5e-3)
    assert results()[name]["grad_norm"] == pytest.approx(results()[baseline]["grad_norm"], rel=5e-2)
    assert results()[name]["loss"] != pytest.approx(results()[baseline]["loss"], rel=2e-6)


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith(("fp8", "mxfp8"))])
def test_fp8_converts_the_seven_linear_layers_of_each_block_and_stays_near_float32(name):
    assert results()[name]["facts"]["fp8_layers"] == 2 * 7
    assert results()[name]["facts"]["fp8_emulated"]
    assert_near_but_not_equal(name, "fp32")


def test_a_run_says_that_its_experts_and_router_are_not_in_fp8():
    result = results()["deepseek fp8"]
    assert "moe.shared_experts.w1" in result["facts"]["fp8_layer_names"]
    assert not {"moe.experts", "moe.router.gate", "output"} & set(result["facts"]["fp8_layer_names"])
    assert "routed experts stay in float32" in result["notes"][1]
    assert_near_but_not_equal("deepseek fp8", "deepseek fp32")


@pytest.mark.parametrize("name", [name for name in CASES if "bf16" in name])
def test_bf16_is_on_under_every_layout(name):
    assert results()[name]["computed_in"] == ["torch.bfloat16"]
    assert_near_but_not_equal(name, "deepseek fp32" if "deepseek" in name else "fp32")


def test_in_bf16_replicas_compute_what_a_sharded_run_does():
    sharded, replicas = results()["unclipped fsdp"], results()["unclipped ddp"]
    assert replicas["loss"] == sharded["loss"]
    assert replicas["grad_norm"] == pytest.approx(sharded["grad_norm"], rel=1e-5)


def test_in_fp8_query_key_and_value_can_share_a_layer():
    assert results()["fused fp8"]["facts"]["fp8_layers"] == 2 * 5
    assert_near_but_not_equal("fused fp8", "fp32")
