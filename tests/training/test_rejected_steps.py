"""A step that the loop rejects leaves no trace, nor does what came after the checkpoint that it rolls back to."""

import pytest

from primus.errors import Refusal
from tests.backends.ranks import run_cases
from tests.support.configs import SMALL, plan

SHARED = f"{SMALL} optimizer.lr=0.01 train.local_batch_size=2 train.grad_accum=2"
EXPERTS = "model=deepseek_v3_tiny model.moe.n_experts=4"
LINES = {
    "experts": f"{SHARED} {EXPERTS} train.keep_gathered=true train.defer_reduction=all",
    "pipeline": f"{SHARED} {EXPERTS} parallelism.ep=1 parallelism.pp=2",
    "fp8 scales": f"{SHARED} precision=fp8",
    "fp8 history": f"{SHARED} precision=fp8_delayed",
    "ddp": f"{SHARED} parallelism=ddp optimizer.algorithm=muon optimizer.state_dtype=bfloat16",
    "transformers": f"{SHARED} backend=transformers precision=bf16",
    "megatron's fsdp": f"{SHARED} backend=megatron",
    "megatron's buffers": f"{SHARED} {EXPERTS} backend=megatron precision=bf16",
    "wan": "model=wan2.1_tiny",
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp
    cases = {name: ["with_rejections", line, str(folder("saved"))] for name, line in LINES.items()}
    return run_cases(2, cases)


@pytest.mark.slow
@pytest.mark.parametrize("case", LINES)
def test_a_rollback_and_rejected_steps_leave_results_weights_and_state_bit_identical(results, case):
    assert results[case]["again"] == results[case]["unbroken"]


@pytest.mark.slow
@pytest.mark.parametrize("case", LINES)
def test_every_rank_is_asked_about_the_figures_that_the_step_returns_even_if_they_are_nan(results, case):
    assert results[case]["asked"] == [results[case]["returned"]] * 2
    assert results[case]["returned"].count("(nan, nan)") == 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("+backend.overrides.optimizer.early_step_in_backward=true", "updates the weights before"),
        ("backend=megatron hw=mi355x model=llama3_8b precision=fp8 task=plan", "fp8_recipe=tensorwise"),
        ("backend=megatron +backend.overrides.check_for_nan_in_grad=true", "ends the run before"),
    ],
)
def test_an_option_that_cannot_reject_a_step_is_refused(line, message):
    with pytest.raises(Refusal, match=message):
        plan(f"{line} health.on_spike=skip")
