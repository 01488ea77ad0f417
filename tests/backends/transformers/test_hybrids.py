"""LoRA, FP8 and compilation on models whose Mamba layers hand a projection's weight to a fused kernel."""

import importlib
import shutil
from pathlib import Path

import peft
import pytest
import torch
from torch.distributed.checkpoint import FileSystemReader
from torch.nn import functional

from primus import api
from primus.backends.transformers import adapters
from primus.backends.transformers.model import blocks_of, compiled_parts, skeleton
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
MAMBA_2 = ("granitemoehybrid", "nemotron_h", "falcon_h1")


def with_fused_kernel(kind, calls):
    """Stands in for mamba-ssm's training kernel, which transformers calls where it is installed and has a GPU."""
    module = importlib.import_module(f"transformers.models.{kind}.modeling_{kind}")

    def fused(projected, conv_weight, conv_bias, dt_bias, decay, *, outproj_weight, headdim, **options):
        calls.append(str(projected.dtype))
        width, heads = outproj_weight.shape[1], len(decay)
        gate, mixed, dt = projected.split([width, len(conv_weight), heads], -1)
        mixed = module.causal_conv1d_fn(mixed.mT, conv_weight, conv_bias, activation="silu").mT
        x, (b, c) = mixed[..., :width].unflatten(-1, (heads, headdim)), mixed[..., None, width:].chunk(2, -1)
        scan = {name: options[name] for name in ("chunk_size", "D", "dt_limit")}
        out = module.mamba2_chunk_scan(x, dt, decay, b, c, dt_bias=dt_bias, dt_softplus=True, **scan).flatten(2)
        out = (out * functional.silu(gate)).to(outproj_weight.dtype)
        if options["rmsnorm_weight"] is not None:
            out = functional.rms_norm(out, [width], options["rmsnorm_weight"], options["rmsnorm_eps"])
        return functional.linear(out, outproj_weight, options["outproj_bias"])

    return replaced(module, mamba2_split_conv1d_scan_combined=fused) if kind in MAMBA_2 else replaced(module)


def last_name(weight):
    return weight.split(".lora_")[0].rpartition(".")[2]


def train_and_export(kind, source, line, scratch):
    with with_fused_kernel(kind, calls := []):
        config, engine, loader = start(f"model={source} {LORA} optimizer.lr=0.03 {line}")
        calls.clear()
        (batch,) = loader.next_step()
        for _ in range(2):
            engine.step([batch])
    fused = bool(calls)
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
        "fused": fused,
    }


def fp8_layers_never_called(source):
    with with_fused_kernel("granitemoehybrid", []):
        _, engine, loader = start(f"model={source} precision=fp8")
        idle = {name: each for name, each in engine._model.named_modules() if type(each).__name__ == "Float8Linear"}
        converted = list(idle)
        for name in converted:
            idle[name].register_forward_hook(lambda *_, name=name: idle.pop(name, None) and None)
        engine.step(loader.next_step())
    return {"converted": converted, "idle": list(idle)}


def types_given_to_the_kernel(source):
    with with_fused_kernel("falcon_h1", calls := []):
        _, engine, loader = start(f"model={source} {LORA} precision=bf16")
        calls.clear()
        engine.step(loader.next_step())
    return sorted(set(calls))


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
    cases["bf16"] = ["types_given_to_the_kernel", models["falcon_h1"]]
    cases["earlier"] = ["go_on_from_an_adapter_on_every_layer", models["jamba"], str(tmp_path_factory.mktemp("runs"))]
    return run_cases(1, call, cases)


@pytest.mark.parametrize("kind", FIELDS)
def test_every_adapter_trains_and_peft_computes_the_same_with_the_export(results, kind):
    assert results[kind]["self_check"]["passed"], results[kind]["self_check"]
    assert results[kind]["untrained"] == []
    assert results[kind]["export_error"] < 1e-5


@pytest.mark.parametrize(("kind", "is_adapted"), [("granitemoehybrid", True), ("nemotron_h", False)])
def test_a_mixer_gives_up_its_fused_kernel_only_for_an_adapter_on_its_output(results, kind, is_adapted):
    assert "in_proj" in results[kind]["adapted"]
    assert ("out_proj" in results[kind]["adapted"], results[kind]["fused"]) == (is_adapted, not is_adapted)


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


def test_a_mixer_is_left_out_of_compilation_where_it_has_its_own_kernels(models, tmp_path, monkeypatch):
    def compiled(hardware):
        config = api.check(api.compose([f"model={models['granitemoehybrid']}", hardware, "dry_run=true"])).config
        return [type(part).__name__ for part in compiled_parts(blocks_of(skeleton(config))[0], config)]

    assert compiled("hw=mi300x") == ["GraniteMoeHybridDecoderLayer"]
    (tmp_path / "mamba_ssm.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert (compiled("hw=cpu"), compiled("hw=mi300x")) == (["GraniteMoeHybridDecoderLayer"], ["GraniteMoeHybridMLP"])
