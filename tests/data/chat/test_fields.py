"""Every field of a record, a turn, a part or a tool is rendered, honoured, known to be metadata, or refused."""

import json

import datasets
import pytest
import transformers

from primus.config.schema.data import Data
from primus.data.chat.encoding import Tally, read_examples
from primus.data.chat.prompts import Prompter, prompts_of
from primus.data.readers.discovery import FileSelection, find_source
from primus.errors import Refusal
from tests.data.conversations.test_forms import WRITERS
from tests.support.chats import (
    bot,
    texts_of,
    trained_in,
    unbracketed,
    user,
    write_chat_tokenizer,
    write_lines,
)
from tests.support.configs import request

TALK = [user("2+2?"), bot("Four")]
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "minLength": 2}}, "required": ["port"]}
FUNCTION = {"name": "tide", "description": "Asks the harbour office", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]


def call(number="a1b2c3d4e", arguments='{"port": "Tromsø"}'):
    return {"id": number, "type": "function", "function": {"name": "tide", "arguments": arguments}}


@pytest.mark.parametrize(
    "wrong",
    [
        *(bot("Five", **{name: False}) for name in ("loss", "train", "training", "label")),
        *(bot("Five", **{name: 0.0}) for name in ("weight", "loss_weight", "loss_scale")),
        bot("Five", weight="0"),
        bot([{"type": "text", "value": "Five", "train": False}]),
    ],
)
def test_an_answer_that_is_marked_as_bad_is_only_context(published, wrong):
    right = bot([{"type": "text", "value": "Four"}], loss_weight=1.0)
    (text,) = texts_of(published("qwen2"), {"messages": [user("2+2?", loss_weight=0.0), wrong, user("No."), right]})
    assert "Five" in text and trained_in([text]) == ["Four<|im_end|>"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "pandas.csv", "a.parquet"])
def test_the_wrong_answers_of_a_kto_file_are_left_out(tmp_path, name):
    records = [{"prompt": "2+2?", "completion": text, "label": text == "Four"} for text in ("Five", "Four")]
    WRITERS[name](tmp_path / name, records)
    examples = read_examples(
        Data(), find_source("data.path", str(tmp_path / name), FileSelection()), Tally(), pairs=False
    )
    assert [each.conversations[0].answers for each in examples] == [[], [1]]


@pytest.mark.parametrize(
    "columns",
    [
        {"id": "a7", "prompt_id": "b8", "source": "the web", "Category": "sums", "metadata": {"by": "Ada"}},
        {"score_chosen": 8.5, "Unnamed: 0": "3", "perplexity": "3.25", "hint": "", "images": [], "label": True},
        {"prompt": "Q: 2+2?", "problem": "2+2?", "solution": "Four", "answer": "4", "text": "2+2? Four"},
    ],
)
def test_columns_that_describe_or_repeat_the_conversation_change_nothing(published, columns):
    folder = published("qwen2")
    assert texts_of(folder, {"messages": TALK} | columns) == texts_of(folder, {"messages": TALK})


@pytest.mark.parametrize(
    ("record", "name"),
    [
        ({"messages": TALK, "hint": "Count on your fingers"}, "hint"),
        ({"prompt": "2+2?", "completion": "Four", "text": "An article on sums"}, "text"),
        ({"messages": TALK, "is_correct": 0}, "is_correct"),
        ({"messages": TALK, "label": 0}, "label"),
        ({"messages": TALK, "documents": [{"text": "Sums"}]}, "documents"),
        ({"messages": TALK, "chat_template_kwargs": {"mood": "calm"}}, "mood"),
        ({"messages": TALK, "tools": TOOLS}, "tools"),
        ({"messages": TALK, "functions": [FUNCTION]}, "tools"),
        ({"messages": [user("2+2?", name="Ada"), TALK[1]]}, "name"),
        ({"messages": [TALK[0], bot("Four", weight=0.5)]}, "weight"),
        ({"messages": [TALK[0], bot([{"type": "text", "text": "Four", "gloss": "4"}])]}, "gloss"),
    ],
)
def test_a_field_that_would_be_lost_is_refused_with_the_key_that_ignores_it(published, record, name):
    with pytest.raises(Refusal, match=rf"here: .*data\.metadata={name}\b"):
        texts_of(published("qwen2"), record)
    assert texts_of(published("qwen2"), record, metadata=name) == texts_of(published("qwen2"), {"messages": TALK})


