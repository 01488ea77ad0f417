"""Each checkpointing policy keeps and repeats what docs/reference/tuning.md says, with each attention kernel."""

import functools
import itertools

import pytest

from benchmarks.hollow import Step
from primus.training.checkpointing_policies import POLICIES
from tests.softgpu.steps import mirrored_step
from tests.support.command import succeed, write_prose
from tests.support.ranks import on_ranks
from tests.support.softgpu.machine import this_machine

pytestmark = [pytest.mark.gpu, pytest.mark.software_only, pytest.mark.slow, pytest.mark.one_card(name="mi300x")]
LAYERS, TOKENS, DIM, FFN, HEADS = 3, 2 * 128, 128, 384, 4
SHAPE = (
    f"model.n_layers={LAYERS} model.dim={DIM} model.ffn_dim={FFN} model.n_heads={HEADS} train.local_batch_size=2 "
    "gpus_per_node=2 train.compile=false train.keep_gathered=false"
)
LLAMA = f"{SHAPE} model.n_kv_heads={HEADS} train.seq_len=128"
MODELS = {
    "torchtitan": LLAMA,
    "transformers": f"{LLAMA} backend=transformers",
    "diffusion": f"{SHAPE} model=wan2.1_tiny",
}
KERNELS = {
    "flash": "kernels.attention=sdpa_flash",
    "efficient": "kernels.attention=sdpa_efficient",
    "varlen": "kernels.attention=varlen data.isolate_documents=true",
}
PAIRS = [pair for pair in itertools.product(MODELS, KERNELS) if pair != ("diffusion", "varlen")]


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    """`steps(backend, kernel)` gives a step under each policy."""
    text = f"data=text data.path={write_prose(tmp_path_factory.mktemp('text') / 'book.txt', 20_000)}"

    @functools.cache
    def count(backend, kernel):
        line = f"{MODELS[backend]} {KERNELS[kernel]} hw={this_machine().card_name} {text * (kernel == 'varlen')}"
        if kernel == "varlen":
            succeed(f"{line} task=preprocess run.dir={tmp_path_factory.mktemp('run')}")
        cases = {policy: [f"{line} train.activation_checkpoint={policy}", "Primus"] for policy in POLICIES}
        found = on_ranks(1, mirrored_step, cases, preload=f"{backend}-gpu")
        return {policy: Step.from_json(found[policy]) for policy in POLICIES}

    return count


@pytest.mark.parametrize(("backend", "kernel"), PAIRS)
def test_only_the_full_policy_repeats_attention(steps, backend, kernel):
    calls = LAYERS * (2 if backend == "diffusion" else 1)  # Wan's blocks attend to the prompt too
    launches = {
        policy: step.counts.work[f"attention {kernel}"].launches for policy, step in steps(backend, kernel).items()
    }
    assert launches == dict.fromkeys(POLICIES, calls) | {"full": 2 * calls}


@pytest.mark.parametrize(("backend", "kernel"), PAIRS)
def test_each_policy_keeps_more_than_the_one_before(steps, backend, kernel):
    kept = [step.kept_bytes[-1] for step in steps(backend, kernel).values()]
    assert all(less < more for less, more in itertools.pairwise(kept)), kept


@pytest.mark.parametrize("kernel", KERNELS)
def test_torchtitans_policies_repeat_these_gemms_and_keep_these_tensors(steps, kernel):
    by_policy = steps("torchtitan", kernel)
    flops = {policy: step.counts.total("gemm").flops for policy, step in by_policy.items()}
    widths = {"none": 0, "gemms": 0, "projections": 2 * FFN, "attention": 2 * FFN + 3 * DIM, "full": 3 * FFN + 4 * DIM}
    assert {policy: flops[policy] - flops["none"] for policy in POLICIES} == {
        policy: 2 * LAYERS * TOKENS * DIM * width for policy, width in widths.items()
    }
    stream, log_sum_exp = 2 * TOKENS * DIM, 4 * TOKENS * HEADS
    assert by_policy["full"].kept_bytes[-1] == stream
    assert by_policy["attention"].kept_bytes[-1] == pytest.approx(3 * stream + log_sum_exp, abs=2048)  # and two seeds
