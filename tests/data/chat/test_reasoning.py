"""Each answer is trained with its reasoning, after the prompt that transformers gives the model for it."""

import datetime

import pytest
import transformers

from primus.config.schema.data import Data
from primus.errors import Refusal
from tests.support.chats import bot, published_templates, texts_of, trained_in, unbracketed, user

FORMS = {
    **{name: lambda thought, text, name=name: bot(text, **{name: thought}) for name in ("thinking", "reasoning")},
    "reasoning_content": lambda thought, text: bot(text, reasoning_content=thought),
    "inline": lambda thought, text: bot(f"<think>\n{thought}\n</think>\n\n{text}"),
    "a part": lambda thought, text: bot([{"type": "reasoning", "value": thought}, {"type": "text", "value": text}]),
}
CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "tide", "arguments": {"port": "Oban"}}}


def theirs(folder, messages, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(messages, tokenize=False, **options).replace(
        str(datetime.date.today()), Data.template_date
    )


def talk(as_answer):
    return [
        user("Why tides?"),
        as_answer("The moon", "Gravity."),
        user("When?"),
        as_answer("It orbits", "Twice a day."),
    ]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("name", "field"), [("qwen3", "reasoning_content"), ("gptoss", "thinking")])
def test_reasoning_under_any_name_is_trained_as_if_each_answer_were_the_last(published, name, field, form):
    native = talk(FORMS[field])
    texts = texts_of(published(name), {"messages": talk(FORMS[form])})
    assert list(map(unbracketed, texts)) == [theirs(published(name), native[:end]).rstrip() for end in (2, 4)]
    prompts = [theirs(published(name), native[:end], add_generation_prompt=True) for end in (1, 3)]
    assert [text.partition("[[")[0] for text in texts] == prompts
    assert "The moon" in texts[0] and "The moon" not in texts[1] and len(trained_in(texts)) == 2


@pytest.mark.parametrize(
    ("name", "switch", "answer"),
    [
        ("deepseek_r1_distill", {}, "It orbits\n</think>\n\nTwice a day.<｜end▁of▁sentence｜>"),  # noqa: RUF001
        ("deepseekv3_v6", {"thinking": True}, "It orbits</think>Twice a day.<｜end▁of▁sentence｜>"),  # noqa: RUF001
        ("gemma4_v9", {"enable_thinking": True}, "<|channel>thought\nIt orbits\n<channel|>Twice a day.<turn|>"),
        ("gemma4_v10", {"enable_thinking": True}, "<|channel>thought\nIt orbits\n<channel|>Twice a day.<turn|>"),
        ("qwen3_5_nothink", {"enable_thinking": True}, "It orbits\n</think>\n\nTwice a day.<|im_end|>"),
    ],
)
def test_reasoning_follows_the_prompt_where_a_template_strips_it_from_all_turns_or_has_it_off(
    published, name, switch, answer
):
    first, last = texts_of(published(name), {"messages": (messages := talk(FORMS["thinking"]))})
    prompt = theirs(
        published(name), [*messages[:1], bot("Gravity."), messages[2]], add_generation_prompt=True, **switch
    )
    assert last == f"{prompt}[[{answer}]]" and "The moon" in trained_in([first])[0]


@pytest.mark.parametrize(("name", "count"), [("qwen3", 2), ("qwen3_training", 1)])
def test_answers_share_a_text_as_far_as_the_template_keeps_their_reasoning(published, name, count):
    steps = [bot("", reasoning_content="Ask", tool_calls=[CALL]), {"role": "tool", "content": "Noon"}] * 3
    messages = [user("Tide?"), *steps, *talk(FORMS["reasoning_content"])[1:]]
    texts = texts_of(published(name), {"messages": messages})
    assert (len(texts), len(trained_in(texts))) == (count, 5)
    assert unbracketed(texts[0]) == theirs(published(name), messages if count == 1 else messages[:-2]).rstrip()


def test_every_token_is_trained_on_once_when_a_conversation_becomes_two_texts(published):
    first, last = texts_of(published("qwen3"), {"messages": talk(FORMS["thinking"])}, train_on="all")
    assert first.startswith("<|im_start|>[[user\nWhy tides?") and "Gravity.<|im_end|>[[\n<|im_start|>user" in last


