"""Two ranks that split each sample compute what one rank computes, on both backends.

The table of models tries every family on packed chats, and resumes it. TorchTitan's other layouts are with its tests.
"""

import functools
import shlex
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from primus import api
from primus.data.base import open_loader
from primus.plugins import backend_of
from primus.tasks.measure.mirror import join_mirror
from primus.training.patching import replaced
from primus.weights.source import pretrained_folder
from tests.support.chats import write_chats
from tests.support.configs import SMALL, resolved
from tests.support.families import FAMILIES, write_family
from tests.support.loop import carry_out
from tests.support.published_models import write_published
from tests.support.ranks import on_ranks

SHARED = "hw=cpu train.steps=2 train.global_batch_size=2 train.local_batch_size=2 optimizer.lr=1e-3"
TEXT, CHATS = "data=mock train.seq_len=48", "data=chat data.path={0}/chats.jsonl data.cache_dir={0} train.seq_len=160"
TITAN, LIBRARY, POLICY = "backend=torchtitan", "backend=transformers", "train.activation_checkpoint"
ANSWERING = "lora.rank=2 generate.every=1 generate.max_tokens=3 generate.temperature=0"
BALANCED = "model.moe.aux_loss=0.1 model.moe.aux_scope=sample"
CASES = {
    "a LoRA on TorchTitan": ("llama", f"{TITAN} {CHATS} {ANSWERING} {POLICY}=projections", None),
    "a LoRA on transformers": ("llama", f"{LIBRARY} {CHATS} {ANSWERING} {POLICY}=projections", "heads"),
    "experts and sinks": ("gpt_oss", f"{TEXT} {BALANCED} {POLICY}=full", "heads"),
    "an unknown recurrent layer": ("mamba", TEXT, "some_gathered"),
    "mixing outside attention": ("rwkv", f"{TEXT} train.loss=plain", "loss_only"),
}
FURTHER = {
    "latent attention": ("deepseek_v3", f"{TITAN} {CHATS} {BALANCED} {POLICY}=attention", None),
    "a selection of tokens": ("glm_moe_dsa", f"{CHATS} {BALANCED}", "all_gathered"),
    "a LoRA of a hybrid": ("qwen3_next", f"{CHATS} {ANSWERING} {POLICY}=projections", "heads"),
    "LongRoPE": ("phi3", TEXT, "heads"),
    "a temperature by position": ("llama4", TEXT, "heads"),
    "several rotary axes": ("qwen3_5", f"{TEXT} {POLICY}=gemms", "heads"),
    "biases by distance": ("bloom", f"{TEXT} {POLICY}=attention", "all_gathered"),
    "batches by length": ("gemma4", f"{CHATS} data.pack=false", "heads"),
    "experts on ranks of their own": ("qwen3_5_moe", f"{CHATS} parallelism.ep=-1", "heads"),
    "Mamba 2": ("nemotron_h", f"{TEXT} {POLICY}=attention", "heads"),
    "compiled blocks": ("gemma3", f"{CHATS} train.compile=true {POLICY}=projections", "heads"),
}
UNNAMED = {"mamba": {"state_size": 4}, "bloom": {}, "rwkv": {}}


def build(line):
    ranks = dist.get_world_size()
    layout = f"gpus_per_node={ranks} parallelism.cp={ranks}"
    config = api.check(api.compose(shlex.split(f"{SHARED} {layout} {line}"))).config
    torch.compiler.reset()
    engine = backend_of(config).build(config, torch.device("cpu"))
    engine.load_pretrained(pretrained_folder(config))
    return config, engine, open_loader(config, engine.data_rank)


def train(line):
    config, engine, loader = build(line)
    embedded, sent, stock = set(), [], dist.all_to_all_single
    embedding = next(each for each in engine._parts[0].modules() if isinstance(each, torch.nn.Embedding))
    hook = embedding.register_forward_pre_hook(lambda _, inputs: embedded.add(inputs[0].shape[1]))
    first, second = loader.next_step(), loader.next_step()
    steps = [engine.step(first)]
    with replaced(dist, all_to_all_single=lambda *args, **group: sent.append(args[1].numel()) or stock(*args, **group)):
        steps.append(engine.step(second))
    scores = engine.infer(lambda model, batch: model.log_probabilities(batch), first[0])
    figures = [*(figure for step in steps for figure in (step.loss, step.grad_norm)), engine.evaluate(first)]
    hook.remove()
    ranks = SimpleNamespace(rank=dist.get_rank(), size=dist.get_world_size(), gather=gathered, progress=lambda *_: None)
    planned = [each for each in backend_of(config).collectives(config) if each.group == "cp"]
    return {
        "figures": figures,
        "scores": scores.flatten().tolist(),
        "answers": repr(engine.generate_samples(None, ranks).answers if config.generates else None),
        "embedded": sorted(embedded),
        "split": engine.facts.get("context_split"),
        "notes": engine.notes,
        "sent": sorted(sent),
        "planned": sorted(each.elements for each in planned for _ in range(each.calls)),
    }


