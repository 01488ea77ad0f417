"""Under every chat template that TRL ships, a change to any field shows in the tokens or their mask, or is refused."""

import copy
import random
import re
from collections import Counter

import pytest

from primus.config.schema.data import Data
from primus.data.chat.encoding import Encoder, Tally
from primus.data.conversations.examples import examples_of
from primus.errors import Refusal
from tests.support.chats import published_templates, write_tokenizer_for

CONVERSATIONS, CHANGES = 4, 3
REASONING_NAMES = ("reasoning_content", "reasoning", "thinking")


def words(draw):
    return " ".join("".join(draw.choices("abcdefghøß", k=6)) for _ in range(draw.randint(1, 3)))


def random_record(draw, *, reasons, calls):
    """Returns a record that ends with an answer, so that all of it is trained on or is the context of what is."""

    def answer(content, **fields):
        turn, thought = {"role": "assistant", "content": content} | fields, words(draw)
        if not reasons or draw.random() < 0.2:
            return turn
        if (form := draw.choice([*REASONING_NAMES, "inline", "part"])) == "inline":
            return turn | {"content": f"<think>\n{thought}\n</think>\n\n{content}"}
        parts = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": content}]
        return turn | ({"content": parts} if form == "part" else {form: thought})

    turns = [{"role": "system", "content": words(draw)}] * (draw.random() < 0.3)
    for _ in range(draw.randint(1, 3)):
        turns.append({"role": "user", "content": draw.choice([words(draw), [{"type": "text", "text": words(draw)}]])})
        if calls and draw.random() < 0.7:
            function, number = (
                {"name": "tide", "arguments": {"port": words(draw), "day": 3}},
                f"a1b2c3d4{len(turns) % 9}",
            )
            call = {"id": number, "type": "function", "function": function}
            turns.append(answer(draw.choice(["", "", words(draw)]), tool_calls=[call]))
            turns.append({"role": "tool", "content": words(draw), "tool_call_id": number})
        turns.append(answer(words(draw)))
    properties = {"port": {"type": "string", "description": words(draw), "enum": ["Oban"]}, "day": {"type": "integer"}}
    schema = {"type": "object", "properties": properties, "required": ["port"]}
    tool = {"type": "function", "function": {"name": "tide", "description": words(draw), "parameters": schema}}
    return {"messages": turns} | ({"tools": [tool]} if calls else {})


def values(holder):
    """Yields the holder and the key of each text or number that is no role, type or id."""
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        if isinstance(value, dict | list):
            yield from values(value)
        elif value and key not in ("role", "type", "id", "tool_call_id", "required") and value != "port":
            yield holder, key


def change_a_value(draw, record):
    holder, key = draw.choice(list(values(record)))
    if isinstance(holder[key], int):
        holder[key] += 1
    else:
        at = draw.choice([each for each in re.finditer(r"<.*?>|(\w)", holder[key]) if each[1]]).start()
        holder[key] = f"{holder[key][:at]}X{holder[key][at + 1 :]}"


def add_a_field(draw, record):
    turns, thought = record["messages"], words(draw)
    answer = draw.choice([each for each in turns if each["role"] == "assistant"])
    asking = draw.choice([each for each in turns if each["role"] == "user"])
    holder, fields = draw.choice(
        [
            (answer, draw.choice([{"weight": 0}, {"loss": False}, {"loss_weight": 0.0}, {"train": False}])),
            (answer, draw.choice([{"weight": 0.5}, {"citation": thought}, {draw.choice(REASONING_NAMES): thought}])),
            (asking, draw.choice([{"name": "Ada"}, {"attachment": thought}, {"weight": 1}])),
            (record, draw.choice([{"label": False}, {"kto_tag": False}, {"is_correct": False}])),
            (record, draw.choice([{"hint": thought}, {"system": thought}, {"documents": [{"text": thought}]}])),
            (record, {"chat_template_kwargs": {"mood": thought}}),
            (record, {"functions": [{"name": "moon", "description": thought, "parameters": {"type": "object"}}]}),
        ]
    )
    holder |= fields


def outcome(encoder, data, record):
    """Returns the tokens, each with its trained bit, or None if the record is refused."""
    try:
        examples = examples_of([("here", record)], data, pairs=False)
        return [tokens.tolist() for tokens, _ in encoder.encode(examples, Tally())]
    except Refusal:
        return None


@pytest.mark.slow
def test_a_change_to_one_field_changes_the_tokens_or_the_mask_or_is_refused(tmp_path):
    templates, seen = published_templates(), Counter()
    data = Data(tokenizer=str(write_tokenizer_for(tmp_path, "".join(templates.values()), as_its_own=False)))
    for name, text in templates.items():
        draw, encoder = random.Random(name), Encoder(data, text, "assistant")
        plain = {"messages": [{"role": "user", "content": "one"}, {"role": "assistant", "content": "two"}] * 2}
        assert outcome(encoder, data, plain), f"{name} refuses a plain conversation"
        for number in range(CONVERSATIONS):
            record = random_record(draw, reasons=number % 2, calls=number // 2 % 2)
            if (before := outcome(encoder, data, record)) is None:
                continue
            for change in draw.choices([change_a_value, add_a_field], [3, 2], k=CHANGES):
                change(draw, changed := copy.deepcopy(record))
                after = outcome(encoder, data, changed)
                assert after != before, f"{name} passes over the change from\n{record}\nto\n{changed}"
                seen[change, after is None] += 1
    assert len(templates) > 100
    # Refusing everything would pass too.
    assert seen[change_a_value, False] > max(600, 20 * seen[change_a_value, True]) and seen[add_a_field, False] > 100
