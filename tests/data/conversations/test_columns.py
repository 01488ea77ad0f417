"""What may be a task's input or a verdict is never ignored, and the columns of well-known datasets are."""

import datasets
import pytest
from transformers.utils import get_json_schema

from primus.config.schema.data import Data
from primus.data.versions import rules_of
from primus.errors import Refusal
from tests.data.chat.test_fields import FUNCTION, TALK, TOOLS, call
from tests.data.conversations.test_forms import read
from tests.support.chats import bot, texts_of, trained_in, user

CHAT, COLUMNS = {"messages": TALK}, {"question": "2+2?", "answer": "Four"}
WRONG = [TALK[0], bot("Five")]
PAIR = {"chosen": TALK, "rejected": WRONG}
SYSTEM = {"role": "system", "content": "Be brief."}


def turns_of(*records, pairs=False, **settings):
    numbered = [(f"line {number}", each) for number, each in enumerate(records, 1)]
    examples = rules_of(data := Data(**settings)).examples_of(numbered, data, pairs=pairs)
    return [side.messages for example in examples for side in example.conversations]


WELL_KNOWN = {
    "OpenHermes": CHAT | {"skip_prompt_formatting": True, "custom_instruction": False, "avatarUrl": "a/b.png"},
    "WildChat": CHAT | {"toxic": False, "redacted": True, "state": "Texas", "hashed_ip": "ab", "turn": 1},
    "Nemotron": {"input": TALK[:1], "output": "Four", "reasoning": "off", "used_in_training": "Ultra"},
    "OpenR1": CHAT
    | {"solution": "Add them", "generations": ["Four", "Five"], "correctness_count": 1}
    | {"is_reasoning_complete": [True, True], "correctness_math_verify": [True, False], "finish_reasons": ["a", "b"]},
    "Magpie": CHAT
    | {"intent": "To add", "knowledge": "Sums", "gen_input_configs": {"top_p": 1.0}, "input_quality": "poor"}
    | {"quality_explanation": "It is clear", "llama_guard_2": "safe", "instruct_reward": -1.0},
    "MetaMathQA": {"type": "GSM", "query": "2+2?", "original_question": "Two and two?", "response": "Four"},
    "Tulu": CHAT | {"prompt": "2+2?", "constraints": ["length"]},
    "UltraFeedback": CHAT | PAIR | {"prompt": "2+2?", "score_rejected": 0.0},
    "Alpaca": {"instruction": "2+2?", "input": "", "output": "Four", "text": "### Task: 2+2? ### Response: Four"},
    "a table": COLUMNS | {"": "0", "_id": "a", "source": "gsm8k", "category": "simple sums", "passed": "1"},
}


@pytest.mark.parametrize("name", WELL_KNOWN)
def test_the_columns_of_a_well_known_dataset_need_no_option(name):
    assert turns_of(WELL_KNOWN[name]) == [TALK]


@pytest.mark.parametrize("flag", ["off", "On", "False", False, 0.8])
def test_a_flag_for_reasoning_is_not_the_reasoning(flag):
    thinking = [TALK[0], bot("<think>Add</think>Four")]
    assert turns_of(CHAT | {"reasoning": flag}, {"messages": thinking, "cot": flag}) == [TALK, thinking]
    with pytest.raises(Refusal, match="reasoning must be text"):
        turns_of({"messages": [TALK[0], bot("Four", thinking=flag)]})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, "The cat sleeps") for name in ("note", "source", "title", "reference", "_passage")),
        *(("source", "猫在睡觉"), ("target_language", "German"), ("topic", "Cats sleep. " * 9), ("a", 7)),
    ],
)
def test_what_may_be_the_input_is_refused_beside_a_question_and_ignored_beside_a_conversation(name, value):
    with pytest.raises(Refusal, match=f"would not see what is in {name!r}"):
        turns_of(COLUMNS | {name: value})
    assert turns_of(CHAT | {name: value}) == [TALK]


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        *(({name: 0}, "weight: 0") for name in ("resolved", "passed", "success", "thumbs_up", "learn", "reward")),
        *(({name: True}, "weight: 0") for name in ("mask", "incorrect", "toxic", "is_rejected")),
        *(({name: False}, "weight: 0") for name in ("calculate_loss", "no_errors")),
        ({"verified": "2"}, "weight: 0"),
        ({"status": "rejected"}, "weight: 0"),
        ({"metadata": {"correct": False}}, "weight: 0"),
        ({"image_url": "a/b"}, "Only text"),
        ({"file_name": "a.wav"}, "Only text"),
        ({"reasoning_effort": "high"}, "chat_template_kwargs"),
        ({"enable_thinking": False}, "chat_template_kwargs"),
    ],
    ids=str,
)
def test_verdicts_media_and_settings_are_refused_wherever_they_are_with_their_own_advice(published, fields, advice):
    for record in (CHAT | fields, COLUMNS | fields, {"messages": [TALK[0], bot("Four", **fields)]}):
        with pytest.raises(Refusal, match=rf"{advice}.*data\.metadata={next(iter(fields))}"):
            texts_of(published("qwen2"), record)
    with pytest.raises(Refusal, match=advice):
        turns_of(PAIR | fields, pairs=True)


