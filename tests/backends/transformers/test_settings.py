"""Layouts, checkpointing, precision and compilation leave a model's numbers alone; and the planner follows them."""

import functools
import json

import pytest
import torch
import torch.distributed as dist

from primus import api
from primus.backends.transformers import Transformers
from primus.backends.transformers.blocks import prepare_blocks
from primus.backends.transformers.fast_paths import compiled_blocks
from primus.kernels.checks import CannotSetUp
from tests.backends.transformers import cases
from tests.plan.tracker import StepTracker, track
from tests.support.configs import resolved
from tests.support.tiny_models import write_model

pytestmark = pytest.mark.slow
POLICIES = [f"train.activation_checkpoint={policy}" for policy in ("full", "attention", "projections", "gemms")]
ACCUMULATED = "train.local_batch_size=1"
SAME = [
    *POLICIES,
    *("parallelism=ddp", "train.loss=plain", "train.keep_gathered=false"),
    *(f"{ACCUMULATED} train.defer_reduction={when}" for when in ("none", "all")),
    f"{ACCUMULATED} parallelism=ddp",
]
ROUNDED = {"precision=bf16": 0.02, "precision=fp8": 0.05, "precision=fp8_rowwise": 0.05}
SCRATCH = "checkpoint.init_from=null"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {kind: write_model(tmp_path_factory.mktemp(kind), kind) for kind in ("gemma3_text", "mixtral", "qwen2")}


@pytest.fixture(scope="module")
def trained(models):
    @functools.cache
    def on(ranks, *lines):
        return cases.run_cases(ranks, cases.train, {line: "model={} {}".format(*_split(line)) for line in lines})

    def _split(line):
        kind, _, rest = line.partition(" ")
        return models[kind], f"train.steps=3 {rest}"

    return on


@pytest.fixture(scope="module")
def two(trained):
    dense = [f"gemma3_text {each}" for each in ("", SCRATCH, *SAME, *ROUNDED)]
    return trained(
        2, *dense, *(f"mixtral {each}" for each in ("", SCRATCH, *POLICIES[::3], "precision=bf16", "precision=fp8"))
    )


def agree(run, other, tolerance=1e-4):
    assert run["facts"]["self_check"]["passed"], run["facts"]
    assert run["loss"] == pytest.approx(other["loss"], rel=tolerance)
    assert run["grad_norm"] == pytest.approx(other["grad_norm"], rel=tolerance)


@pytest.mark.parametrize(
    "line", [*(f"gemma3_text {each}" for each in SAME), *(f"mixtral {each}" for each in POLICIES[::3])]
)
def test_a_setting_for_speed_or_memory_changes_nothing(two, line):
    agree(two[line], two[f"{line.split()[0]} "])


@pytest.mark.parametrize(
    "line", [*(f"gemma3_text {each}" for each in ROUNDED), "mixtral precision=bf16", "mixtral precision=fp8"]
)
def test_a_lower_precision_only_rounds(two, line):
    kind, precision = line.split()
    assert two[line]["loss"] != two[f"{kind} "]["loss"]
    assert two[line]["loss"] == pytest.approx(two[f"{kind} "]["loss"], rel=ROUNDED[precision])


def test_fp8_takes_the_blocks_layers_but_no_router(two):
    assert two["gemma3_text precision=fp8"]["facts"]["fp8_layers"] == 2 * 7
    assert two["mixtral precision=fp8"]["facts"]["fp8_layers"] == 2 * 4


def test_the_load_balancing_loss_is_logged(two):
    """With two of four experts for each token, the loss is 2 for an even load, and at most 4."""
    assert [2 <= step["aux_loss"] <= 4 for step in two["mixtral "]["metrics"]] == [True] * 3


def test_initial_weights_do_not_depend_on_the_layout(two, trained):
    lines = [f"{kind} {SCRATCH}" for kind in ("gemma3_text", "mixtral")]
    for line in lines:
        agree(two[line], trained(1, *lines)[line])
    assert two[lines[0]]["loss"][0] == pytest.approx(5.6, abs=0.3)  # the logarithm of the vocabulary


@pytest.mark.thorough
def test_hsdp_equals_fsdp(two, trained):
    lines = [f"{kind} parallelism=hsdp" for kind in ("gemma3_text", "mixtral")]
    for line in lines:
        agree(trained(4, *lines)[line], two[f"{line.split()[0]} "])


