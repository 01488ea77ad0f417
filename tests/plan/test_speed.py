"""A plan's speed follows the kernels and the precision that the run will use, and states its error for like runs."""

import pytest

from primus.config.convert import updated
from primus.plan import efficiency
from primus.plan.accuracy import accuracy_of
from primus.plan.efficiency import expected_attention
from primus.plan.speed import ideal_step, speed_of
from tests.support.command import succeed
from tests.support.configs import resolved
from tests.support.hosts import rocminfo

LLAMA = "model=llama3_8b hw=mi355x"


@pytest.fixture(autouse=True)
def machine_without_rocm(host, monkeypatch):
    host()
    monkeypatch.setattr(efficiency, "_has_rocm_torch", lambda: False)


def config_of(line):
    return resolved(f"{line} tune=false task=plan")


@pytest.mark.parametrize(
    ("line", "published"),
    [("model=llama3_8b precision=fp8", 16_224), ("model=llama3_70b precision=fp8", 1_726), ("model=llama3_70b", 1_135)],
)
def test_amds_recipes_for_mi325x_are_planned_near_what_amd_publishes(line, published):
    assert speed_of(config_of(f"{line} hw=mi325x")).per_second_per_device == pytest.approx(published, rel=0.2)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, "aiter"),
        ({"kernels.attention": "sdpa"}, "pytorch"),
        ({"kernels.attention": "flex"}, "other"),
        ({"parallelism.cp": 2}, "aiter"),
        ({"parallelism.cp": 2, "kernels.context": "ring"}, "pytorch"),
        ({"data.isolate_documents": True}, "pytorch"),
        ({"model.head_dim": 512}, "pytorch"),
        ({"backend.name": "megatron"}, "aiter"),
        ({"backend.name": "megatron", "backend.overrides": {"transformer_impl": "local"}}, "pytorch"),
    ],
)
def test_a_job_in_amds_image_is_planned_with_aiter_wherever_aiter_can_serve(change, expected):
    assert expected_attention(updated(config_of(LLAMA), {"container.name": "docker", **change})) == expected


@pytest.mark.parametrize(("installed", "expected"), [((), "pytorch"), (("primus_turbo",), "aiter")])
def test_on_a_host_with_amds_gpus_the_plan_follows_what_is_installed(host, monkeypatch, installed, expected):
    host(rocminfo=rocminfo("gfx950", "AMD Instinct MI355X", 288, count=8))
    monkeypatch.setattr(efficiency, "_is_installed", lambda package: package in installed)
    config = config_of(LLAMA)
    assert expected_attention(config) == expected
    assert expected_attention(updated(config, {"container.name": "docker"})) == "aiter"


def test_each_gemm_is_planned_at_the_peak_of_its_own_precision():
    blocks, output = (6 * 8192 * each for each in (32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336), 4096 * 128256))
    job = f"{LLAMA} train.local_batch_size=1 train.activation_checkpoint=none"
    in_fp4, with_output = (
        ideal_step(config_of(f"{job} {each}")) for each in ("precision=mxfp4", "precision=fp8 precision.output=true")
    )
    assert (in_fp4.matmul, in_fp4.fp8, in_fp4.fp4) == pytest.approx((output / 2.5e15, 0, blocks / 10e15))
    assert (with_output.matmul, with_output.fp8) == pytest.approx((0, (blocks + output) / 5e15))
    lora = ideal_step(config_of(f"{job} precision=fp8 lora.rank=16"))
    assert lora.fp8 == pytest.approx(2 / 3 * blocks / 5e15), "a frozen weight has no gradient"


