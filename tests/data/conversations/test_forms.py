"""Every form and file format gives the same conversations."""

import csv
import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest

from primus.config.schema.data import Data
from primus.data.chat.encoding import Tally, read_examples
from primus.data.readers.discovery import FileSelection, Source, find_source
from primus.errors import Refusal
from tests.support.chats import write_lines
from tests.support.command import primus

SYSTEM, USER, ANSWER, OTHER = (
    {"role": role, "content": text}
    for role, text in [
        ("system", "Be kind."),
        ("user", 'Add "these",\n\n1 and 2'),
        ("assistant", "3"),
        ("assistant", "4"),
    ]
)
PARTS = [{"type": "text", "text": 'Add "these",'}, {"type": "text", "text": "\n\n1 and 2"}]
SHARE_GPT = [{"from": "human", "value": USER["content"]}, {"from": "gpt", "value": "3"}]
FORMS = {
    "messages": {"id": "a", "messages": [SYSTEM, USER, ANSWER]},
    "other names": {"Messages": [SYSTEM | {"role": "developer"}, {"Role": "USER", "Content": USER["content"]}, ANSWER]},
    "ShareGPT": {"system": "Be kind.", "conversations": SHARE_GPT},
    "Alpaca": {"system": "Be kind.", "instruction": 'Add "these",', "input": "1 and 2", "output": "3"},
    "text and its completion": {"system": "Be kind.", "prompt": USER["content"], "completion": "3"},
    "turns and their completion": {"prompt": [SYSTEM, USER], "completion": [ANSWER]},
}


def read(path, *, pairs=False, field=None):
    examples = read_examples(
        Data(field=field), find_source("data.path", str(path), FileSelection()), Tally(), pairs=pairs
    )
    return [conversation for example in examples for conversation in example.conversations]


def write_table(path, records, format_cell, **options):
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.writer(file, **options)
        cells = (
            [each if isinstance(each, str) else format_cell(each) for each in record.values()] for record in records
        )
        writer.writerows([["My chats"], [], list(records[0]), [], *cells, [""] * len(records[0])])


def write_arrow(path, records):
    table = pyarrow.Table.from_pylist(records)
    with pyarrow.ipc.new_stream(path, table.schema) as stream:
        stream.write(table)


WRITERS = {
    "a.jsonl": write_lines,
    "a.txt": write_lines,
    "a.jsonl.gz": lambda path, records: path.write_bytes(gzip.compress(write_lines(path, records).read_bytes())),
    "a.json": lambda path, records: path.write_text(json.dumps(records, indent=2), "utf-16"),
    "one-line.json": lambda path, records: path.write_text(json.dumps(records)),
    "wrapped.json": lambda path, records: path.write_text(json.dumps({"data": records})),
    "a.csv": lambda path, records: write_table(path, records, json.dumps, delimiter=";"),
    "pandas.csv": lambda path, records: write_table(path, records, repr),
    "a.parquet": lambda path, records: pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path),
    "a.arrow": write_arrow,
}


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("form", FORMS)
def test_each_form_in_each_format_is_the_same_conversation(tmp_path, form, name, count):
    WRITERS[name](tmp_path / name, [FORMS[form]] * count)
    assert read(tmp_path / name) == [([SYSTEM, USER, ANSWER], [2], None, {})] * count


@pytest.mark.parametrize("record", [{"messages": [SYSTEM, USER | {"content": PARTS}, ANSWER]}, [SYSTEM, USER, ANSWER]])
def test_content_may_be_parts_and_a_line_may_be_the_messages_alone(tmp_path, record):
    assert read(write_lines(tmp_path / "a.jsonl", [record] * 2)) == [([SYSTEM, USER, ANSWER], [2], None, {})] * 2


def test_a_dataset_is_read_whole_by_its_split(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "hf")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    (folder := tmp_path / "set").mkdir()
    write_lines(folder / "train.jsonl", [FORMS["ShareGPT"]] * 3)
    write_lines(folder / "test.jsonl", [FORMS["ShareGPT"]])
    found = list(read_examples(Data(split="train"), Source("data.path", str(folder), (), ()), Tally(), pairs=False))
    assert [each.conversations[0].messages for each in found] == [[SYSTEM, USER, ANSWER]] * 3
    assert found[2].where.endswith("(split train), row 3")


