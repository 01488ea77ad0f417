"""Routed experts on backend=transformers, with the other features. The table of models covers each family alone."""

import json
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch._dynamo.utils import counters

from primus import api
from primus.errors import Refusal
from primus.kernels import routing
from primus.training.patching import replaced
from tests.backends.transformers.cases import run_cases, start
from tests.support import faults
from tests.support.families import write_family
from tests.support.ranks import on_tier
from tests.support.softgpu.machine import STAND_INS
from tests.support.tiny_models import write_model

EP = "parallelism.ep=2"
MUON, CLIPPED = "optimizer.algorithm=muon", "optimizer.max_grad_norm=0.5"
COMPILED, POLICY = "train.compile=true", "train.activation_checkpoint"
TWO_PASSES = "model.moe.aux_scope=sample model.moe.aux_loss=0.1"
VARIANTS = {
    "compiled whole": (1, "qwen3_moe", "", f"{COMPILED} {POLICY}=full"),
    "compiled in pieces": (2, "gpt_oss", "", f"{EP} {COMPILED} {POLICY}=projections"),
    "recomputed": (2, "deepseek_v3", TWO_PASSES, f"{EP} {POLICY}=full train.local_batch_size=1"),
    "Muon": (2, "qwen3_moe", f"{MUON} {CLIPPED}", f"{EP} {POLICY}=gemms"),
    "even": (2, "llama4", "train.even_routing=true", f"{EP} {POLICY}=attention"),
    "context": (2, "gemma4_moe", "", f"{EP} parallelism.cp=2 train.local_batch_size=4"),
    "sharded by expert": (4, "qwen3_moe", f"{MUON} {CLIPPED}", f"{EP} {POLICY}=full"),
    "sharded by column": (4, "mixtral", MUON, EP),
    "HSDP": (4, "gpt_oss", "", f"{EP} parallelism.dp_replicate=2 parallelism.dp_shard=2"),
}
"""Each variant's ranks and family, the settings that it shares with a plain run on one rank, and then its own."""


def call(case):
    return globals()[case[0]](*case[1:])


def figures(engine, loader, steps):
    taken = [engine.step(loader.next_step()) for _ in range(steps)]
    return [each for step in taken for each in (step.loss, step.grad_norm, *step.metrics.values())]


def trained(line):
    faults.stand_in_for_inductor(lambda: False)
    counters.clear()
    _, engine, loader = start(line)
    found = {"figures": figures(engine, loader, 3), "graphs": counters["stats"]["unique_graphs"]}
    found |= {"breaks": list(counters["graph_break"]), "checked": engine.facts["self_check"]["passed"]}
    return found | {"evaluated": engine.evaluate_terms(loader.next_step())}


def state_of(engine):
    return {"model": engine.weights(), "optimizer": engine.optimizer_state()}


def resumed(line, others, scratch):
    """Returns the figures of steps 2 and 3: in one run, and from its checkpoint under each of the other settings."""
    _, engine, loader = start(line)
    figures(engine, loader, 1)
    dcp.save(state_of(engine), checkpoint_id=scratch)
    found = [figures(engine, loader, 2)]
    for other in others:
        _, engine, loader = start(f"{line} {other}")
        dcp.load(state_of(engine), checkpoint_id=scratch)
        engine.resume_at(1)
        loader.next_step()
        found.append(figures(engine, loader, 2))
    return found


def with_deepep(line):
    """Returns the figures of the all-to-all and of DeepEP, which the launch would refuse on a CPU."""
    from primus.config.convert import updated
    from primus.data.base import open_loader
    from primus.plugins import backend_of

    sys.path.append(str(STAND_INS))
    config, engine, loader = start(f"{line} checkpoint.init_from=null")
    config = updated(config, {"kernels.dispatch": "deepep", "kernels.grouped_mm": "turbo"})
    other = backend_of(config).build(config, torch.device("cpu"))
    return [figures(engine, loader, 2), figures(other, open_loader(config, dist.get_rank()), 2)]


def with_wrong_experts(line):
    """Trains a model whose experts Primus would compute wrongly, as it might those of a class that it has not met."""
    with replaced(routing, combine=lambda *given, right=routing.combine: 2 * right(*given)):
        config, engine, loader = start(line)
        return {"ep": config.parallelism.ep, "figures": figures(engine, loader, 3), "notes": " ".join(engine.notes)}


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    """`outcome(ranks)` has the results of the cases for that many ranks."""
    folder, cases, results = tmp_path_factory.mktemp("experts"), {1: {}, 2: {}, 4: {}}, {}
    fields = {"mixtral": {"num_local_experts": 2}}  # so that four ranks have half an expert each
    families = {family for _, family, *_ in VARIANTS.values()}
    model = {each: f"data=mock model={write_family(folder / each, each, **fields.get(each, {}))}" for each in families}
    for name, (ranks, family, shared, own) in VARIANTS.items():
        cases[1][f"plain {name}"] = "trained", f"{model[family]} {shared}"
        cases[ranks][name] = "trained", f"{model[family]} {shared} {own}"
    for ranks, family in ((2, "deepseek_v3"), (4, "mixtral")):
        others = ["", "parallelism.ep=1"]
        cases[ranks]["resumed"] = "resumed", f"{model[family]} {EP}", others, str(folder / f"saved-{ranks}")
    cases[2]["wrong"] = "with_wrong_experts", model["gpt_oss"]
    cases[2]["wrong LoRA"] = "with_wrong_experts", f"{model['gpt_oss']} lora.rank=2"
    cases[1]["dense LoRA"] = "trained", f"{model['gpt_oss']} lora.rank=2 lora.routed_experts=false"
    cases[2]["DeepEP"] = "with_deepep", f"{model['qwen3_moe']} {EP} precision=bf16 {POLICY}=attention"

    def of(ranks):
        if ranks not in results:
            results[ranks] = run_cases(ranks, call, cases[ranks])
        return results[ranks]

    return of


