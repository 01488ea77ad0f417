"""A fine-tune's batch, a recipe's batch at another length, and what a plan checks and quotes for them."""

import json

import pytest

from primus import api
from primus.errors import Refusal
from primus.jobs.claim import claim_folder
from primus.plan.derive import derive
from primus.plan.length import length_from_data
from primus.runs.folder import RunFolder
from tests.plan.test_tuned_by_default import store
from tests.support.command import succeed
from tests.support.configs import request, resolved
from tests.support.full_size import write_config

GPU = "hw=mi355x plan.timing_budget=0"
TALK = json.dumps({"prompt": "a" * 100, "completion": "b" * 71}) + "\n"  # 204 bytes


def planned(line):
    return api.plan(f"{GPU} {line}".split())


def chats(folder, count):
    (folder / "chats.jsonl").write_text(TALK * count)
    return f"data=chat data.path={folder}/chats.jsonl"


@pytest.mark.parametrize(
    ("line", "samples"),
    [
        ("model=llama3_70b lora.rank=16", 8),
        ("model=llama3_70b lora.rank=16 train.seq_len=2048 nodes=2", 32),
        ("model=llama3_70b lora.rank=16 train.seq_len=32768 nodes=4", 32),
        ("model=llama3_8b data=preference tune=false", 8),
        ("model=qwen3_8b data=chat data.pack=false", 64),
        ("model=qwen3_8b data=chat train.local_batch_size=3", 24),
    ],
)
def test_a_fine_tune_fits_and_takes_65536_tokens_a_step_or_a_sample_for_each_rank(line, samples):
    plan = planned(line)
    assert plan.fits and plan.config.global_batch_size == samples


def test_tuning_does_not_change_the_passes_that_an_auxiliary_loss_is_taken_over():
    line = "model=qwen3_30b_a3b data=chat train.seq_len=1024"
    tuned, untuned = (planned(f"{line} {each}").config.train for each in ("", "tune=false"))
    assert (tuned.local_batch_size, tuned.grad_accum) == (untuned.local_batch_size, untuned.grad_accum) == (8, 1)


@pytest.mark.parametrize(("length", "split"), [(4096, (6, 2)), (16384, (3, 2)), (32768, (1, 3)), (131072, (1, 1))])
def test_longer_samples_do_not_give_a_recipes_step_more_tokens(length, split):
    """The recipe has two passes of six samples of 8,192 tokens."""
    train = planned(f"model=llama3_70b precision=fp8 tune=false train.seq_len={length}").config.train
    assert (train.local_batch_size, train.grad_accum) == split


def test_a_plan_quotes_the_time_for_its_own_data(tmp_path):
    """20.4 MB are guessed to be 5.1M tokens, which make 156 steps of 32,768, and too few of twice as many."""
    shown = succeed(f"{GPU} task=plan model=qwen3_8b {chats(tmp_path, 100_000)}")
    assert "8 x 4096 tokens" in shown.stdout and "156 steps in" in shown.stdout and "1T tokens" not in shown.stdout
    assert "going by the size of its files" in shown.stderr


@pytest.mark.parametrize(("count", "samples", "steps"), [(90, 1, 90), (900, 8, 113)])
def test_a_launch_makes_the_batch_of_a_small_set_smaller(tmp_path, count, samples, steps):
    """A sample holds one conversation. The usual batch of 256 samples would give either set only a few steps."""
    data = f"{chats(tmp_path, count)} data.chat_template=plain data.tokenizer=bytes data.cache_dir={tmp_path}/cache"
    asked = request(f"{GPU} gpus_per_node=1 train.seq_len=256 {data}")
    changes = length_from_data(derive(asked), asked.given)
    assert (changes["train.global_batch_size"], changes["train.steps"]) == (samples, steps)


def test_a_stored_run_keeps_the_batch_that_an_earlier_release_gave_it(tmp_path, monkeypatch):
    line = f"{GPU} model=llama3_8b lora.rank=16 tune=false"
    store(tmp_path, line, {"train.local_batch_size": 6, "train.global_batch_size": 48})
    monkeypatch.setattr(RunFolder, "saved_steps", lambda _: [10])
    monkeypatch.setattr("primus.plan.continuation.trained_config", RunFolder.read_config)
    train = resolved(f"{line} dry_run=true run.dir={tmp_path}").train
    assert (train.local_batch_size, train.grad_accum) == (6, 1)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("model.n_layers=1", "model.n_layers is 1 here and 2 there"),
        ("checkpoint.revision=main", "is for a name on the Hub"),
        ("train.epochs=2", "train.epochs needs local text"),
        ("data=text data.path=[absent.txt] data.weights=[1,2]", "data.weights has 2 entries"),
        ("data=hub data.train_on=all", "data.train_on has no effect"),
    ],
)
def test_a_plan_refuses_what_a_launch_would(tmp_path, line, message):
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 272}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "phi3"} | sizes))
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(Refusal, match=message):
        planned(f"model={tmp_path} {line}")


@pytest.mark.parametrize(
    ("name", "line", "degree"),
    [
        ("glm-4.5-air", "nodes=4", 8),
        ("granite-4.0-h-small", "gpus_per_node=6 lora.rank=8", 6),
        ("gpt-oss-20b", "gpus_per_node=3", 1),
        ("glm-4.5-air", "model.n_layers=1 checkpoint.init_from=null", 1),
        ("kimi-k2", "nodes=4 lora.rank=8", 16),  # its experts take 1,890 GiB, and 60% of a GPU is 173
    ],
)
def test_a_named_models_experts_are_spread_as_far_as_they_divide(tmp_path, name, line, degree):
    assert planned(f"model={write_config(tmp_path, name)} tune=false {line}").config.parallelism.ep == degree


def test_a_stored_run_of_a_named_model_keeps_its_layout(tmp_path):
    line = f"{GPU} model={write_config(tmp_path, 'lfm2-8b-a1b')} checkpoint.init_from=null tune=false"
    claim_folder(api.check(api.compose(f"{line} parallelism=fsdp dry_run=true run.dir={tmp_path}/run".split())))[
        1
    ].close()
    assert api.plan(f"{line} run.dir={tmp_path}/run".split()).config.parallelism.ep == 1


def test_gpt_oss_120b_fits_on_four_nodes_and_its_lora_on_one():
    shown = succeed(f"{GPU} model=gpt_oss_120b nodes=4 task=plan").stdout
    assert "It fits:" in shown and "ep=8" in shown and "of a step is spent on collectives" in shown
    assert planned("model=gpt_oss_120b lora.rank=16").fits
