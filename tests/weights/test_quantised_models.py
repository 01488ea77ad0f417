"""A quantised model plans, trains, resumes and exports as its dequantised twin does, on every backend."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from primus import api
from primus.training.dequantise import Dequantised
from primus.training.patching import replaced
from primus.weights.model_types import under_library_type, with_type_of
from tests.support.command import metrics
from tests.support.families import load_in_own_class
from tests.support.loop import resume_copy
from tests.support.published_models import rewrite, tensors_in, write_published
from tests.support.quantised_models import PROJECTIONS, write_quantised
from tests.support.ranks import on_ranks
from tests.support.training import build, whole
from tests.weights.exporting import error, export, train

pytestmark = pytest.mark.slow
MOCK = "train.seq_len=16 train.local_batch_size=1 checkpoint.every=1"
MODELS = {
    "deepseek_v3": ("block_fp8", PROJECTIONS),
    "gpt_oss": ("mxfp4", r"experts\.\w+_proj$"),
    "kimi_k2": ("int4", r"\.experts\.\d"),
    "mistral3": ("tensor_fp8", PROJECTIONS),
}
"""Each model's format and its quantised tensors. DeepSeek's prediction layer and Mistral's tower are among those."""
RUNS = {
    "torchtitan": ("deepseek_v3", ""),
    "gpt_oss": ("gpt_oss", ""),
    "kimi_k2": ("kimi_k2", "backend=transformers"),
    "lora": ("mistral3", "lora.rank=2"),
}
MORE_RUNS = {
    "megatron": ("deepseek_v3", "backend=megatron"),
    "kimi_k2 on torchtitan": ("kimi_k2", ""),
    "mistral3": ("mistral3", ""),
    "frozen fp8": ("deepseek_v3", "lora.rank=2 precision=fp8 train.compile=false"),
}
EVERY = [*RUNS, *(pytest.param(name, marks=pytest.mark.exhaustive) for name in MORE_RUNS)]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("quantised")
    for kind, (form, pattern) in MODELS.items():
        write_quantised(write_published(root / f"{kind}-twin", kind), root / kind, form, pattern)
    return root


def train_both(case):
    """Returns the losses of a run from each of the two folders, and of a resume. Both runs are exported."""
    base, line, to = case[0], case[1], Path(case[2])
    losses, how = {}, {"merge": "lora" in line}
    for name, folder in (("quantised", shutil.copytree(base, to / "base")), ("twin", f"{base}-twin")):
        logits = train(f"model={folder} {MOCK} {line}", to / name, logits="megatron" not in line)[0]
        losses[name] = [step["loss"] for step in metrics(to / name)]
    if how["merge"]:
        losses["resumed"] = [step["loss"] for step in resume_copy(to / "quantised", to / "resumed", 1)["metrics"]]
    else:
        shutil.rmtree(to / "base")
    exported = [export(to / name, to / f"{name}-export", **how) for name in ("quantised", "twin")]
    return losses | {"error": None if logits is None else error(load_in_own_class(exported[0]), logits)}


@pytest.fixture(scope="module")
def outcome(models, tmp_path_factory):
    found = {}

    def of(name):
        if name not in found:
            runs = RUNS if name in RUNS else {name: MORE_RUNS[name]}
            cases = {
                at: [str(models / kind), line, str(tmp_path_factory.mktemp("runs"))]
                for at, (kind, line) in runs.items()
            }
            results = on_ranks(1, train_both, cases, preload="torchtitan transformers peft")
            found.update({at: (Path(cases[at][2]), results) for at in cases})
        return found[name][0], found[name][1][name]

    return of


@pytest.mark.parametrize("name", EVERY)
def test_a_quantised_folder_gives_the_losses_of_its_twin(outcome, name):
    losses = outcome(name)[1]
    assert len(losses["twin"]) == 2
    assert losses["quantised"] == losses["twin"] == losses.get("resumed", losses["twin"])