@pytest.mark.thorough
@pytest.mark.parametrize(
    "line",
    [
        f"gemma3_text train.compile=true {POLICIES[2]} train.lighter_layers=1",
        pytest.param("gemma3_text train.compile=true", marks=pytest.mark.exhaustive),
        pytest.param(f"mixtral train.compile=true {POLICIES[0]}", marks=pytest.mark.exhaustive),
    ],
)
def test_compiled_blocks_equal_eager_ones(two, trained, line):
    """`test_experts.py` compiles experts in CI."""
    agree(trained(2, line)[line], two[f"{line.split()[0]} "])


def tracked(line):
    words = f"{cases.SHARED} {line} gpus_per_node={dist.get_world_size()} {SCRATCH}".split()
    config = api.check(api.compose(words)).config
    planned = sum(each.elements * each.calls for each in Transformers().collectives(config) if each.op == "all_gather")
    found = track(config)
    sent = sum(elements for op, _, elements in found["messages"] if op == "all_gather")
    return {"peak": found["peak"], "planned": Transformers().tensors(config).alive, "gathered": [planned, sent]}


@pytest.mark.thorough
def test_the_planner_is_within_a_tenth_of_the_tensors_of_a_real_step(models, tmp_path):
    deep = "model.dim=128 model.n_layers=4 train.seq_len=128 train.global_batch_size=8 train.local_batch_size=4"
    qwen = f"model={models['qwen2']} {deep} model.ffn_dim=448"
    lines = [qwen, *(f"{qwen} {each}" for each in (*POLICIES, "precision=bf16", "model.vocab_size=8192"))]
    lines += [f"{qwen} train.seq_len=16 model.dim=256 {each}" for each in ("", "train.keep_gathered=false")]
    lines.append(f"model={models['gemma3_text']} {deep}")
    # The planner takes the experts to be evenly loaded.
    lines += [
        f"model={each} {deep} train.even_routing=true" for each in (models["mixtral"], write_model(tmp_path, "gpt_oss"))
    ]
    found = cases.run_cases(2, tracked, {line: line for line in lines})
    ratios = {line: found[line]["planned"] / found[line]["peak"] for line in lines}
    print(*(f"{ratio:.3f} {line}" for line, ratio in ratios.items()), sep="\n")
    for line in lines:
        assert ratios[line] == pytest.approx(1, abs=0.1), line
        assert found[line]["gathered"][0] == pytest.approx(found[line]["gathered"][1], rel=0.01), line


def test_the_check_of_compiled_blocks_is_skipped_if_its_small_model_cannot_be_built(tmp_path):
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 272}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt_neox", "hidden_act": "new"} | sizes))
    with pytest.raises(CannotSetUp, match="KeyError"):
        list(compiled_blocks(api.plan([f"model={tmp_path}", "hw=cpu"]).config, torch.device("cpu")))


def peak_of_starting(line):
    with (tracker := StepTracker()):
        _, engine, _ = cases.start(line)
    return tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"] / (4 * engine.facts["parameters"])


@pytest.mark.thorough
def test_no_rank_ever_holds_the_whole_model(tmp_path):
    model = f"model={write_model(tmp_path, 'mixtral', '4MB', num_hidden_layers=16, intermediate_size=1024)}"
    fractions = cases.run_cases(2, peak_of_starting, {"loaded": model, "new": f"{model} {SCRATCH}"})
    assert 0.5 < fractions["loaded"] < 0.7
    assert 0.5 < fractions["new"] < 0.7


def test_an_expert_that_is_a_module_and_gets_no_token_still_has_a_gradient():
    """Some repositories' own code has such experts. Ranks that reduce different gradients would hang."""

    class Routed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = torch.nn.ModuleList(torch.nn.Linear(2, 2) for _ in range(2))

        def forward(self, hidden):
            return self.experts[0](hidden)

    (block,) = prepare_blocks(torch.nn.ModuleList([Routed()]), resolved("backend=transformers"))
    block(torch.ones(2)).sum().backward()
    assert [expert.bias.grad.tolist() for expert in block.experts] == [[1, 1], [0, 0]]