def test_the_answers_within_a_prompt_are_not_trained_on(tmp_path):
    (found,) = read(write_lines(tmp_path / "a.jsonl", [{"prompt": [USER, ANSWER, USER], "completion": [OTHER]}]))
    assert found.answers == [3]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_tool_calls_become_what_templates_take(tmp_path, name):
    function, tools = {"name": "add", "arguments": '{"a": 1}'}, [{"type": "function", "function": {"name": "add"}}]
    call = {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": function}]}
    share_gpt = [
        SHARE_GPT[0],
        {"from": "function_call", "value": json.dumps(function)},
        {"from": "observation", "value": "3"},
    ]
    expected = call | {
        "content": "",
        "tool_calls": [{"type": "function", "function": function | {"arguments": {"a": 1}}}],
    }
    result = {"role": "tool", "content": "3"}
    for record in (
        {"messages": [USER, call, result], "tools": tools},
        {"conversations": share_gpt, "tools": json.dumps(tools)},
    ):
        WRITERS[name](tmp_path / name, [record])
        assert read(tmp_path / name) == [([USER, expected, result], [1], tools, {})]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": USER["content"], "chosen": "3", "rejected": "4"},
        {"prompt": [USER], "chosen": [ANSWER], "rejected": [OTHER]},
        {"prompt": USER["content"], "chosen": [USER, ANSWER], "rejected": [USER, OTHER]},
        {"conversations": SHARE_GPT[:1], "chosen": SHARE_GPT[1], "rejected": {"from": "gpt", "value": "4"}},
    ],
)
def test_a_pair_may_have_its_prompt_apart_or_in_both_answers(tmp_path, record):
    found = read(write_lines(tmp_path / "a.jsonl", [record]), pairs=True)
    assert found == [([USER, ANSWER], [1], None, {}), ([USER, OTHER], [1], None, {})]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"text": "a"}, "plain text: use data=text"),
        ({"q": "a", "a": "b"}, "no conversation in the columns 'q', 'a'"),
        ({"messages": "hello"}, "must be a list"),
        ({"messages": ["hello"]}, "each turn must be like"),
        ({"messages": [USER | {"role": "customer"}]}, "'customer' is not a role"),
        ({"messages": [{"role": "user", "text": "a"}]}, "has no content"),
        ({"messages": [USER | {"content": [{"type": "image_url"}]}]}, "part of type image_url"),
        ({"messages": [ANSWER | {"tool_calls": [{}]}]}, "a tool call needs"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "Use data=preference"),
        ("words", "not a conversation"),
        ({"question": "a", "answer": ["Paris", "paris"]}, "a list of texts"),
        ({"messages": [USER, ANSWER], "images": ["a.png"]}, "comes with images"),
    ],
)
def test_a_bad_record_is_refused_with_its_line(tmp_path, record, message):
    with pytest.raises(Refusal, match=f"a.jsonl, line 2.*{message}"):
        read(write_lines(tmp_path / "a.jsonl", [FORMS["messages"], record]))


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
@pytest.mark.parametrize("form", [*FORMS, "pairs"])
def test_chats_given_as_text_are_pointed_to_their_own_source(tmp_path, form, name):
    WRITERS[name](tmp_path / name, [FORMS.get(form, {"prompt": "a", "chosen": "b", "rejected": "c"})] * 2)
    done = primus(f"data=text data.path={tmp_path / name} dry_run=true")
    assert done.status == 2
    assert f"Use data={'preference' if form == 'pairs' else 'chat'}" in done.stderr


def test_answers_taken_as_text_are_said_to_lack_their_prompts(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [{"prompt": "a", "completion": "b" * 200}])
    done = primus(f"task=preprocess data=text data.path={path} data.field=completion")
    assert done.status == 0 and "without their prompts. data=chat takes both" in done.stdout


@pytest.mark.parametrize(
    ("record", "field"),
    [
        ({"prompt": USER["content"], "chosen": "3", "rejected": "4"}, "chosen"),
        ({"prompt": [USER], "chosen": [ANSWER], "rejected": [OTHER]}, "chosen"),
        ({"prompt": USER["content"], "chosen": [USER, ANSWER], "rejected": [USER, OTHER]}, "chosen"),
        ({"instruction": USER["content"], "input": "", "output": "3", "prompt": f"### {USER['content']} ###"}, None),
    ],
)
def test_an_answer_comes_with_its_own_prompt_once(tmp_path, record, field):
    assert read(write_lines(tmp_path / "a.jsonl", [record]), field=field) == [([USER, ANSWER], [1], None, {})]


@pytest.mark.parametrize("history", [[[USER["content"], "4"]], [USER, OTHER]])
def test_alpacas_history_comes_first_and_is_trained_on(tmp_path, history):
    record = {"instruction": USER["content"], "output": "3", "history": history}
    assert read(write_lines(tmp_path / "a.jsonl", [record])) == [([USER, OTHER, USER, ANSWER], [1, 3], None, {})]


def test_an_answer_that_is_json_stays_text(tmp_path):
    (found,) = read(write_lines(tmp_path / "a.jsonl", [{"prompt": "?", "completion": (text := '[{"from": "NYC"}]')}]))
    assert found.messages[1]["content"] == text
