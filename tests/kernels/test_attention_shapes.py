"""The choice of an attention kernel for a model whose layers differ in shape, as Gemma 4's do."""

import importlib

import pytest
import torch

from primus import api
from primus.backends.transformers import attention_shapes
from primus.config.convert import updated
from primus.errors import RunFailure
from primus.kernels import benchmark
from primus.kernels.attention_benchmark import AttentionShape, time_attention
from primus.runs.folder import RunFolder
from primus.runs.result import Result, read_result, write_result
from primus.worker.rank import Rank
from primus.worker.startup import kernel_selection
from primus.worker.world import World
from tests.support.tiny_models import write_model

pytestmark = pytest.mark.slow
GEMMA_4 = {"head_dim": 32, "global_head_dim": 512, "vocab_size_per_layer_input": 272, "hidden_size_per_layer_input": 8}
# A miniature has at most eight layers, so only the whole model shows the last one.
GEMMA_4 |= {"num_hidden_layers": 10, "sliding_window": 8, "layer_types": [*["sliding_attention"] * 9, "full_attention"]}
CPU = torch.device("cpu")


def config_of(folder, line=""):
    words = f"model={folder} backend=transformers hw=cpu gpus_per_node=1 train.seq_len=24 precision=bf16 {line}"
    return api.check(api.compose(words.split())).config


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    heads = {"gemma": {}, "narrow gemma": {"global_head_dim": 256}}
    return {
        name: write_model(tmp_path_factory.mktemp("model"), "gemma4_text", **GEMMA_4 | fields)
        for name, fields in heads.items()
    }


@pytest.fixture
def choose(stand_ins, tmp_path, monkeypatch):
    """Selects as on a GPU where FlashAttention is the fastest kernel, and takes heads of at most 256 as CK does."""
    flash = importlib.import_module("flash_attn")
    attend, calls = flash.flash_attn_func, []

    def limited(q, *others, **options):
        calls.append(q.shape[-1])
        if q.shape[-1] > 256:
            raise RuntimeError("CK only supports head dimension at most 256")
        return attend(q, *others, **options)

    def seconds(run, _):
        calls.clear()
        run()
        return 0.001 if calls else 0.002

    monkeypatch.setattr(flash, "flash_attn_func", limited)
    monkeypatch.setattr(benchmark, "_seconds", seconds)
    monkeypatch.setattr(World, "gather", lambda _, value: [value])
    monkeypatch.setattr(World, "forget_peak_memory", lambda _: None)
    (tmp_path / "logs").mkdir()

    def choose(model, kernel="auto", earlier=None):
        config = updated(config_of(model), {"hw.device": "gpu", "hw.vendor": "amd", "kernels.attention": kernel})
        monkeypatch.setattr(
            kernel_selection, "candidates", lambda *_: ["sdpa", "flash"] if kernel == "auto" else [kernel]
        )
        kernels = {"attention": earlier} if earlier else {}
        write_result(folder := RunFolder(tmp_path), Result(hardware={"name": config.hw.name}, kernels=kernels))
        if earlier:
            (folder.checkpoints / "step-1").mkdir(parents=True, exist_ok=True)
        kernel_selection.choose_kernels(Rank(config, folder, World(0, 1, CPU, "1", None, None), None, None))
        return read_result(folder).kernels["attention"]

    return choose


def test_every_layers_shape_is_found(models):
    found = attention_shapes.attention_shapes(config_of(models["gemma"]), CPU)
    assert found == {AttentionShape(4, 2, 32, 32, 24, 24, window=8): 9, AttentionShape(4, 2, 512, 512, 24, 24): 1}


def test_the_fastest_kernel_is_chosen_only_if_it_takes_every_shape(choose, models):
    assert choose(models["narrow gemma"])["chosen"] == "flash"
    choice = choose(models["gemma"])
    assert choice["chosen"] == "sdpa"
    assert "at most 256 (at 4 heads of 512 on 2 key-value heads" in choice["trials"]["flash"]["problem"]


def test_a_named_kernel_that_lacks_a_shape_fails_the_run_with_that_shape_and_a_way_out(choose, models):
    with pytest.raises(RunFailure, match=r"heads of 512.*Use kernels.attention=auto"):
        choose(models["gemma"], "flash")


def test_a_resume_keeps_its_kernel_unless_a_shape_that_was_never_tried_rules_it_out(choose, models):
    slower = choose(models["narrow gemma"], earlier={"chosen": "sdpa", "trials": {}})
    assert slower["chosen"] == "sdpa"
    assert choose(models["narrow gemma"], earlier=slower | {"trials": {}})["trials"] == {}, "nothing is tried twice"
    assert choose(models["gemma"], earlier={"chosen": "flash", "trials": {}})["chosen"] == "sdpa"


def test_auto_takes_the_kernel_for_any_shape_where_the_shapes_cannot_be_found(choose, models, monkeypatch):
    monkeypatch.setattr(attention_shapes, "probe", lambda *_: 1 / 0)
    assert list(choose(models["narrow gemma"])["trials"]) == ["sdpa"]


def test_a_kernel_that_ignores_a_cap_or_sees_one_key_too_many_is_ruled_out(stand_ins, models, monkeypatch):
    def problem(**kind):
        shapes = {AttentionShape(2, 1, 8, 8, 1024, 1024, **kind): 1}
        return time_attention(config, ["flash"], shapes, CPU)["flash"].problem

    config, flash = config_of(models["gemma"], "train.local_batch_size=1"), importlib.import_module("flash_attn")
    monkeypatch.setattr(benchmark, "median_seconds", lambda *_: 1.0)
    assert problem(window=1000, has_sinks=True) is None
    assert "is off by" in problem(cap=50.0)
    attend = flash.flash_attn_func
    monkeypatch.setattr(
        flash,
        "flash_attn_func",
        lambda *qkv, window_size, **options: attend(*qkv, window_size=(window_size[0] + 1, 0), **options),
    )
    assert "is off by" in problem(window=1000)


def test_auto_goes_on_to_a_general_kernel_if_no_candidate_passes(choose, models, monkeypatch):
    monkeypatch.setattr(kernel_selection, "reserve_attention", lambda _: ["blockwise"])
    assert "blockwise" not in choose(models["narrow gemma"])["trials"]
    monkeypatch.setattr(benchmark, "missing_library", lambda name: None if name == "blockwise" else "it is broken")
    assert choose(models["narrow gemma"])["chosen"] == "blockwise"
