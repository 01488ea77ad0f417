"""Recurrent layers in whole models. The table of models has the named families' runs."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.device_mesh import init_device_mesh

from primus import api
from primus.backends.transformers.blocks import blocks_of, wrap_block
from primus.backends.transformers.bounds import BOUNDS
from primus.errors import Refusal
from primus.kernels.catalog import candidates
from primus.kernels.comparison import relative_error
from primus.kernels.recurrent.shapes import Scan, scan_of
from primus.kernels.ulysses import Ulysses
from tests.backends.transformers.cases import run_cases
from tests.backends.transformers.recurrent_cases import (
    FIELDS,
    errors,
    gradient,
    one_by_one,
    packed,
    twins,
)

FORMS = ("qwen3_5_text", "nemotron_h", "lfm2")


def config_of(folder, kind, line):
    twins(kind)[1].save_pretrained(folder)
    return api.check(api.compose([f"model={folder}", "train.seq_len=32", "dry_run=true", *line.split()])).config


def mixer_of(model):
    return next(each for each in model.modules() if getattr(each, "mixes_by_heads", False))


@pytest.mark.parametrize("kind", FIELDS)
def test_packed_documents_and_cached_answers_get_the_librarys_own_logits(kind):
    assert max(errors(kind)) < 2e-5


@pytest.mark.parametrize("policy", ["full", "gemms"])
def test_a_recomputed_block_has_the_bounds_of_its_own_batch(tmp_path, policy):
    (ours, plain), config = twins("nemotron_h"), config_of(tmp_path, "nemotron_h", "hw=cpu")
    blocks_of(ours)[0] = wrap_block(blocks_of(ours)[0], config, policy)
    batches = [(torch.randint(3, 64, (1, 12)), lengths) for lengths in ((3, 9), (7, 1, 4))]
    found, expected = (
        gradient(model, torch.cat([run(model, *each) for each in batches]))
        for model, run in ((ours, packed), (plain, one_by_one))
    )
    assert relative_error(found, expected) < 2e-5


@pytest.mark.parametrize("kind", FORMS)
def test_a_checkpointed_block_is_one_graph_for_any_number_of_documents(tmp_path, monkeypatch, kind):
    config = config_of(tmp_path, kind, "hw=cpu train.compile=true")
    (ours, plain), compiler = twins(kind), CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=compiler, fullgraph=True))
    wrap_block(blocks_of(ours)[0], config, "gemms")
    for lengths in ((3, 9), (2, 1, 4, 5)):
        tokens = torch.randint(3, 64, (1, 12))
        expected = gradient(plain, one_by_one(plain, tokens, lengths))
        assert relative_error(gradient(ours, packed(ours, tokens, lengths)), expected) < 2e-5
    assert compiler.frame_count == 1


def error_on_split_samples(case):
    kind, lengths = case
    layer, ulysses = mixer_of(twins(kind)[0]), Ulysses(init_device_mesh("cpu", (dist.get_world_size(),)))
    getattr(layer, BOUNDS).positions = lengths and torch.cat([torch.arange(each) for each in lengths])[None]
    hidden = torch.randn(1, 12, 32)
    expected = gradient(layer, layer(hidden))
    for module in layer.modules():
        module.ulysses = ulysses
    dist.all_reduce(found := gradient(layer, layer(ulysses.split(hidden))))
    return relative_error(found, expected)


@pytest.mark.slow
def test_two_ranks_that_split_the_tokens_give_a_layer_the_gradient_of_one():
    """Qwen's three heads do not divide, and the second document begins within the convolution's reach of the split."""
    cases = {f"{kind} {lengths}": [kind, lengths] for kind in FORMS for lengths in (None, [5, 7])}
    found = run_cases(2, error_on_split_samples, cases)
    assert {name: found[name] for name in cases} == pytest.approx(dict.fromkeys(cases, 0), abs=2e-5)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("qwen3_5_text", Scan("delta", 3, 1, 8, 12)),
        ("kimi_linear", Scan("delta_by_channel", 2, 2, 8, 8)),
        *((kind, Scan("mamba2", 4, 2, 8, 16)) for kind in ("nemotron_h", "falcon_h1", "mamba2")),
    ],
)
def test_a_gpu_tries_the_library_of_the_scan_that_the_config_describes(tmp_path, kind, expected):
    config = config_of(tmp_path, kind, "hw=mi355x")
    assert scan_of(config) == expected
    assert candidates(config, "recurrent") == ["plain", "mamba" if expected.rule == "mamba2" else "fla"]


@pytest.mark.parametrize(
    ("kind", "line", "reason"),
    [
        ("qwen3_5_text", "hw=cpu kernels.recurrent=fla", "needs a GPU"),
        ("qwen3_5_text", "hw=mi355x kernels.recurrent=mamba", "does not compute this model's recurrent layers"),
        ("lfm2", "hw=mi355x kernels.recurrent=fla", "is for models with gated delta rule or Mamba 2 layers"),
    ],
)
def test_a_kernel_that_cannot_run_is_refused_before_launch(tmp_path, kind, line, reason):
    with pytest.raises(Refusal, match=f"{reason}.*Use kernels.recurrent=auto"):
        config_of(tmp_path, kind, line)
