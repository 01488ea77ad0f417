"""LoRA, FP8 and compilation on models with Mamba's layers."""

import shutil
from pathlib import Path

import peft
import pytest
import torch
from torch.distributed.checkpoint import FileSystemReader

from primus import api
from primus.backends.transformers import adapters
from primus.backends.transformers.blocks import blocks_of, compiled_parts
from primus.backends.transformers.mamba import is_mixer
from primus.backends.transformers.model import empty_model, skeleton
from primus.errors import Refusal
from primus.training.lora.files import write_adapter
from primus.training.patching import replaced
from primus.training.tensors import is_adapter
from tests.backends.transformers.cases import run_cases, start
from tests.support.hybrid_models import FIELDS, write_hybrid
from tests.support.loop import carry_out
from tests.support.tiny_models import load

pytestmark = pytest.mark.slow
LORA = "lora.rank=2 train.activation_checkpoint=none"


def last_name(weight):
    return weight.split(".lora_")[0].rpartition(".")[2]


def train_and_export(kind, source, line, scratch):
    config, engine, loader = start(f"model={source} {LORA} optimizer.lr=0.03 {line}")
    (batch,) = loader.next_step()
    for _ in range(2):
        engine.step([batch])
    weights = {name: each for name, each in engine.weights().items() if is_adapter(name)}
    write_adapter(config, weights, None, Path(scratch))
    with torch.no_grad():
        exported, tokens = peft.PeftModel.from_pretrained(load(source), scratch), torch.from_numpy(batch.inputs)
        ours, theirs = (each(input_ids=tokens, use_cache=False).logits for each in (engine._model, exported))
    return {
        "adapted": sorted(set(map(last_name, weights))),
        "untrained": [name for name, each in weights.items() if ".lora_B" in name and not each.any()],
        "export_error": ((ours - theirs).abs().max() / ours.abs().max()).item(),
        "self_check": engine.facts["self_check"],
        "notes": engine.notes,
        "mixers_in_training_mode": [each.training for each in engine._model.modules() if is_mixer(each)],
    }


def fp8_layers_never_called(source):
    _, engine, loader = start(f"model={source} precision=fp8")
    idle = {name: each for name, each in engine._model.named_modules() if type(each).__name__ == "Float8Linear"}
    converted = list(idle)
    for name in converted:
        idle[name].register_forward_hook(lambda *_, name=name: idle.pop(name, None) and None)
    engine.step(loader.next_step())
    return {"converted": converted, "idle": list(idle)}


def types_of_the_multipliers(source):
    model = start(f"model={source} {LORA} precision=bf16")[1]._model
    return sorted({str(each.mup_vector.dtype) for each in model.modules() if is_mixer(each)})


def go_on_from_an_adapter_on_every_layer(source, scratch):
    """Resumes, and starts from, a run that has an adapter on every targeted layer, as earlier releases gave it."""

    def saved(name, line):
        shared = f"hw=cpu gpus_per_node=1 {LORA} train.seq_len=16 checkpoint.every=1 run.dir={scratch}/{name}"
        assert carry_out(api.check(api.compose(f"{shared} {line}".split())))["failure"] is None
        newest = max(Path(scratch, name).glob("checkpoints/step-*"))
        names = FileSystemReader(newest).read_metadata().state_dict_metadata
        return [newest.name, sorted(name for name in names if is_adapter(name))]

    def every_layer(config, *_, **__):
        return adapters.targeted_layers(skeleton(config), config), []

    with replaced(adapters, choose_layers=every_layer):
        first = saved("first", f"model={source} train.steps=2")
    shutil.rmtree(Path(scratch, "first/checkpoints/step-2"))
    Path(scratch, "first/result.json").unlink()
    resumed = saved("first", f"model={source} train.steps=2")
    return [first, resumed, saved("second", f"checkpoint.init_from={scratch}/first train.steps=2")]


def call(case):
    return globals()[case[0]](*case[1:])


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {kind: str(write_hybrid(tmp_path_factory.mktemp(kind), kind)) for kind in FIELDS}


