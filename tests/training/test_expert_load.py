"""The experts' load that a step reports, compared with the routers' own choices."""

import pytest

from tests.backends.ranks import run_cases
from tests.support.configs import SMALL
from tests.support.tiny_models import write_model

pytestmark = pytest.mark.slow
# So few tokens that some experts get none.
BATCH = "train.seq_len=8 train.global_batch_size=8 train.local_batch_size=2 eval.every=1 eval.samples=4"
SHARED = f"{SMALL} {BATCH} model=deepseek_v3_tiny model.n_layers=3 model.moe.n_experts=32 parallelism.ep=1"
MEGATRON, FULL = "backend=megatron", "train.activation_checkpoint=full"
WATCHED = {"torchtitan": "", "no bias": "model.moe.bias_rate=0", "lora": "lora.rank=4", "megatron": MEGATRON}
SAME_AS = {
    "ep, recomputed": ("torchtitan", f"parallelism.ep=2 {FULL} train.lighter_layers=1"),
    "tp": ("torchtitan", "parallelism.tp=2"),
    "pp": ("torchtitan", "parallelism.pp=2"),
    "ddp": ("torchtitan", "parallelism=ddp"),
    "megatron tp+ep, recomputed": ("megatron", f"{MEGATRON} parallelism.tp=2 parallelism.ep=2 {FULL}"),
    "megatron pp": ("megatron", f"{MEGATRON} parallelism.pp=2"),
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    cases = {name: ["expert_load", f"{SHARED} {line}", True] for name, line in WATCHED.items()}
    cases |= {name: ["expert_load", f"{SHARED} {line}"] for name, (_, line) in SAME_AS.items()}
    mixtral = f"model={write_model(tmp_path_factory.mktemp('model'), 'mixtral', num_local_experts=32)} {BATCH}"
    cases["transformers"] = ["expert_load", mixtral, True]
    cases["transformers, recomputed"] = ["expert_load", f"{mixtral} train.activation_checkpoint=attention"]
    return run_cases(2, cases)


def by_arithmetic(layers):
    idle = sum(counts.count(0) for counts in layers) / sum(map(len, layers))
    return {"expert_load_max": max(max(each) * len(each) / sum(each) for each in layers), "experts_idle": idle}


COUNTED_BY = {name: name for name in (*WATCHED, "transformers")} | {"transformers, recomputed": "transformers"}
COUNTED_BY |= {name: watched for name, (watched, _) in SAME_AS.items()}


@pytest.mark.parametrize("case", COUNTED_BY)
def test_every_rank_reports_the_load_of_the_steps_own_tokens_on_all_ranks(results, case):
    expected = [by_arithmetic(layers) for layers in results[COUNTED_BY[case]]["counted"]]
    assert all(each["experts_idle"] > 0 for each in expected)
    for steps in results[case]["metrics"]:
        found = [{name: step[name] for name in expected[0]} for step in steps]
        assert found == [pytest.approx(each, rel=1e-12) for each in expected]
