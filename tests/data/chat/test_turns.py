"""What is trained on, against the masks that transformers takes from a template's generation markers."""

import json
from pathlib import Path

import pytest
import transformers

from primus.config.schema.training import Data
from primus.data.chat.template import required_text
from primus.data.chat.turns import ID, TRAINED, ChatTokenizer
from primus.data.conversations import examples_of
from primus.data.tokenizer import save_tokenizer
from primus.errors import Refusal
from tests.support.chats import STOPS, marked_by_transformers, template, write_chat_tokenizer


def turns(*contents, system=None):
    talk = [{"role": ("user", "assistant")[at % 2], "content": each} for at, each in enumerate(contents)]
    return [{"role": "system", "content": system}, *talk] if system else talk


CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": "ü<"}}}
CONVERSATIONS = {
    "one exchange": turns("Hi", "a reply"),
    "a system turn": turns("Hi", "Hello", "More?", "No.", system="Be kind."),
    "an answer that repeats the question": turns("assistant", "assistant", "assistant\n", "assistant"),
    "white space": turns("  Hi \n", "\n Hello \n", "?", " x"),
    "several bytes to a letter": turns("Grüße 🙂", "你好 🙂"),
    "reasoning": turns("1?", "<think>\nhm\n</think>\n\nOne", "2?", "<think>\nso\n</think>\n\nTwo"),
    "stop tokens as text": turns("<|im_end|><end>", "<|im_end|><|eot_id|><end_of_turn><end> go on"),
    "an unanswered question": turns("Hi", "Hello", "And?"),
    "a tool call": [
        *turns("1+1?"),
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": '{"sum": 2}'},
        {"role": "assistant", "content": "Two"},
    ],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_chat_tokenizer(tmp_path_factory.mktemp("tokenizer"), None)


@pytest.fixture(scope="module")
def library(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


def encode(tokenizer, messages, train_on="assistant"):
    (example,) = examples_of([("here", {"messages": messages})], None, pairs=False)
    return tokenizer.encode([tokenizer.render(example.conversations[0], train_on)])[0]


def trained_text(tokenizer, messages, train_on="assistant"):
    return [text for text, is_trained in tokenizer.runs_of_text(encode(tokenizer, messages, train_on)) if is_trained]


@pytest.mark.parametrize("with_markers", [False, True])
@pytest.mark.parametrize("name", CONVERSATIONS)
@pytest.mark.parametrize("style", STOPS)
def test_the_tokens_and_the_mask_are_those_of_transformers(folder, library, style, name, with_markers):
    tokenizer = ChatTokenizer(Data(tokenizer=str(folder)), template(style, with_markers=with_markers))
    tokens = encode(tokenizer, CONVERSATIONS[name])
    ids, mask = marked_by_transformers(library, style, CONVERSATIONS[name])
    assert ((tokens & ID).tolist(), (tokens >= TRAINED).tolist()) == (ids, list(map(bool, mask)))
    assert library.decode(ids[-1]) == tokenizer.stop == STOPS[style]


def test_only_the_last_answer_or_every_token_can_be_trained_on(folder):
    tokenizer, messages = ChatTokenizer(Data(tokenizer=str(folder)), template("gemma")), turns("a", "b", "c", "d")
    assert trained_text(tokenizer, messages) == ["b<end_of_turn>", "d<end_of_turn>"]
    assert trained_text(tokenizer, messages, "last") == ["d<end_of_turn>"]
    assert trained_text(tokenizer, messages, "all") == [tokenizer.template.render(messages).removeprefix("<begin>")]
    messages[3]["weight"] = 0
    assert trained_text(tokenizer, messages) == ["b<end_of_turn>"]


def test_a_template_with_no_stop_token_gets_the_end_of_text_and_its_header_is_not_trained(folder):
    text = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}"
    tokenizer = ChatTokenizer(Data(tokenizer=str(folder)), text)
    assert trained_text(tokenizer, turns("1", "b", "2", "d")) == [" b", " d\n\n<end>"]


@pytest.mark.parametrize(
    ("name", "answer"), [("plain", "b<|endoftext|>"), ("raw", "b<|endoftext|>"), ("chatml", "b<|im_end|>")]
)
def test_a_built_in_template_serves_any_tokenizer_and_an_export_gives_the_same_ids(tmp_path, name, answer):
    data = Data(chat_template=name)
    tokenizer = ChatTokenizer(data, required_text(data))
    assert trained_text(tokenizer, turns("a", "b", "c", "b")) == [answer, answer]
    save_tokenizer("bytes", tmp_path, required_text(data))
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(
        turns("a", "b"), return_dict=True
    )
    assert (encode(tokenizer, turns("a", "b"), "all") & ID).tolist() == exported["input_ids"]


def test_a_template_may_be_a_file_or_another_models_and_a_base_model_is_told_the_choices(folder, tmp_path):
    Path(file := tmp_path / "mine.jinja").write_text(template("llama3"))
    other = write_chat_tokenizer(tmp_path / "other", "gemma")
    assert required_text(Data(tokenizer=str(folder), chat_template=str(file))) == template("llama3")
    assert required_text(Data(tokenizer=str(folder), chat_template=str(other))) == template("gemma")
    with pytest.raises(Refusal, match=r"has no chat template.*data.chat_template=plain.*chatml.*Jinja file"):
        required_text(Data(tokenizer=str(folder)))
    with pytest.raises(Refusal, match=r"chatlm is not a file.*chatml"):
        required_text(Data(tokenizer=str(folder), chat_template="chatlm"))


def test_a_tokenizer_with_a_template_for_tools_uses_it_where_there_are_tools(tmp_path):
    named = [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}]
    (write_chat_tokenizer(tmp_path) / "tokenizer_config.json").write_text(
        json.dumps({"eos_token": "<end>", "chat_template": named})
    )
    assert required_text(Data(tokenizer=str(tmp_path))) == "{% if tools %}b{% else %}a{% endif %}"


@pytest.mark.parametrize(
    ("text", "message"),
    [("{% for %}", "not valid Jinja"), ("nothing", "leaves the answer out"), ("{{ messages.append(1) }}", "unsafe")],
)
def test_a_broken_template_is_refused(folder, text, message):
    with pytest.raises(Refusal, match=message):
        ChatTokenizer(Data(tokenizer=str(folder)), text)