@pytest.fixture(scope="module")
def results(models, tmp_path_factory):
    def lora(kind, line=""):
        return ["train_and_export", kind, models[kind], line, str(tmp_path_factory.mktemp("adapter"))]

    cases = {kind: lora(kind) for kind in FIELDS} | {"attention": lora("nemotron_h", "lora.targets=attention")}
    cases["fp8"] = ["fp8_layers_never_called", models["granitemoehybrid"]]
    cases["bf16"] = ["types_of_the_multipliers", models["falcon_h1"]]
    cases["earlier"] = ["go_on_from_an_adapter_on_every_layer", models["jamba"], str(tmp_path_factory.mktemp("runs"))]
    return run_cases(1, call, cases)


@pytest.mark.parametrize("kind", FIELDS)
def test_every_adapter_trains_and_peft_computes_the_same_with_the_export(results, kind):
    assert results[kind]["self_check"]["passed"], results[kind]["self_check"]
    assert results[kind]["untrained"] == []
    assert results[kind]["export_error"] < 1e-5


@pytest.mark.parametrize(("kind", "is_adapted"), [("granitemoehybrid", True), ("nemotron_h", False)])
def test_a_mixers_output_gets_an_adapter_where_peft_can_load_one(results, kind, is_adapted):
    assert "in_proj" in results[kind]["adapted"]
    assert ("out_proj" in results[kind]["adapted"]) == is_adapted


def test_the_first_mamba_gives_up_its_fused_kernel_for_an_adapter(results):
    assert results["jamba"]["mixers_in_training_mode"] == [False]


def test_a_layer_that_the_model_never_calls_gets_no_adapter_and_the_run_says_so(results):
    assert {"x_proj", "dt_proj"} & set(results["jamba"]["adapted"]) == {"x_proj"}
    assert "layers named dt_proj. They get no adapter." in results["jamba"]["notes"][-1]


def test_attention_is_found_where_the_model_calls_it_a_mixer(results):
    assert results["attention"]["adapted"] == ["k_proj", "o_proj", "q_proj", "v_proj"]


def test_a_saved_adapter_goes_on_with_the_layers_that_it_began_with(results):
    first, resumed, started_from = results["earlier"]
    assert any("dt_proj" in name for name in first[1])
    assert resumed == started_from == first


def test_falcon_h1s_multipliers_leave_its_projections_in_bf16(results):
    assert results["bf16"] == ["torch.bfloat16"]


def test_every_layer_that_is_counted_as_fp8_computes(results):
    assert any(name.endswith("mamba.out_proj") for name in results["fp8"]["converted"])
    assert results["fp8"]["idle"] == []


@pytest.mark.parametrize(("kind", "fields"), [("mamba", {}), ("granitemoehybrid", {"layer_types": ["mamba"] * 2})])
def test_adapters_on_attention_are_refused_before_launch_for_a_model_without_any(tmp_path, kind, fields):
    words = [f"model={write_hybrid(tmp_path, kind, **fields)}", "hw=cpu", "lora.rank=2"]
    api.check(api.compose(words))
    with pytest.raises(Refusal, match=r"no attention layers for lora.targets=attention. Use lora.targets=all"):
        api.check(api.compose([*words, "lora.targets=attention"]))


def test_only_the_first_mamba_is_left_out_of_compilation_where_it_has_its_own_kernels(models, tmp_path, monkeypatch):
    def is_whole(kind, hardware):
        config = api.check(api.compose([f"model={models[kind]}", hardware, "dry_run=true"])).config
        block = blocks_of(empty_model(config))[0]
        return compiled_parts(block, config) == [block]

    assert is_whole("jamba", "hw=mi300x")
    (tmp_path / "mamba_ssm.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert is_whole("jamba", "hw=cpu")
    assert is_whole("granitemoehybrid", "hw=mi300x")
    assert not is_whole("jamba", "hw=mi300x")
