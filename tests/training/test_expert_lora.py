"""Whole runs of a LoRA on routed experts: their exports in peft, their layouts and their resumes."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch

from primus import api
from primus.families.adapter_sizes import adapter_parameters
from primus.runs.checkpoints import checkpoint_dir
from primus.runs.folder import RunFolder
from primus.training.lora.files import open_pretrained
from primus.training.saved_weights import SavedWeights
from tests.backends.test_fine_tuning import train as take_steps
from tests.support import loop
from tests.support.chats import write_chats
from tests.support.command import losses, result
from tests.support.families import write_family
from tests.support.published_models import tensors_in
from tests.support.ranks import on_ranks
from tests.weights.exporting import adapted, error, export, in_its_class, train

pytestmark = pytest.mark.slow
LORA = "lora.rank=3 lora.alpha=5 optimizer.lr=1e-2 optimizer.warmup_steps=0 optimizer.min_lr_factor=1"
PRELOAD = "torchtitan transformers peft"
EXPORTS = [
    "torchtitan deepseek_v3",  # shared experts and a dense layer have the routed experts' names
    "transformers gpt_oss",  # interleaved, transposed and biased
    "transformers nemotron_h",  # gateless, and stored separately
    "transformers llama4",  # in a wrapper, and transposed without saying so
    "transformers mixtral lora.targets=experts",
]
MODELS = {"torchtitan": "qwen3_moe", "transformers": "gpt_oss"}
EP, FP8 = "parallelism.ep=2", "precision=fp8_rowwise"  # a scale for each tensor would depend on a rank's tokens
LAYOUTS = {
    "ep and cp": f"{EP} parallelism.cp=2 train.keep_gathered=false train.activation_checkpoint=projections",
    "fsdp in fp8": f"parallelism=fsdp {FP8} train.keep_gathered=false train.activation_checkpoint=full",
}


def train_and_export(case):
    """Returns how far peft's and the merged model's logits are from the run's, and three counts of its adapters."""
    (backend, family, *more), root = case[0].split(), Path(case[1])
    base = write_family(root / "base", family)
    data = f"data=chat data.path={write_chats(root / 'chats.jsonl', 2)} data.pack=false train.seq_len=80"
    line = f"model={base} backend={backend} {LORA} {data} train.local_batch_size=1 {' '.join(more)}"
    ours, _ = train(line, run := root / "run")
    adapter, merged = export(run, root / "adapter"), export(run, root / "merged", merge=True)
    config, with_peft = RunFolder(run).read_config(), adapted(base, adapter)
    found = {"adapter": error(with_peft, ours), "merged": error(in_its_class(merged, like=base), ours)}
    found["in peft"] = sum(each.numel() for name, each in with_peft.named_parameters() if ".lora_" in name)
    found["planned"] = adapter_parameters(config.model, config.lora)
    found["trained"] = result(run)["engine"]["trained_parameters"]
    for name, weight in with_peft.named_parameters():
        if re.search(r"(\.experts|moe\.\w+_linear)(\.base_layer)?\.lora_B", name):
            weight.data.zero_()
    return found | {"without experts": error(with_peft, ours)}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    cases = {each: [each, str(tmp_path_factory.mktemp("export"))] for each in EXPORTS}
    found = on_ranks(1, train_and_export, cases, preload=PRELOAD)
    return lambda name: (found[name], Path(cases[name][1]))


@pytest.mark.parametrize("case", EXPORTS)
def test_peft_and_the_merged_model_have_our_logits_to_which_the_experts_adapters_matter(exported, case):
    found, _ = exported(case)
    assert max(found["adapter"], found["merged"]) < 1e-4 < 1e-2 < found["without experts"]
    assert found["trained"] == found["in peft"]
    assert found["planned"] == found["in peft"] or "llama4" in case  # the planner knows Llama 4 only roughly


@pytest.mark.parametrize("case", EXPORTS)
def test_an_adapter_of_experts_opens_as_its_merged_model(exported, case):
    files, merged = open_pretrained(exported(case)[1] / "adapter"), tensors_in(exported(case)[1] / "merged")
    torch.testing.assert_close({name: file.get_tensor(name) for name, file in files.items()}, merged)


def test_lora_targets_experts_adapts_nothing_else(exported):
    settings = json.loads((exported(EXPORTS[-1])[1] / "adapter/adapter_config.json").read_text())
    assert (settings["target_modules"], len(settings["target_parameters"])) == ([], 2 * 2)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("experts")
    for family in MODELS.values():
        write_family(root / family, family)
    write_chats(root / "chats.jsonl", 4)
    return root