@pytest.mark.parametrize(
    ("name", "record", "message"),
    [
        ("qwen2", {"system": "Be kind.", "messages": [{"role": "system", "content": "Be brief."}, *TALK]}, "'system'"),
        ("qwen2", {"messages": [user("2+2?", weight=1), TALK[1]]}, "data.train_on=all"),
        ("qwen2", {"messages": [TALK[0], bot([{"text": "Five", "train": False}, {"text": "Four"}])]}, "trained whole"),
        ("qwen3", {"messages": TALK, "tools": ["tide"]}, "a tool must be an object"),
        ("qwen3", {"messages": [TALK[0], bot("Four", thinking="a", reasoning="b")]}, "two texts as its reasoning"),
        ("gptoss", {"messages": [*TALK, {"role": "system", "content": "Be kind."}, *TALK]}, "turn 3, whose role is"),
        ("llama3_1", {"messages": [TALK[0], bot("Let me see.", tool_calls=[call()])]}, "a part of turn 2"),
        ("qwen3_coder", {"messages": [TALK[0], bot("", tool_calls=[call(arguments="Oban")])]}, "here: the chat"),
        ("gptoss", {"messages": TALK, "tools": [FUNCTION | {"returns": "A time"}]}, "a tool's returns"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_its_cause(published, name, record, message):
    with pytest.raises(Refusal, match=message):
        texts_of(published(name), record)


def test_a_variable_that_the_template_does_not_read_is_refused(published):
    with pytest.raises(Refusal, match=r"data\.template_kwargs\.enable_thinkng would have no effect"):
        texts_of(published("qwen3"), {"messages": TALK}, template_kwargs={"enable_thinkng": False})


def test_a_completion_beside_messages_is_their_answer(published):
    assert trained_in(texts_of(published("qwen2"), {"messages": TALK[:1], "completion": "Four"})) == ["Four<|im_end|>"]


@pytest.mark.parametrize("name", ["qwen2_5", "gemma4_v10"])
def test_tools_and_calls_in_their_older_forms_are_rendered_as_transformers_renders_the_newer(published, name):
    newer = [user("Tide?"), bot("", tool_calls=[call(arguments={"port": "Tromsø"})])]
    tokenizer = transformers.AutoTokenizer.from_pretrained(published(name))
    expected = tokenizer.apply_chat_template(newer, tools=TOOLS, tokenize=False).rstrip()
    for answer in (
        bot(None, function_call=call()["function"]),
        bot([{"type": "tool_use", "id": "a", "name": "tide", "input": {"port": "Tromsø"}}]),
        bot("", tool_calls=[{"name": "tide", "parameters": {"port": "Tromsø"}}]),
    ):
        (text,) = texts_of(published(name), {"functions": [FUNCTION], "messages": [newer[0], answer]})
        assert unbracketed(text) == expected and "harbour office" in text


def test_arguments_keep_their_letters_where_a_template_takes_them_as_text(published):
    messages = [user("Tide?"), bot("", tool_calls=[call()])]
    (text,) = texts_of(published("deepseekv3"), {"messages": messages})
    tokenizer = transformers.AutoTokenizer.from_pretrained(published("deepseekv3"))
    assert unbracketed(text) == tokenizer.apply_chat_template(messages, tokenize=False) and "Tromsø" in text


def test_results_follow_the_order_of_their_calls_where_the_template_shows_no_ids(published):
    results = [{"role": "tool", "tool_call_id": number, "content": f"result {number}"} for number in "ba"]
    messages = [user("Tide?"), bot("", tool_calls=[call("a"), call("b")]), *results, bot("Noon")]
    (text,) = texts_of(published("qwen2_5"), {"messages": messages})
    assert text.index("result a") < text.index("result b")


def test_a_tokenizers_own_template_for_tools_is_used_as_transformers_uses_it(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(write_chat_tokenizer(tmp_path))
    usual = tokenizer.chat_template
    tokenizer.chat_template = {"default": f"\n{usual}\n", "tool_use": "{{ tools | tojson }}" + usual}
    tokenizer.save_pretrained(tmp_path)
    for tools in (TOOLS, None):
        (text,) = texts_of(tmp_path, {"messages": TALK, "tools": tools})
        assert unbracketed(text) == tokenizer.apply_chat_template(TALK, tools=tools, tokenize=False).rstrip()


@pytest.mark.parametrize("name", ["a.parquet", "saved"])
def test_turns_in_arrows_json_type_are_what_datasets_reads_back(tmp_path, name):
    pair = {"prompt": [user("Which port?")], "chosen": [bot("Oban", reasoning_content="Near")], "rejected": [bot("No")]}
    turns = datasets.List(datasets.Json())
    stored = datasets.Dataset.from_list([pair], datasets.Features(dict.fromkeys(pair, turns)))
    (stored.save_to_disk if name == "saved" else stored.to_parquet)(tmp_path / name)
    (example,) = read_examples(
        Data(), find_source("data.path", str(tmp_path / name), FileSelection()), Tally(), pairs=True
    )
    assert [each.messages for each in example.conversations] == [
        stored[0]["prompt"] + stored[0][side] for side in ("chosen", "rejected")
    ]


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt", "a.csv", "a.parquet"])
@pytest.mark.parametrize(
    "record",
    [
        {"question": "What is 5+3?", "answer": "8"},
        {"problem": "What is 5+3?", "solution": "It is 8", "id": "a"},
        {"messages": [user("What is 5+3?"), bot("8")]},
        {"chosen": [user("What is 5+3?"), bot("8")], "rejected": [user("What is 5+3?"), bot("9")]},
    ],
)
def test_a_file_of_records_gives_prompts_without_their_answers_and_with_the_runs_variables(
    published, tmp_path, name, record
):
    WRITERS[name](tmp_path / name, [record])
    line = f"data.tokenizer={published('qwen3')} data.template_kwargs.enable_thinking=false"
    config = request(f"{line} generate.prompts={tmp_path / name}").config
    (prompt,), prompter = prompts_of(config), Prompter(config)
    expected = transformers.AutoTokenizer.from_pretrained(published("qwen3")).apply_chat_template(
        [user("What is 5+3?")], add_generation_prompt=True, enable_thinking=False, return_dict=True
    )
    assert prompter.encode(prompt) == expected["input_ids"] and prompter.answer(prompt, []).prompt == "What is 5+3?"


def test_a_line_of_text_that_is_json_stays_a_prompt_and_a_column_that_would_be_lost_is_refused(tmp_path):
    (tmp_path / "a.txt").write_text(line := json.dumps({"city": "Oban"}))
    assert prompts_of(request(f"generate.prompts={tmp_path}/a.txt").config) == [line]
    write_lines(tmp_path / "a.jsonl", [{"question": "Which?", "choices": ["Oban", "Wick"], "answer": 0}])
    with pytest.raises(Refusal, match=r"line 1: the model would not see what is in 'choices'"):
        prompts_of(request(f"generate.prompts={tmp_path}/a.jsonl").config)


def test_a_run_of_an_earlier_reader_version_gets_the_texts_that_it_began_with(published):
    # The expected texts are those that the last release of version 2 gave.
    messages = [user("?", name="Ada"), bot("Five", loss=False, thinking="Hm"), user("!"), bot("", tool_calls=[call()])]
    record = {"messages": messages, "label": False, "hint": "Lost", "functions": [FUNCTION]}
    (text,) = texts_of(published("deepseekv3"), record, reader_version=2)
    first, second = trained_in([text])
    assert first.startswith("Five<") and r'{"port": "Troms\u00f8"}' in second and "Hm" not in text
    messages = [user("?"), bot("a", reasoning_content="One"), user("!"), bot("b", reasoning_content="Two")]
    assert trained_in(texts_of(published("inkling"), {"messages": messages[:2]}, reader_version=2))[0].endswith(
        "a<|end_message|>"
    )
    assert trained_in(texts_of(published("qwen3"), {"messages": messages}, reader_version=2)) == [
        "a<|im_end|>",
        "<think>\nTwo\n</think>\n\nb<|im_end|>",
    ]