def gathered(value):
    dist.all_gather_object(everyone := [None] * dist.get_world_size(), value)
    return everyone


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Returns a function that gives a case's results on one rank and on two."""
    folder = tmp_path_factory.mktemp("context")
    write_chats(folder / "chats.jsonl", 12)

    @functools.cache
    def model(name):
        return (write_family if name in FAMILIES else write_published)(folder / name, name, **UNNAMED.get(name, {}))

    @functools.cache
    def run(is_further):
        cases = FURTHER if is_further else CASES
        lines = {name: f"model={model(kind)} {line.format(folder)}" for name, (kind, line, _) in cases.items()}
        return [on_ranks(size, train, lines, preload="torchtitan transformers") for size in (1, 2)]

    return lambda case: [each[case] for each in run(case in FURTHER)]


@pytest.mark.slow
@pytest.mark.parametrize("case", [*CASES, *(pytest.param(each, marks=pytest.mark.exhaustive) for each in FURTHER)])
def test_two_ranks_that_each_hold_half_the_tokens_follow_one(trained, case):
    (one, two), split = trained(case), (CASES | FURTHER)[case][2]
    assert two["figures"] == pytest.approx(one["figures"], rel=1e-4)
    assert two["scores"] == pytest.approx(one["scores"], rel=1e-4, abs=1e-4)
    assert two["answers"] == one["answers"]
    assert two["split"] == split
    assert any("parallelism.cp" in note for note in two["notes"]) == (split not in ("heads", None))
    if case != "batches by length":  # its lengths are rounded up to a multiple of the degree
        assert two["embedded"] == [
            each // (1 if split in ("all_gathered", "loss_only") else 2) for each in one["embedded"]
        ]


@pytest.mark.slow
def test_a_policy_that_keeps_the_projections_repeats_no_exchange_and_full_checkpointing_repeats_each(trained):
    """Both models have two layers, and a layer has one exchange to its heads and one back."""
    kept, repeated = (trained(case)[1] for case in ("a LoRA on TorchTitan", "experts and sinks"))
    assert (len(kept["sent"]), len(repeated["sent"])) == (2 * 2 * 2, 2 * 2 * 3)
    assert kept["sent"] == kept["planned"]


def curve(line):
    ranks = dist.get_world_size()
    words = f"{SHARED} gpus_per_node={ranks} parallelism.cp={ranks} {line}/{ranks}".split()
    outcome = carry_out(api.check(api.compose(words)))
    assert outcome["failure"] is None, outcome["failure"]
    return [step[name] for step in outcome["metrics"] for name in ("loss", "grad_norm")]


@pytest.mark.slow
@pytest.mark.parametrize("backend", [TITAN, pytest.param(LIBRARY, marks=pytest.mark.exhaustive)])
def test_dpo_sums_each_answers_tokens_over_the_ranks(backend, tmp_path):
    model, pairs = write_family(tmp_path / "model", "llama"), write_chats(tmp_path / "pairs.jsonl", 8, pairs=True)
    line = f"model={model} {backend} data=preference data.path={pairs} data.cache_dir={tmp_path}/cache"
    cases = {"dpo": f"{line} train.seq_len=160 run.dir={tmp_path}"}
    one, two = (on_ranks(size, curve, cases, preload="torchtitan transformers")["dpo"] for size in (1, 2))
    assert len(two) == 4
    assert two == pytest.approx(one, rel=1e-4)


def split_among_mirrored_ranks(line):
    dist.destroy_process_group()
    join_mirror(2)
    config = resolved(f"{line} backend=transformers gpus_per_node=2 parallelism.cp=2")
    return backend_of(config).build(config, torch.device("cpu")).facts["context_split"]


@pytest.mark.slow
def test_a_measurement_splits_the_samples_though_its_ranks_cannot_check_that():
    assert on_ranks(1, split_among_mirrored_ranks, {"llama": SMALL}, preload="transformers")["llama"] == "heads"
