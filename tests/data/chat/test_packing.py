"""Samples, epochs and defaults, from the command line's words to a rank's batches."""

import json
import random
from collections import Counter

import numpy as np
import pytest

from primus import api
from primus.data.base import open_loader
from primus.data.batches import IGNORED
from primus.data.chat.packing import pack
from primus.errors import RunFailure
from tests.support.chats import read_lines, write_chat_tokenizer, write_chats, write_lines
from tests.support.command import primus, succeed
from tests.support.configs import resolved


@pytest.fixture
def chats(tmp_path):
    tokenizer, path = write_chat_tokenizer(tmp_path / "tokenizer"), write_chats(tmp_path / "chats.jsonl", 60)
    return f"data=chat data.path={path} data.tokenizer={tokenizer} data.cache_dir={tmp_path / 'cache'}"


def documents(batches):
    """Lists the inputs and labels of each document that has a trained token."""
    for batch in batches:
        starts = np.flatnonzero(batch.positions.flatten() == 0)[1:]
        for inputs, labels in zip(
            *(np.split(each.flatten(), starts) for each in (batch.inputs, batch.labels)), strict=True
        ):
            if (labels != IGNORED).any():
                yield tuple(inputs), tuple(labels)


def test_mixed_lengths_leave_little_padding():
    draw = random.Random(0)
    sizes = [min(2048, 1 + int(300 * draw.lognormvariate(0, 1))) for _ in range(5000)]
    rows = pack(sizes, 2048)
    assert sorted(number for row in rows for number in row) == list(range(5000))
    assert max(sum(sizes[number] for number in row) for row in rows) <= 2048
    assert sum(sizes) / (2048 * len(rows)) > 0.995


def test_an_epoch_has_each_conversation_once_whole_and_none_that_is_held_out(chats):
    config = resolved(f"{chats} train.seq_len=256 train.local_batch_size=1 eval.every=1 data.holdout=0.1")
    loader = open_loader(config, 0)
    epochs = [[batch for _ in range(config.train.steps) for batch in loader.next_step()] for _ in range(2)]
    first, second, held_out = (list(documents(each)) for each in (*epochs, loader.held_out()))
    assert (len(first), len(held_out), len({*first, *held_out})) == (54, 6, 60)
    assert first != second and Counter(first) == Counter(second)
    for inputs, labels in first:
        assert all(label in (IGNORED, following) for label, following in zip(labels, inputs[1:], strict=False))
    last = epochs[0][-1].step
    assert last.tokens_so_far == sum(len(inputs) for inputs, _ in first)
    assert last.trained_tokens == (epochs[0][-1].labels != IGNORED).sum()


def test_a_step_has_the_same_conversations_on_any_layout_and_after_a_seek(chats):
    line = f"{chats} train.seq_len=128 train.global_batch_size=4"
    alone, ranks = open_loader(resolved(line), 0), resolved(f"{line} gpus_per_node=2 train.local_batch_size=1")
    alone.next_step()
    loaders = [open_loader(ranks, rank) for rank in range(2)]
    for loader in loaders:
        loader.seek(alone.position())
    assert list(documents(alone.next_step())) == [each for own in loaders for each in documents(own.next_step())]


def test_what_is_too_long_or_has_no_answer_is_counted_and_named(chats, tmp_path):
    records = read_lines(path := tmp_path / "chats.jsonl")
    records[4]["messages"][0]["content"] = "x" * 300
    del records[9]["messages"][1:]
    write_lines(path, records)
    done = succeed(f"task=preprocess {chats} train.seq_len=256 format=json")
    assert done.json["documents"] == 58
    assert f"Left out 1 of 59 conversations, which are too long for train.seq_len=256: {path}, line 5 (" in done.stderr
    assert f"Left out 1 with no answer to train on: {path}, line 10." in done.stderr
    refused = primus(f"{chats} train.seq_len=16 run.dir={tmp_path / 'run'}")
    assert refused.status == 2 and "No conversation" in refused.stderr and not (tmp_path / "run").exists()


def test_preprocessing_shows_what_is_trained_on_and_the_padding(chats, tmp_path):
    messages = [{"role": "user", "content": "[b]1"}, {"role": "assistant", "content": "2"}]
    write_lines(tmp_path / "chats.jsonl", [{"messages": messages}])
    shown = succeed(f"task=preprocess {chats} train.seq_len=100").stdout
    assert "user\n[b]1<|im_end|>\n<|im_start|>assistant\n[[2<|im_end|>]]" in shown
    # 19 tokens of the system's turn, 12 of the user's and 13 of the answer's, of which the last is only a label.
    assert "1 of 100 tokens, 57.0% padding" in shown


def test_a_conversation_that_the_template_rejects_is_refused_with_its_line(chats, tmp_path):
    write_chat_tokenizer(tmp_path / "tokenizer", "gemma")
    records = read_lines(path := tmp_path / "chats.jsonl")
    records[40]["messages"].insert(0, records[40]["messages"][0])
    write_lines(path, records)
    assert "line 41: the chat template does not take this conversation (Roles must alternate)" in primus(chats).stderr