def test_one_refusal_names_the_columns_of_later_records_too():
    with pytest.raises(Refusal, match=r"line 2: .*'hint', nor, .*'gloss'.*data\.metadata=\[hint, ?gloss\]"):
        turns_of(CHAT, CHAT | {"hint": "Count"}, CHAT, CHAT | {"hint": "Count", "gloss": "A sum"})


@pytest.mark.parametrize("prompt", [[SYSTEM], [user("Hello"), bot("Hi")]])
def test_a_prompt_that_leads_up_to_both_sides_comes_before_them_once(prompt):
    expected = [prompt + TALK, prompt + WRONG]
    assert turns_of(PAIR | {"prompt": prompt}, pairs=True) == expected
    assert turns_of({"prompt": prompt, "chosen": expected[0], "rejected": expected[1]}, pairs=True) == expected
    assert turns_of(PAIR | {"prompt": prompt}, pairs=True, reader_version=2) == [TALK, WRONG]


@pytest.mark.parametrize(
    "record",
    [
        {"input": {"messages": TALK[:1], "tools": []}, "preferred_output": TALK[1:], "non_preferred_output": WRONG[1:]},
        {"chosen": "\n\nHuman: 2+2?\n\nAssistant: Four", "rejected": "\n\nHuman: 2+2?\n\nAssistant: Five"},
    ],
)
def test_the_pairs_of_openai_and_of_anthropic_are_read(record):
    assert turns_of(record, pairs=True) == [TALK, WRONG]


def test_turns_that_datasets_writes_to_csv_are_read_back(tmp_path):
    prompt = [SYSTEM, user('What\'s {a}\n {b} in array("x", dtype=int)?')]
    datasets.Dataset.from_list([{"prompt": prompt, "chosen": "4", "rejected": "5"}]).to_csv(tmp_path / "pairs.csv")
    assert [each.messages for each in read(tmp_path / "pairs.csv", pairs=True)] == [[*prompt, bot(n)] for n in "45"]
    record = {"messages": [TALK[0], bot("", tool_calls=[call("a"), call("b")])], "tools": TOOLS * 2}
    datasets.Dataset.from_list([record]).to_csv(tmp_path / "calls.csv")
    (found,) = read(tmp_path / "calls.csv")
    assert ([found.messages], found.tools) == (turns_of(record), TOOLS * 2)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "As a pirate", "instruction": "2+2?", "output": "Four"}, "what is in 'prompt'"),
        (PAIR | {"prompt": "As a pirate"}, "what is in 'prompt'"),
        (PAIR | {"prompt": [SYSTEM, user("3+3?")]}, "what is in 'prompt'"),
        (COLUMNS | {"text": "Many ask 2+2? in vain"}, "what is in 'text'"),
        (CHAT | {"reasoning": "high"}, "chat_template_kwargs"),
        ({"prompt": '[{"role": "user", "content": "2+', "completion": "Four"}, "neither JSON nor Python"),
        ({"messages": [TALK[0], bot("", tool_calls=[call(arguments='{"port": "Ob')])]}, "begin like JSON"),
        ({"messages": [TALK[0], bot("<think>\nTwo and")]}, "never closes it"),
        ({"prompt": [TALK[0], bot("It is")], "completion": [bot(" four")]}, "the start of the answer"),
        ({"chosen": [SYSTEM, *TALK], "rejected": [SYSTEM, user("3+3?"), bot("Five")]}, "different prompts"),
    ],
)
def test_a_record_that_would_teach_something_else_is_refused_unless_the_run_began_with_it(record, message):
    with pytest.raises(Refusal, match=message):
        turns_of(record, pairs="chosen" in record)
    assert turns_of(record, pairs="chosen" in record, reader_version=2)


def test_an_answer_that_ends_in_the_stop_token_stops_once(published):
    assert trained_in(texts_of(published("qwen2"), COLUMNS | {"answer": "Four<|im_end|>\n"})) == ["Four<|im_end|>"]


def test_reasoning_that_is_switched_off_needs_no_switch_in_the_template(published):
    record = CHAT | {"chat_template_kwargs": {"enable_thinking": False}}
    assert texts_of(published("qwen2"), record) == texts_of(published("qwen2"), CHAT)


def test_gpt_oss_takes_the_schemas_of_transformers_and_explains_parallel_calls(published):
    def tide(days: int) -> int:
        """Asks the harbour office.

        Args:
            days: How far ahead (choices: [1, 2])
        Returns:
            The height
        """

    described = FUNCTION | {"parameters": FUNCTION["parameters"] | {"description": "Its arguments"}}
    assert "How far ahead" in texts_of(published("gptoss"), CHAT | {"tools": [get_json_schema(tide), described]})[0]
    with pytest.raises(Refusal, match="only the first tool call of turn 2"):
        texts_of(published("gptoss"), {"messages": [TALK[0], bot("", tool_calls=[call("a"), call("b")])]})