def line_of(root, backend, more=""):
    data = f"data=chat data.path={root}/chats.jsonl data.cache_dir={root}/cache train.seq_len=160"
    steps = "train.global_batch_size=2 train.grad_accum=1 train.steps=3"  # the auxiliary loss is of a whole pass
    return f"hw=cpu model={root / MODELS[backend]} backend={backend} {LORA} {data} {steps} {more}"


def in_a_layout(case):
    """Takes steps in an engine, or runs the whole loop in a folder, or resumes a copy of such a run."""
    line, folder, copy = case
    if not folder:
        return take_steps((line, None))
    if copy:
        return loop.resume_copy(folder, copy, 1)["failure"]
    saving = f"checkpoint.every=1 checkpoint.keep=3 gpus_per_node={torch.distributed.get_world_size()} run.dir={folder}"
    return loop.carry_out(api.check(api.compose(f"{line} {saving}".split())))["failure"]


@pytest.fixture(scope="module")
def runs(files):
    by_size, answering = {2: {}, 1: {}}, "generate.every=3 generate.max_tokens=4 generate.prompt=a"
    for backend in MODELS:
        for name, more in LAYOUTS.items():
            by_size[2][f"{backend} {name}"] = line_of(files, backend, f"{more} {answering}"), None, None
        for name, more in {"alone": "", "alone in fp8": FP8}.items():
            by_size[1][f"{backend} {name}"] = line_of(files, backend, f"{more} {answering}"), None, None
        run = str(files / f"{backend} run".replace(" ", "-"))
        by_size[2][f"{backend} run"] = line_of(files, backend, EP), run, None
        by_size[2][f"{backend} resumed"] = None, run, f"{run}-resumed"
        by_size[1][f"{backend} resumed alone"] = (
            line_of(files, backend, "train.local_batch_size=2"),
            f"{run}-alone",
            None,
        )
    found = {2: on_ranks(2, in_a_layout, by_size[2], preload=PRELOAD)}
    for run in files.glob("*-run"):
        copy = shutil.copytree(run, f"{run}-alone", ignore=shutil.ignore_patterns("step-2", "step-3"))
        Path(copy, "result.json").write_text(json.dumps(result(run) | {"status": "stopped"}))
    found[1] = on_ranks(1, in_a_layout, by_size[1], preload=PRELOAD)
    return lambda name: found[2 if name in by_size[2] else 1][name]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("backend", MODELS)
def test_two_ranks_train_and_answer_as_one_does(runs, backend, layout):
    one, two = runs(f"{backend} alone{' in fp8' * ('fp8' in layout)}"), runs(f"{backend} {layout}")
    steps = slice(1 if "fp8" in layout else None)  # an update's last bit may tip a rounding to FP8
    for figure in ("loss", "grad_norm"):
        assert two[figure][steps] == pytest.approx(one[figure][steps], rel=1e-4)
    assert two["stayed_frozen"] and two["has_state_for_adapters_alone"] and two["after"] < two["loss"][0] - 0.1
    assert two["answers"] == one["answers"] or "fp8" in layout


@pytest.mark.parametrize("backend", MODELS)
def test_experts_in_fp8_learn_about_as_unquantised_ones_in_a_third_of_the_bytes(runs, backend):
    fp8, plain = runs(f"{backend} alone in fp8"), runs(f"{backend} alone")
    assert fp8["loss"] == pytest.approx(plain["loss"], rel=0.02) and fp8["facts"]["fp8_frozen_experts"]
    outside_blocks = 4 * 2 * 272 * 64
    assert fp8["frozen_bytes"] - outside_blocks < (plain["frozen_bytes"] - outside_blocks) / 3
    assert fp8["facts"].get("parameters") == plain["facts"].get("parameters")


@pytest.mark.parametrize("backend", MODELS)
def test_a_resume_repeats_every_bit_and_may_leave_expert_parallelism(runs, files, backend):
    assert [runs(f"{backend} {each}") for each in ("run", "resumed", "resumed alone")] == [None] * 3
    whole, resumed, alone = (files / f"{backend}-run{each}" for each in ("", "-resumed", "-alone"))
    saved, again = (dict(SavedWeights(checkpoint_dir(RunFolder(each), 3))) for each in (whole, resumed))
    torch.testing.assert_close(again, saved, rtol=0, atol=0)
    assert sum(".experts.lora_" in name for name in saved) == 2 * 4
    assert losses(resumed) == losses(whole) == pytest.approx(losses(alone), rel=1e-4)