@pytest.mark.parametrize("name", ["qwen3", "gptoss"])
def test_an_answer_that_only_mentions_the_tag_stays_whole(published, name):
    texts = texts_of(published(name), {"messages": [user("How?"), bot("End it with </think> and go on.")]})
    assert "End it with </think> and go on." in trained_in(texts)[0]


def test_a_column_of_reasoning_belongs_to_the_answer(published):
    record = {"question": "Why tides?", "reasoning": "The moon", "answer": "Gravity."}
    assert trained_in(texts_of(published("qwen3"), record)) == ["<think>\nThe moon\n</think>\n\nGravity.<|im_end|>"]


@pytest.mark.parametrize("form", FORMS)
def test_a_template_with_no_place_for_reasoning_is_refused_unless_it_is_dropped(published, form):
    folder, record = published("smollm2"), {"messages": talk(FORMS[form])}
    if form == "inline":  # to this template it is only text
        assert [unbracketed(each) for each in texts_of(folder, record)] == [theirs(folder, record["messages"]).rstrip()]
    else:
        with pytest.raises(Refusal, match=r"here: .*no place for reasoning.*data\.reasoning=drop"):
            texts_of(folder, record)
    assert trained_in(texts_of(folder, record, reasoning="drop")) == ["Gravity.<|im_end|>", "Twice a day.<|im_end|>"]


@pytest.mark.parametrize(("name", "switch"), [("qwen3", "enable_thinking"), ("deepseekv3_v6", "thinking")])
def test_reasoning_after_a_prompt_that_has_it_switched_off_is_refused(published, name, switch):
    with pytest.raises(Refusal, match=r"does not let the model reason.*data\.reasoning=drop"):
        texts_of(published(name), {"messages": talk(FORMS["thinking"])}, template_kwargs={switch: False})


def test_both_sides_of_a_pair_have_the_same_prompt_though_only_one_reasons(published):
    pair = {"prompt": [user("Why?")], "chosen": [bot("Yes", thinking="Hm")], "rejected": [bot("No")]}
    chosen, rejected = texts_of(published("gemma4_v10"), pair, train_on="completion")
    assert "<|think|>" in chosen and chosen.partition("[[")[0] == rejected.partition("[[")[0]
    with pytest.raises(Refusal, match="DPO scores all of them as one text"):
        texts_of(published("qwen3"), pair | {"chosen": talk(FORMS["thinking"])[1:]}, train_on="completion")


def test_a_turn_of_several_parts_is_trained_up_to_the_token_that_ends_it_as_in_trl(published):
    messages = talk(FORMS["reasoning_content"])[:2]
    tokenizer = transformers.AutoTokenizer.from_pretrained(published("inkling"))
    options = {"chat_template": published_templates()["inkling_training"], "return_assistant_tokens_mask": True}
    found = tokenizer.apply_chat_template(messages, return_dict=True, **options)
    trained = [token for token, counts in zip(found["input_ids"], found["assistant_masks"], strict=True) if counts]
    assert trained_in(texts_of(published("inkling"), {"messages": messages})) == [tokenizer.decode(trained)]


@pytest.mark.parametrize(
    ("name", "stated", "own"),
    [
        ("gptoss", {"reasoning_effort": "high"}, {}),
        ("gptoss", {"reasoning_effort": "low"}, {"reasoning_effort": "high"}),
        ("gemma4_v5", {}, {"enable_thinking": True}),
    ],
)
def test_the_template_gets_the_runs_variables_and_a_records_own_beat_them(published, name, stated, own):
    messages = [user("Why tides?"), bot("Gravity.", thinking="The moon", reasoning_content="The moon")]
    (text,) = texts_of(published(name), {"messages": messages, "chat_template_kwargs": own}, template_kwargs=stated)
    assert unbracketed(text) == theirs(published(name), messages, **stated | own).rstrip()
    assert unbracketed(text) != theirs(published(name), messages).rstrip()
