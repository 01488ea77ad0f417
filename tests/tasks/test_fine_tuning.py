"""Fine-tuning, scoring, answering and exporting from the command line, against peft, transformers and TRL."""

import json
import math
import os
import shutil
import signal

import datasets
import peft
import pytest
import torch
import transformers
import trl

from primus.runs.checkpoints import checkpoint_dir
from primus.runs.folder import RunFolder
from primus.training.saved_weights import SavedWeights
from tests.backends.test_fine_tuning import one_by_one
from tests.support.chats import read_lines, write_chat_model, write_chats, write_lines
from tests.support.command import losses, metrics, primus, result, start, succeed, wait_until
from tests.support.tiny_models import load

pytestmark = pytest.mark.slow
FACTS = {"Who <b>?": "Ada.", "Where?": "At sea."}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chats")
    write_chat_model(folder / "llama", "llama")
    write_chats(folder / "chats.jsonl", 9)
    write_lines(folder / "facts.jsonl", [{"prompt": asked, "completion": answer} for asked, answer in FACTS.items()])
    return folder


def teach(files):
    data = f"data=chat data.path={files}/facts.jsonl train.epochs=150 checkpoint.every=50"
    return f"model={files}/llama {data} lora.rank=8 optimizer.lr=2e-2 generate.every=75 generate.max_tokens=20"


@pytest.fixture(scope="module")
def taught(files):
    succeed(f"{teach(files)} wandb.mode=offline run.dir={files}/run")
    return files / "run"


@pytest.fixture(scope="module")
def exports(files, taught):
    succeed(f"export {taught} --to {files}/adapter")
    succeed(f"export {taught} --to {files}/merged --merge")
    return peft.PeftModel.from_pretrained(load(files / "llama"), files / "adapter"), load(files / "merged")


def test_it_learns_the_answers_and_to_stop_and_shows_them_as_it_goes(taught):
    lines = read_lines(taught / "generations.jsonl")
    assert [each["step"] for each in lines] == [75, 75, 150, 150]
    assert [(each["prompt"], each["text"], each["finish_reason"]) for each in lines[2:]] == [
        (*fact, "stop") for fact in FACTS.items()
    ]
    assert {line["trained_tokens"] for line in metrics(taught)} == {len("Ada.") + len("At sea.") + 2}
    assert len(list(taught.glob("wandb/offline-run-*/files/media/table/generations_*"))) == 2
    succeed(f"report {taught}")
    assert '<td>Who &lt;b&gt;?</td><td class="figure">150</td><td>Ada.</td>' in (taught / "report.html").read_text()


def test_a_checkpoint_holds_the_adapter_alone_and_names_its_base(files, taught):
    checkpoint = checkpoint_dir(RunFolder(taught), 150)
    assert all(".lora_" in name for name in SavedWeights(checkpoint))
    assert json.loads((checkpoint / "base.json").read_text())["source"] == str(files / "llama")


def test_the_adapter_the_merged_model_and_our_own_generation_agree(files, taught, exports, tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(prompts := [*FACTS, "Something else"]))
    asking = f"generate.prompts={tmp_path}/prompts.txt generate.max_tokens=20"
    shown = succeed(f"task=generate checkpoint.init_from={taught} {asking} run.dir={tmp_path}/run")
    assert "> Where?\nAt sea." in shown.stdout
    tokenizer = transformers.AutoTokenizer.from_pretrained(files / "merged")
    stops = transformers.GenerationConfig.from_pretrained(files / "merged").eos_token_id
    for prompt, line in zip(prompts, read_lines(tmp_path / "run" / "generations.jsonl"), strict=True):
        asked = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt", return_dict=True
        )["input_ids"]
        for model in exports:
            tokens = model.generate(input_ids=asked, max_new_tokens=20, eos_token_id=stops)[0, asked.shape[1] :]
            assert (line["prompt"], line["text"], line["tokens"]) == (
                prompt,
                tokenizer.decode(tokens, skip_special_tokens=True),
                len(tokens),
            )


@pytest.mark.parametrize("weights", ["run", pytest.param("adapter", marks=pytest.mark.thorough)])
def test_a_run_or_its_adapter_is_scored_on_every_conversation(files, exports, tmp_path, weights):
    ranks = "gpus_per_node=2 train.local_batch_size=2" if weights == "adapter" else ""
    data = f"data=chat data.path={files}/chats.jsonl"
    succeed(f"task=eval checkpoint.init_from={files / weights} {data} {ranks} run.dir={tmp_path}")
    loss, _, count = one_by_one(exports[0], files)
    assert (result(tmp_path)["eval_loss"], result(tmp_path)["eval_tokens"]) == (pytest.approx(loss, rel=1e-4), count)


@pytest.mark.thorough
def test_a_base_model_is_scored_on_all_of_a_text_to_its_last_token(files, tmp_path):
    (tmp_path / "a.txt").write_text(text := "All of this counts. " * 4 + "So does the end.")
    succeed(
        f"task=eval model={files}/llama data=text data.path={tmp_path}/a.txt train.seq_len=64 run.dir={tmp_path}/run"
    )
    ids = torch.tensor([transformers.AutoTokenizer.from_pretrained(files / "llama").encode(f"{text}<end>")])
    total = sum(
        load(files / "llama")(each, labels=each).loss * (each.shape[1] - 1) for each in (ids[:, :65], ids[:, 64:])
    )
    assert result(tmp_path / "run")["eval_loss"] == pytest.approx(total.item() / (ids.shape[1] - 1), rel=1e-4)