def test_tool_calls_that_the_template_would_drop_are_refused(chats, tmp_path):
    (file := tmp_path / "own.jinja").write_text("{% for m in messages %}{{ m.content }}<end>{% endfor %}")
    call = {"role": "assistant", "tool_calls": [{"name": "add", "arguments": {}}]}
    write_lines(tmp_path / "chats.jsonl", [{"messages": [{"role": "user", "content": "1"}, call]}])
    assert "it leaves tool calls out" in primus(f"{chats} data.chat_template={file}").stderr


def test_damage_to_the_cache_is_noticed_and_mended(chats, tmp_path):
    config = resolved(f"{chats} train.seq_len=128")
    loader, expected = open_loader(config, 0), list(documents(open_loader(config, 0).next_step()))
    with next(tmp_path.glob("cache/*/tokens.bin")).open("r+b") as file:
        file.write(b"\1\2")
    with pytest.raises(RunFailure, match="is damaged"):
        loader.next_step()
    assert list(documents(open_loader(config, 0).next_step())) == expected


def test_the_length_of_a_run_follows_from_its_epochs(chats):
    line = f"{chats} train.seq_len=256 data.pack=false train.local_batch_size=8"
    assert [resolved(f"{line} {own}").train.steps for own in ("", "train.epochs=2.5", "train.steps=3")] == [8, 19, 3]
    assert "Leave one out" in primus(f"{line} train.steps=3 train.epochs=2").stderr
    assert "train.epochs needs local text, tokens or chats" in primus("train.epochs=2").stderr


def test_a_small_set_gets_short_samples_unless_their_length_is_given(chats):
    line = f"model=smollm2_135m {chats}"
    assert [resolved(f"{line} {own}").train.seq_len for own in ("", "train.seq_len=2048")] == [128, 2048]


def test_a_dry_run_writes_no_cache_and_says_that_it_has_not_counted(chats, tmp_path):
    assert "stands in for train.epochs" in succeed(f"{chats} dry_run=true").stderr
    assert not (tmp_path / "cache").exists()


def test_chats_have_defaults_that_beat_the_models_and_give_way_to_the_users():
    line = ["model=llama3_8b", "hw=mi300x", "data=chat", "data.path=a.jsonl"]
    usual, own = (api.plan([*line, *more]).config for more in ([], ["optimizer.weight_decay=0.2"]))
    assert (usual.optimizer.weight_decay, usual.optimizer.min_lr_factor, own.optimizer.weight_decay) == (0, 0, 0.2)
    assert usual.checkpoint.every > 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("backend=megatron", "backend=megatron cannot keep packed conversations apart.*data.pack=false"),
        ("backend=megatron data.pack=false lora.rank=4", "backend=megatron cannot train a LoRA"),
        ("hw=mi300x parallelism.cp=2 kernels.context=ring", "cannot keep packed documents apart"),
        ("hw=mi300x kernels.attention=aiter", "cannot keep packed conversations apart"),
        ("lora.rank=4 gpus_per_node=2 parallelism.tp=2", "LoRA under parallelism.tp"),
        ("lora.rank=4 precision=mxfp8", "LoRA has no MX formats"),
        ("lora.rank=4", "would adapt random weights"),
        ("generate.every=1 gpus_per_node=2 parallelism.pp=2", "generate text under parallelism.pp"),
        ("dpo.beta=0.2", "no effect without data=preference"),
        ("objective=dpo", "needs chosen and rejected answers"),
        ("data.weights=[1]", "no effect with data=chat"),
        ("data.split=test", "are for a dataset on the Hub"),
        ("task=eval", "task=eval needs weights"),
    ],
)
def test_what_cannot_work_is_refused_before_launch(chats, line, message):
    with pytest.raises(api.Refusal, match=message):
        resolved(f"{chats} {line} dry_run=true")


def test_no_check_is_made_against_a_length_that_the_data_then_changes(chats):
    line = f"model=smollm2_135m {chats} generate.every=5 generate.prompt={'x' * 150}"
    assert resolved(f"{line} train.epochs=100 profile.steps=1200").train.seq_len == 256


def test_half_a_character_in_a_part_is_refused_with_its_line(chats, tmp_path):
    write_lines(tmp_path / "chats.jsonl", [{"prompt": "?", "completion": [{"type": "text", "text": "a\ud83d"}]}])
    assert "line 1: '\\ud83d' is half of a surrogate pair" in primus(chats).stderr


def test_a_prompt_that_begins_and_ends_in_brackets_is_no_list():
    assert api.compose(["generate.prompt=[INST] a, b [/INST]"]).config.generate.prompt == "[INST] a, b [/INST]"
    assert api.compose(['generate.prompt=["a]",b[0]]']).config.generate.prompt == ("a]", "b[0]")


def test_the_summary_says_how_many_conversations_are_held_out(tmp_path):
    lines = [json.dumps({"prompt": f"{n}+1?", "completion": str(n + 1)}) for n in range(20)]
    (file := tmp_path / "sums.jsonl").write_text("\n".join(lines))
    line = f"task=preprocess hw=cpu data=chat data.path={file} data.chat_template=chatml"
    assert "in the loss; 5 held out" in succeed(f"{line} eval.every=5 data.holdout=0.25").text
    assert "held out" not in succeed(line).text
