"""What is trained on, against the masks that transformers takes from a template's generation markers."""

import json
from pathlib import Path

import pytest
import transformers

from primus.config.schema import Config
from primus.config.schema.data import Data
from primus.data.chat.pinning import required_template
from primus.data.chat.template import template_text
from primus.data.chat.tokenizer import ID, TRAINED, ChatTokenizer
from primus.data.conversations.examples import examples_of
from primus.data.conversations.rendered import ContentLost
from primus.data.tokenizer import save_tokenizer
from primus.errors import Refusal
from tests.support.chats import (
    STOPS,
    marked_by_transformers,
    published_templates,
    template,
    write_chat_tokenizer,
    write_tokenizer_for,
)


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
    "reasoning": turns("2?", "<think>\nso\n</think>\n\nTwo"),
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
    (example,) = examples_of([("here", {"messages": messages})], Data(), pairs=False)
    return tokenizer.encode(tokenizer.render(example.conversations, train_on))


def trained_text(tokenizer, messages, train_on="assistant"):
    runs = (run for tokens in encode(tokenizer, messages, train_on) for run in tokenizer.runs_of_text(tokens))
    return [text for text, is_trained in runs if is_trained]


@pytest.mark.parametrize("with_markers", [False, True])
@pytest.mark.parametrize("name", CONVERSATIONS)
@pytest.mark.parametrize("style", STOPS)
def test_the_tokens_and_the_mask_are_those_of_transformers(folder, library, style, name, with_markers):
    tokenizer = ChatTokenizer(Data(tokenizer=str(folder)), template(style, with_markers=with_markers))
    (tokens,) = encode(tokenizer, CONVERSATIONS[name])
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
    tokenizer = ChatTokenizer(data, template_text(data))
    assert trained_text(tokenizer, turns("a", "b", "c", "b")) == [answer, answer]
    save_tokenizer(data, tmp_path, template_text(data))
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(
        turns("a", "b"), return_dict=True
    )
    assert (encode(tokenizer, turns("a", "b"), "all")[0] & ID).tolist() == exported["input_ids"]


def test_a_template_may_be_a_file_or_another_models_and_a_base_model_is_told_the_choices(folder, tmp_path):
    Path(file := tmp_path / "mine.jinja").write_text(template("llama3"))
    other = write_chat_tokenizer(tmp_path / "other", "gemma")
    assert template_text(Data(tokenizer=str(folder), chat_template=str(file))) == template("llama3")
    assert template_text(Data(tokenizer=str(folder), chat_template=str(other))) == template("gemma")
    with pytest.raises(Refusal, match=r"has no chat template.*data.chat_template=plain.*chatml.*Jinja file"):
        required_template(Config(data=Data(tokenizer=str(folder))))
    with pytest.raises(Refusal, match=r"chatlm is not a file.*chatml"):
        template_text(Data(tokenizer=str(folder), chat_template="chatlm"))


def test_a_tokenizer_with_a_template_for_tools_uses_it_where_there_are_tools(tmp_path):
    named = [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}]
    (write_chat_tokenizer(tmp_path) / "tokenizer_config.json").write_text(
        json.dumps({"eos_token": "<end>", "chat_template": named})
    )
    assert template_text(Data(tokenizer=str(tmp_path))) == "{% if tools %}b{% else %}a{% endif %}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{% for %}", "not valid Jinja"),
        ("nothing", "leaves the question or the answer out"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_a_broken_template_is_refused(folder, text, message):
    with pytest.raises(Refusal, match=message):
        ChatTokenizer(Data(tokenizer=str(folder)), text)


def tokenizer_for(name, folder):
    text = published_templates()[name].replace("<｜end▁of▁sentence｜>", "</s>")  # noqa: RUF001
    return ChatTokenizer(Data(tokenizer=str(write_tokenizer_for(folder, text))), text)


@pytest.mark.parametrize(
    ("name", "stop"),
    [
        ("llama3_1", "<|eot_id|>"),
        ("mistral_v3", "<end>"),
        ("gemma3", "<end_of_turn>"),
        ("gemma4", "<turn|>"),
        ("qwen3", "<|im_end|>"),
        ("qwen3_thinking_2507", "<|im_end|>"),
        ("gptoss", "<|return|>"),
        ("glm4moe", "<|user|>"),
        ("deepseekv3", "</s>"),
        ("phi3", "<|end|>"),
        ("cohere2", "<|END_OF_TURN_TOKEN|>"),
        ("inkling", "<|content_model_end_sampling|>"),
        ("idefics3", "<end_of_utterance>"),
    ],
)
def test_a_published_template_trains_each_answer_whole_with_its_stop_and_no_question(tmp_path, name, stop):
    tokenizer = tokenizer_for(name, tmp_path)
    first, last = trained_text(tokenizer, turns("ASKED", "<table>one", "ASKED", "<table>two"))
    assert "<table>one" in first and "<table>two" in last and "ASKED" not in first + last
    assert first.endswith(stop) and last.endswith(stop) and tokenizer.stop == stop
    assert not {"<|end_message|>", "<|END_RESPONSE|>"} & {*tokenizer.stops}


@pytest.mark.parametrize(
    ("name", "count", "stop"),
    [
        ("qwen3", 2, "<|im_end|>"),
        ("glm4moe", 2, "<|observation|>"),
        ("gemma4", 2, "<|tool_response>"),
        ("deepseekv3", 2, "</s>"),
        ("gptoss", 1, "<|call|>"),
    ],
)
def test_every_tool_call_is_trained_up_to_its_real_stop_and_no_result_is(tmp_path, name, count, stop):
    tokenizer, calls = tokenizer_for(name, tmp_path), [CALL | {"id": f"call{number}"} for number in range(count)]
    results = [{"role": "tool", "content": "RESULT", "tool_call_id": call["id"]} for call in calls]
    calling = {"role": "assistant", "content": "Let me see.", "tool_calls": calls}
    trained = trained_text(tokenizer, [*turns("?"), calling, *results, {"role": "assistant", "content": "Two"}])
    assert trained[0].count("add") == count and trained[0].endswith(stop) and "RESULT" not in "".join(trained)
    assert stop in tokenizer.stops and not {"</tool_call>", "<tool_call|>", "<|end|>"} & {*tokenizer.stops}


def test_a_second_call_that_the_template_drops_is_refused(tmp_path):
    calling = {"role": "assistant", "content": "", "tool_calls": [CALL, CALL]}
    with pytest.raises(ContentLost, match="keeps only the first tool call"):
        encode(tokenizer_for("gptoss", tmp_path), [*turns("?"), calling])