@pytest.mark.thorough
def test_a_killed_lora_resumes_bit_for_bit_but_not_on_another_base(files, taught, tmp_path):
    base, run = shutil.copytree(files / "llama", tmp_path / "llama"), tmp_path / "run"
    line = f"{teach(files).replace(f'{files}/llama', str(base))} run.dir={run}"
    process = start(line, start_new_session=True)
    wait_until(lambda: RunFolder(run).saved_steps())
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    wait_until(lambda: not RunFolder(run).is_locked())
    assert RunFolder(run).saved_steps()[-1] < 150

    weights = (base / "model.safetensors").read_bytes()
    (base / "model.safetensors").write_bytes(weights[:-4000] + bytes(4000))
    for command in (
        line,
        f"export {run} --merge --to {tmp_path}/merged",
        f"task=generate checkpoint.init_from={run} generate.prompt=a",
    ):
        assert "no longer has the weights that the run began with" in primus(command).stderr
    (base / "model.safetensors").write_bytes(weights)
    succeed(line)
    assert losses(run) == losses(taught)
    assert read_lines(run / "generations.jsonl") == read_lines(taught / "generations.jsonl")


@pytest.mark.thorough
def test_a_run_that_is_a_loras_base_keeps_that_step_as_it_goes_on(files, tmp_path):
    data = f"data=chat data.path={files}/chats.jsonl train.seq_len=128"
    unpacked = "backend=megatron data.pack=false train.local_batch_size=9"
    succeed(f"model={files}/llama {unpacked} {data} checkpoint.keep=1 run.dir={tmp_path}/base")
    assert losses(tmp_path / "base") == pytest.approx([one_by_one(load(files / "llama"), files)[0]], rel=1e-4)
    held_out = f"eval.every=2 data.eval_path={files}/chats.jsonl data.path={files}/facts.jsonl"
    succeed(
        f"checkpoint.init_from={tmp_path}/base data=chat {held_out} lora.rank=4 train.steps=2 run.dir={tmp_path}/lora"
    )
    succeed(f"resume {tmp_path}/base train.epochs=2")
    assert RunFolder(tmp_path / "base").saved_steps() == [1, 2]
    succeed(f"export {tmp_path}/lora --merge --to {tmp_path}/merged")
    assert one_by_one(load(tmp_path / "merged"), files)[0] == pytest.approx(
        result(tmp_path / "lora")["eval_loss"], rel=1e-4
    )


def trained_by_trl(files, pairs, scratch):
    steps = {"max_steps": 3, "per_device_train_batch_size": 8, "logging_steps": 1, "lr_scheduler_type": "constant"}
    adam = {"learning_rate": 1e-4, "adam_beta2": 0.95, "weight_decay": 0.0}
    rest = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "save_strategy": "no", "report_to": []}
    trainer = trl.DPOTrainer(
        load(files / "llama"),
        load(files / "llama"),
        trl.DPOConfig(str(scratch), beta=0.3, **steps, **adam, **rest),
        train_dataset=datasets.Dataset.from_list(read_lines(pairs)),
        processing_class=transformers.AutoTokenizer.from_pretrained(files / "llama"),
    )
    trainer.train()
    return trainer.state.log_history[:3]


@pytest.mark.parametrize(
    "layout", ["backend=torchtitan", pytest.param("backend=transformers gpus_per_node=2", marks=pytest.mark.thorough)]
)
def test_dpo_has_trls_loss_and_rewards_and_scores_its_reference_once(files, tmp_path, layout):
    pairs, run = write_chats(tmp_path / "pairs.jsonl", 8, pairs=True), tmp_path / "run"
    adam = "optimizer.lr=1e-4 optimizer.warmup_steps=0 optimizer.min_lr_factor=1"
    data = f"data=preference data.path={pairs} train.seq_len=256 train.global_batch_size=4"
    if "transformers" in layout:  # a start from other weights that saved nothing must not leave its scores
        other = f"checkpoint.init_from={write_chat_model(tmp_path / 'other', 'llama', initializer_range=0.1)}"
        primus(f"model={files}/llama {other} {layout} {data} optimizer.lr=1e30 train.steps=9 run.dir={run}")
        assert list(run.glob("reference/*")) and not RunFolder(run).saved_steps()
    first = succeed(f"model={files}/llama {layout} {data} dpo.beta=0.3 {adam} train.steps=2 run.dir={run}")
    again = succeed(f"resume {run} train.steps=3")
    assert "scoring the reference" in first.stdout and "scoring the reference" not in again.stdout
    branched = succeed(f"branch {run} --step 2 --to {tmp_path}/branch")
    assert "scoring the reference" not in branched.stdout and losses(tmp_path / "branch") == losses(run)[2:]
    assert "data.path was" in primus(f"branch {run} --step 2 data.path={files}").stderr
    assert "4 of 256 tokens" in first.stdout and "margin" in again.stdout

    names = {
        "loss": "loss",
        "grad_norm": "grad_norm",
        "reward_margin": "rewards/margins",
        "chosen_reward": "rewards/chosen",
    }
    expected = trained_by_trl(files, pairs, tmp_path / "trl")
    assert losses(run)[0] == pytest.approx(math.log(2), rel=1e-5) and losses(run)[2] < 0.6
    for ours, theirs in zip(metrics(run), expected, strict=True):
        assert {name: ours[name] for name in names} == pytest.approx(
            {name: theirs[key] for name, key in names.items()}, rel=1e-4, abs=1e-5
        )
    assert result(run)["reward_accuracy"] == expected[2]["rewards/accuracies"]