@pytest.mark.slow
@pytest.mark.parametrize("name", [on_tier(ranks, name) for name, (ranks, *_) in VARIANTS.items()])
def test_a_variant_follows_a_plain_run_on_one_rank(outcome, name):
    """Muon orthogonalises in BF16, which magnifies the rounding of the gradients."""
    ranks, _, shared, _ = VARIANTS[name]
    found, plain, tolerance = outcome(ranks)[name], outcome(1)[f"plain {name}"], 1e-3 if MUON in shared else 1e-5
    assert found["checked"]
    assert found["figures"] == pytest.approx(plain["figures"], rel=tolerance)
    assert found["evaluated"] == pytest.approx(plain["evaluated"], rel=tolerance)


@pytest.mark.slow
def test_the_layers_share_their_graphs_and_none_breaks(outcome):
    """Both have one for the loss. The pieces are two kinds of attention, a norm, the router, and the experts' three."""
    whole, pieces = outcome(1)["compiled whole"], outcome(2)["compiled in pieces"]
    assert (whole["graphs"], whole["breaks"]) == (1 + 1, [])
    assert (pieces["graphs"], pieces["breaks"]) == (1 + 2 + 1 + 1 + 3, [])


@pytest.mark.slow
def test_even_routing_gives_every_expert_the_same_load(outcome):
    *_, load_max, idle = outcome(2)["even"]["figures"]
    assert (load_max, idle) == (1, 0)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [on_tier(each, each) for each in (2, 4)])
def test_a_checkpoint_resumes_bit_for_bit_and_under_another_layout(outcome, ranks):
    uninterrupted, same, without_ep = outcome(ranks)["resumed"]
    assert same == uninterrupted
    assert without_ep == pytest.approx(uninterrupted, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "plain", "note"),
    [
        ("wrong", "plain compiled in pieces", "parallelism.ep=2 has no effect"),
        ("wrong LoRA", "dense LoRA", "they get no adapters"),
    ],
)
def test_experts_that_fail_the_self_check_train_by_their_own_code(outcome, name, plain, note):
    found = outcome(2)[name]
    assert found["ep"] == 2
    assert note in found["notes"]
    assert found["figures"] == pytest.approx(outcome(1)[plain]["figures"], rel=1e-5)


@pytest.mark.slow
def test_deepep_trains_as_the_all_to_all_does(outcome):
    by_all_to_all, by_deepep = outcome(2)["DeepEP"]
    assert by_deepep == pytest.approx(by_all_to_all, rel=0.03)
    assert by_deepep != by_all_to_all


def test_a_bias_has_the_gradient_of_its_own_experts_rows_and_the_last_expert_takes_the_padding():
    counts, experts = routing.expert_of_each_row(torch.tensor([2, 0, 1], dtype=torch.int32), 5)
    assert (counts.tolist(), experts.tolist()) == ([2, 0, 3], [0, 0, 2, 2, 2])
    biases = torch.tensor([[10.0], [20.0], [30.0]], requires_grad=True)
    out = routing.add_biases(torch.ones(5, 1), biases, experts)
    out.backward(torch.arange(1.0, 6.0)[:, None])
    assert (out.flatten().tolist(), biases.grad.flatten().tolist()) == ([11, 11, 31, 31, 31], [3, 0, 12])


def checked(folder, line):
    return api.check(api.compose(f"model={folder} gpus_per_node=2 train.seq_len=32 dry_run=true {line}".split()))


def test_experts_that_keep_their_own_code_are_refused_what_needs_primus_to_compute_them(tmp_path):
    write_model(tmp_path, "mixtral")
    settings = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(settings | {"auto_map": {"AutoModelForCausalLM": "own.Model"}}))
    (tmp_path / "own.py").write_text("Model = None\n")
    remote = "hw=mi355x model.trust_remote_code=true"
    assert checked(tmp_path, remote).config.parallelism.ep == 1
    for setting in (EP, "train.even_routing=true", "kernels.grouped_mm=turbo"):
        with pytest.raises(Refusal, match=f"{setting.partition('=')[0]}.* experts are in its own code"):
            checked(tmp_path, f"{remote} {setting}")


def test_a_gather_in_fp8_is_warned_of_whether_it_is_typed_or_implied(tmp_path):
    write_model(tmp_path, "mixtral")
    for line in ("precision=fp8", "precision=fp8 precision.all_gather=true"):
        assert any("precision.all_gather has no effect" in note for note in checked(tmp_path, f"hw=cpu {line}").notes)


def test_deepep_is_refused_for_experts_with_biases_and_clamps(tmp_path):
    write_model(tmp_path, "gpt_oss")
    with pytest.raises(Refusal, match="deepep computes only SwiGLU experts without biases or clamps"):
        checked(tmp_path, f"hw=mi355x {EP} kernels.dispatch=deepep")