@pytest.mark.parametrize("name", EVERY)
def test_its_export_is_the_twins_and_gives_our_logits_in_the_bases_class(models, outcome, name):
    (root, found), (kind, line) = outcome(name), (RUNS | MORE_RUNS)[name]
    ours, twins = (root / f"{each}-export" for each in ("quantised", "twin"))
    torch.testing.assert_close(tensors_in(ours), tensors_in(twins), rtol=0, atol=0)
    assert json.loads((ours / "config.json").read_text()) == json.loads(
        (models / f"{kind}-twin/config.json").read_text()
    )
    assert "megatron" in line or "fp8" in line or found["error"] < 2e-5


def load_shards(case):
    """Returns the weights that differ from the twin's, and how many of the experts' values each rank dequantised."""
    base, line = case
    read = []

    def noted(self, region):
        values = stock(self, region)
        read.append(values.numel() * (".experts." in self.weight.parts["values"]))
        return values

    stock, line = Dequantised.__getitem__, f"{line} train.seq_len=16"
    with replaced(Dequantised, __getitem__=noted):
        ours = build(f"model={base} {line}")[1].weights()
    twins, counts = build(f"model={base}-twin {line}")[1].weights(), [None] * 2
    dist.all_gather_object(counts, sum(read))
    differing = [name for name in twins if not torch.equal(whole(ours[name]), whole(twins[name]))]
    return [differing, counts]


def test_a_rank_dequantises_only_the_experts_that_it_holds(models):
    lines = {"kimi_k2": "parallelism=fsdp_ep parallelism.ep=2", "gpt_oss": "parallelism=fsdp"}
    cases = {kind: [str(models / kind), line] for kind, line in lines.items()}
    cases["transformers"] = [str(models / "kimi_k2"), "backend=transformers parallelism=fsdp_ep parallelism.ep=2"]
    cases["frozen fp8"] = [str(models / "gpt_oss"), "parallelism=fsdp_ep parallelism.ep=2 lora.rank=2 precision=fp8"]
    results = on_ranks(2, load_shards, cases, preload="torchtitan transformers peft")
    for name, (base, _) in cases.items():
        twin = tensors_in(Path(f"{base}-twin"))
        in_experts = sum(each.numel() for at, each in twin.items() if ".experts." in at and "bias" not in at)
        assert results[name] == [[], [in_experts // 2] * 2]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("hw=mi355x", "An export will be in bfloat16, not quantised."),
        ("hw=cpu", "An export will be in float32, not quantised."),
        ("hw=mi355x lora.rank=2", "an adapter in float32, or with --merge a model in bfloat16"),
    ],
)
def test_the_plan_and_the_launch_say_what_type_the_export_will_have(models, tmp_path, line, expected):
    base = rewrite(shutil.copytree(models / "gpt_oss", tmp_path / "base"), dtype=None)
    for task in ("task=plan", "dry_run=true"):
        assert expected in " ".join(api.check(api.compose([f"model={base}", task, *line.split()])).notes)


@pytest.mark.parametrize("task", ["task=plan", "dry_run=true"])
@pytest.mark.parametrize(
    ("change", "fields", "message"),
    [
        (dict, {"quantization_config": {"quant_method": "awq"}}, "is quantised by awq"),
        (lambda own: {at: own[at] for at in own if not at.endswith("down_proj_scales")}, {}, "has no scale for"),
    ],
)
def test_the_plan_and_the_launch_refuse_what_cannot_be_dequantised(models, tmp_path, task, change, fields, message):
    base = rewrite(shutil.copytree(models / "gpt_oss", tmp_path / "base"), change, **fields)
    with pytest.raises(api.Refusal, match=message):
        api.check(api.compose([f"model={base}", "hw=mi355x", task]))


def test_a_wrapper_around_kimi_k2_is_built_as_deepseek_v3_and_exported_as_published():
    published = {"model_type": "kimi_k25", "text_config": {"model_type": "kimi_k2", "vocab_size": 8}}
    built = under_library_type(published)
    assert built == {"model_type": "kimi_k25", "text_config": {"model_type": "deepseek_v3", "vocab_size": 8}}
    assert with_type_of(published, built) == published


def test_the_parameters_of_an_unknown_architecture_are_counted_as_those_of_the_twin(tmp_path):
    twin = write_published(tmp_path / "twin", "stablelm")
    quantised = write_quantised(twin, tmp_path / "quantised", "int4")
    assert api.plan([f"model={quantised}"]).parameters == sum(each.numel() for each in tensors_in(twin).values())
