"""Long conversations are trained on or refused, in linear time; and a template cannot run away."""

import time

import pytest

from primus import api
from primus.config.convert import updated
from primus.config.schema.data import Data
from primus.data.chat import sandbox
from primus.data.chat.template import Template
from primus.data.chat.tokenizer import ChatTokenizer
from primus.errors import Refusal
from primus.plan.length import length_from_data
from primus.plugins import source_of
from tests.support.chats import bot, template, user, write_chat_model, write_lines


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("model"), "llama", max_position_embeddings=8192)


def chats(tmp_path, *lengths):
    records = [{"prompt": f"q{at:02}", "completion": "x" * length} for at, length in enumerate(lengths)]
    return f"data=chat data.path={write_lines(tmp_path / 'a.jsonl', records)} data.cache_dir={tmp_path}/cache"


def resolved(line):
    return api.check(api.compose(line.split())).config


def summary_of(config):
    return source_of(config).prepare(config, lambda done, total: None)


def test_samples_grow_to_the_longest_conversation_that_the_context_allows(model, tmp_path):
    config = resolved(f"model={model} {chats(tmp_path, *[3000] * 60, 9000)}")
    assert (config.train.seq_len, summary_of(config).trained_tokens) == (3072, 60 * 3001)


def test_losing_over_a_twentieth_of_the_trained_tokens_is_refused_with_what_limits_a_sample(model, tmp_path):
    line = f"model={model} {chats(tmp_path, *[99] * 10, 8999)}"
    with pytest.raises(Refusal, match=r"90.0% of the trained.*seq_len=8192.*line 11.*context.*max_left_out=0.9 "):
        resolved(line)
    with pytest.raises(Refusal, match=r"90.0% of the trained.*seq_len=256.*Raise train.seq_len to 9,0"):
        resolved(f"{line} train.seq_len=256")
    assert summary_of(resolved(f"{line} data.max_left_out=0.9")).trained_tokens == 1000
    assert summary_of(resolved(f"{line} data.reader_version=2 train.seq_len=256")).trained_tokens == 1000


def test_samples_grow_no_further_than_the_memory_allows(tmp_path):
    line = "model=llama3_8b hw=mi300x gpus_per_node=8 launcher=slurm data.tokenizer=bytes data.chat_template=plain"

    def fitted(more, *lengths):
        config = resolved(f"{line} {chats(tmp_path, *lengths)} {more} dry_run=true")
        given = frozenset(each.partition("=")[0] for each in more.split())
        return length_from_data(updated(config, {"dry_run": False}), given)["train.seq_len"]

    with pytest.raises(Refusal, match=r"The memory allows no more.*activation_checkpoint=auto"):
        fitted("train.local_batch_size=2 train.activation_checkpoint=none", 9, 30000)
    assert fitted("train.local_batch_size=2 train.activation_checkpoint=auto", 9, 30000) == 30080
    assert fitted("", 9, 30000) == 30080  # a fine-tune's batch and policy give way
    with pytest.raises(Refusal, match="The memory allows no more"):
        fitted("tune=false train.local_batch_size=64", 9, 30000)


@pytest.mark.parametrize(("name", "fields"), [("qwen2", {}), ("qwen3", {"thinking": "hm"})])
@pytest.mark.parametrize("fits", [True, False])
def test_the_work_for_a_conversation_grows_no_faster_than_its_turns_or_its_texts(
    published, tmp_path, monkeypatch, name, fields, fits
):
    rendered, render = [], Template.render
    monkeypatch.setattr(
        Template, "render", lambda *given, **named: rendered.append(len(given[1])) or render(*given, **named)
    )
    answers = 70 if fits else 2000
    records = [{"messages": [user("q"), bot("a", **fields)] * count} for count in (1, answers)]
    data = f"data.path={write_lines(tmp_path / 'a.jsonl', records)} data.tokenizer={published(name)}"
    line = f"data=chat {data} data.cache_dir={tmp_path}/cache model.vocab_size=320 data.max_left_out=1"
    config = resolved(f"{line} train.seq_len=2048 train.local_batch_size=1")
    texts = len(source_of(config).examples(config).split[0]) - 1
    assert texts == (0 if not fits else answers if fields else 1)
    assert sum(rendered) < 1000 + 8 * answers * (texts + fits)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "loops"),
        ("{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(50) }}", "loops"),
        ("{% set n = namespace(s='x') %}{% for a in range(40) %}{% set n.s = n.s ~ n.s %}{% endfor %}", "far longer"),
        ("{% set n = namespace(s=[1]) %}{% for a in range(40) %}{% set n.s = n.s + n.s %}{% endfor %}", "far longer"),
        (
            "{% set n = namespace(s='x') %}{% for a in range(40) %}"
            "{% set n.s %}{{ n.s }}{{ n.s }}{% endset %}{% endfor %}",
            "far",
        ),
        ("{% macro f(s) %}{{ f(s ~ s) }}{% endmacro %}{{ f('x') }}", "far longer"),
        ("{{ 'x' * 10 ** 11 }}", "far longer"),
        ("{{ 'x' | center(100000000000) }}{{ 'x'.ljust(100000000000) }}", "far longer"),
        ("{{ '%100000000000s' % 'x' }}", "far longer"),
        ("{{ '%*s' | format(100000000000, 'x') }}", "far longer"),
        ("{{ '{:100000000000}'.format('x') }}", "far longer"),
        ("{{ 9 ** (9 ** 9) }}", "thousands of digits"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "calls itself"),
        ("{{ " + "(" * 3000 + "1" + ")" * 3000 + " }}", "nested too deeply"),
        ("{{ raise_exception.__globals__.keys() }}", "unsafe"),
        ("{% include 'a.jsonl' %}", "no loader"),
    ],
    ids=lambda each: each[:40],
)
def test_a_template_that_runs_away_is_refused_at_once_with_the_cause(monkeypatch, text, cause):
    monkeypatch.setattr(sandbox, "_SECONDS", 0.1)
    began = time.process_time()
    with pytest.raises(Refusal, match=cause):
        ChatTokenizer(Data(), text + template("chatml"))
    assert time.process_time() - began < 2