@pytest.mark.parametrize(
    ("line", "counted_gib"),
    [
        ("model=llama3_8b model.n_layers=2 train.local_batch_size=8 train.activation_checkpoint=none", 109.6),
        ("model=deepseek_v3_16b model.n_layers=3 model.vocab_size=1024 train.local_batch_size=6", 55.1),
        (
            "model=llama3_70b model.n_layers=2 precision=fp8 kernels.fused=triton train.local_batch_size=1"
            " train.grad_accum=3 train.activation_checkpoint=gemms",
            149.8,
        ),
    ],
)
def test_the_planned_memory_traffic_is_near_what_the_hollow_gpu_counted(line, counted_gib):
    """Each figure is `benchmarks.hollow.count_step`'s `other_bytes` for the same command."""
    planned = ideal_step(config_of(f"{line} hw=mi355x train.keep_gathered=false")).streaming * 8e12
    assert planned / 2**30 == pytest.approx(counted_gib, rel=0.15)


def test_gradients_in_bf16_halve_the_reductions_time_and_the_copy_engines_hide_the_gathers():
    job = "model=llama3_70b hw=mi355x train.grad_accum=1 kernels.reduce_scatter="
    once = 70.55e9 * 2 * 7 / 8 / (0.7 * 537.6e9)  # the seconds to send the model in BF16, at 70% of the links' peak

    def sent(change):
        ideal = ideal_step(config_of(job + change))
        return ideal.overlapped / once, ideal.offloaded / once

    assert sent("fsdp") == pytest.approx((2 + 2, 0), rel=0.03)
    assert sent("fsdp precision.reduce_dtype=bfloat16") == sent("direct") == pytest.approx((2 + 1, 0), rel=0.03)
    assert sent("fsdp kernels.all_gather=copy_engines") == pytest.approx((2, 2), rel=0.03)


def test_deepep_sends_a_token_once_to_each_rank_that_has_any_of_its_experts():
    plain = config_of("model=qwen3_30b_a3b hw=mi355x parallelism.ep=8 kernels.dispatch=all_to_all")
    ranks_reached = 5.25  # the mean number of different faces in eight throws of a die with eight
    deepep = updated(plain, {"kernels.dispatch": "deepep"})
    assert ideal_step(deepep).blocking / ideal_step(plain).blocking == pytest.approx(ranks_reached / 8, rel=0.01)


@pytest.mark.parametrize(
    ("line", "runs"),
    [
        (LLAMA, 2),
        (f"{LLAMA} lora.rank=8", 2),
        ("model=deepseek_v3_16b hw=mi325x", 1),
        ("model=qwen3_30b_a3b hw=mi355x parallelism.ep=8", 1),
        ("model=qwen3_30b_a3b hw=mi355x parallelism.ep=8 backend=megatron", 4),
        ("model=llama3_8b hw=mi300x kernels.attention=sdpa", 4),
        ("model=llama3_8b hw=mi300x", 0),
        ("model=llama3_8b hw=mi350x", 0),
        ("model=llama3_8b hw=mi325x lora.rank=8", 0),
        ("model=llama3_8b hw=h100 backend=megatron", 0),
        (f"{LLAMA} backend=transformers", 0),
        ("model=wan2.2_ti2v_5b hw=mi355x", 0),
    ],
)
def test_the_error_is_that_of_the_published_runs_with_the_same_gpu_kernels_and_kind_of_job(line, runs):
    found = accuracy_of(config_of(line), "speed")
    assert (found["runs"], found["median_error"] is None) == (runs, not runs)


def test_a_plan_says_what_its_error_rests_on_or_that_it_is_unknown():
    done = succeed(f"{LLAMA} tune=false task=plan format=json")
    speed, text = done.json["accuracy"]["speed"], " ".join(done.stderr.split())
    assert done.json["speed"]["median_error"] == speed["median_error"] <= speed["worst_error"]
    assert f"at worst {speed['worst_error']:.0%}, on 2 published runs like this one" in text
    assert "none had backend=torchtitan" in text and "assumes AITER's attention" in text

    done = succeed(f"{LLAMA} tune=false kernels.attention=sdpa task=plan format=json")
    assert done.json["speed"]["median_error"] is None
    assert "unknown, since no figure is published" in done.stderr.partition("Speed, estimated")[2]
