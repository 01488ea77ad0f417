"""Makes conversations of a record's turns, and of the columns that say more about them."""

from typing import Any

from primus.config.schema.training import Data
from primus.data.conversations import forms
from primus.data.conversations.forms import Record, Turns
from primus.data.conversations.messages import REASONING_NAMES, Turn, read_turn
from primus.data.conversations.metadata import EFFORTS, MARKS, is_flag, mark_of, stated_metadata
from primus.data.conversations.unused import is_within, require_no_loss
from primus.data.conversations.values import (
    REASONING,
    Conversation,
    Example,
    Fields,
    first_of,
    inline_thought,
    is_filled,
    known_role,
    list_of,
    says_something,
    squeezed,
    structured,
    text_of,
)
from primus.data.readers.columns import quoted_names
from primus.errors import Refusal

OTHER_PROMPTS = ("problem", "text", "caption")
"""Columns that hold a prompt only in a file of prompts."""
_SYSTEM = ("system", "system_prompt", "system_message")
_REASONING = (*REASONING_NAMES, "chain_of_thought", "complex_cot")
_GOLD = ("answer", "answers", "final_answer", "expected_answer", "ground_truth", "gold")
"""What an answer is checked against."""
_HELD_BACK = (
    *forms.ANSWERS,
    *forms.PAIR,
    *_REASONING,
    *_GOLD,
    "target",
    "reference",
    "solution",
    "explanation",
    "rationale",
)
_CLIPS = ("video_path", "video_file", "video_url", "file_name", "filename", "file", "path", "url")
"""A manifest of videos may serve as a file of prompts, by its captions."""


def chat_example(record: Record, data: Data) -> Example:
    turns = forms.chat_turns(record, data.field)
    (ending,), answer = turns.endings, first_of(record, forms.ANSWERS)
    if answer and answer not in record.used and ending and known_role(ending[-1]) != "assistant" and not data.field:
        turns = Turns(turns.form, ending, [forms.as_turns(record.use(answer), "assistant", record.where)])
    _require_no_prefill(record, turns)
    conversation = _conversation(record, turns.context, _with_reasoning_column(record, turns.endings[0], data), data)
    unchosen = (*forms.COLUMNS, *forms.ANSWERS) if data.field else ()
    require_no_loss(record, [conversation], data, (*MARKS, *_GOLD, *_about_reasoning(record, data), *unchosen))
    if mark_of(record, data, record.where) is False:
        return Example(record.where, turns.form, (conversation._replace(answers=[]),), is_marked_bad=True)
    return Example(record.where, turns.form, (conversation,))


def pair_example(record: Record, data: Data) -> Example:
    turns = forms.pair_turns(record, data.field)
    _require_no_prefill(record, turns)
    context = [*_turns_before_both(record, turns), *turns.context]
    sides = [_conversation(record, context, ending, data, is_of_pair=True) for ending in turns.endings]
    prompts = {str([each["content"] for each in side.messages[: side.answers[0]]]) for side in sides if side.answers}
    if len(prompts) > 1:
        raise Refusal(
            f"{record.where}: the chosen and the rejected answer follow different prompts, and DPO compares two "
            "answers to one. Give both the same turns up to their answers, or remove the pair."
        )
    if mark_of(record, data, record.where) is False:
        raise Refusal(
            f"{record.where}: the pair is marked false, which may mean that it is void or that its answers are "
            "swapped. Remove it or swap them; or, if the mark means neither, name its column in data.metadata."
        )
    require_no_loss(record, sides, data, (*MARKS, *_GOLD, *_about_reasoning(record, data)))
    return Example(record.where, turns.form, tuple(sides))


def question_of(record: Record, data: Data) -> Conversation:
    """Returns a record's conversation up to its last answer, which is held back with all that gives it away."""
    if name := forms.turns_column(record, None):
        turns = forms.turns_in(record.use(name), record.where)
    elif first_of(record, forms.PROMPTS):
        turns = [*forms.history_turns(record), *forms.prompt_turns(record)]
    elif record.keys() >= set(forms.PAIR):
        turns = forms.pair_turns(record, None).context
    elif name := first_of(record, OTHER_PROMPTS):
        turns = forms.as_turns(record.use(name), "user", record.where)
    else:
        turns = []
    while turns and known_role(turns[-1]) == "assistant":
        turns.pop()
    if not turns:
        raise Refusal(
            f"{record.where}: there is no prompt in the columns {quoted_names(list(record))}. "
            "Name it prompt, question or messages."
        )
    question = _conversation(record, turns, [], data)._replace(answers=[])
    require_no_loss(record, [question], data, (*_HELD_BACK, *MARKS, *_CLIPS))
    return question


def _turns_before_both(record: Record, turns: Turns) -> list[Fields]:
    """Returns a prompt of turns that leads up to the question with which both sides begin. TRL joins them too."""
    name = first_of(record, forms.PROMPTS)
    if not name or name in record.used or not forms.are_turns(structured(record[name])):
        return []
    earlier, own = forms.turns_in(record[name], record.where), [*turns.context, *turns.endings[0]]
    if (
        known_role(earlier[-1]) == "user"
        or known_role(own[0]) != "user"
        or _said(own[: len(earlier)]) == _said(earlier)
    ):
        return []
    record.use(name)
    return earlier


def _said(turns: list[Fields]) -> list[tuple[str | None, Any]]:
    return [(known_role(each), each.get("content", each.get("value"))) for each in turns]


def _require_no_prefill(record: Record, turns: Turns) -> None:
    meeting = [*turns.context[-1:], *turns.endings[0][:1]]
    if list(map(known_role, meeting)) == ["assistant"] * 2 and not record.used.isdisjoint(forms.PROMPTS):
        raise Refusal(
            f"{record.where}: the prompt ends with the start of the answer, and a turn is trained whole. "
            "Move that start into the answer."
        )


def _about_reasoning(record: Record, data: Data) -> list[str]:
    """Returns the columns of reasoning that is dropped, and those that only say whether there is any."""
    return [name for name in _REASONING if data.reasoning == "drop" or is_flag(record.get(name))]


def _with_reasoning_column(record: Record, ending: list[Fields], data: Data) -> list[Fields]:
    """Gives the last answer the record's reasoning. Where it has some of its own, the column can only repeat it."""
    stated = (name for name in _REASONING if says_something(record.get(name)) and not is_flag(record[name]))
    name = next((name for name in stated if str(record[name]).strip().lower() not in EFFORTS), None)
    if not name or data.reasoning == "drop" or not ending or known_role(ending[-1]) != "assistant":
        return ending
    last = read_turn(ending[-1], data, record.where).message
    answer = last["content"]
    if REASONING in last or inline_thought(answer) or is_within(record[name], squeezed(answer).lower()):
        return ending
    return [*ending[:-1], ending[-1] | {REASONING: record.use(name)}]


def _conversation(
    record: Record, context: list[Fields], ending: list[Fields], data: Data, *, is_of_pair: bool = False
) -> Conversation:
    where, turns = record.where, [read_turn(turn, data, record.where) for turn in (*context, *ending)]
    name = next((name for name in _SYSTEM if is_filled(record.get(name))), None)
    if name and not (turns and turns[0].message["role"] == "system"):
        turns.insert(0, Turn({"role": "system", "content": text_of(record.use(name), where)}, None))
    first = len(turns) - len(ending)
    _require_marks_can_be_honoured(turns[first:] if is_of_pair else turns, data, where, is_of_pair=is_of_pair)
    answers = [
        place
        for place, (message, mark) in enumerate(turns)
        if message["role"] == "assistant" and (place >= first if mark is None or is_of_pair else mark)
        if message["content"] or message.keys() & {"tool_calls", REASONING}
    ]
    variables = _variables(record, data)
    tools = _tools(record, variables)
    return Conversation(
        [each.message for each in turns], answers, None if "tools" in stated_metadata(data) else tools, variables
    )


def _require_marks_can_be_honoured(turns: list[Turn], data: Data, where: str, *, is_of_pair: bool) -> None:
    otherwise = "name the field that marks it in data.metadata"
    for message, mark in turns:
        if mark is False and (is_of_pair or data.train_on == "all"):
            why = "DPO scores the whole of both answers" if is_of_pair else "data.train_on=all trains on every token"
            raise Refusal(f"{where}: a turn is marked as not to be trained on, and {why}. To do so, {otherwise}.")
        if mark and message["role"] != "assistant" and not is_of_pair and data.train_on != "all":
            raise Refusal(
                f"{where}: a {message['role']} turn is marked to be trained on, and only answers are. "
                f"Give data.train_on=all, or {otherwise}."
            )


def _variables(record: Record, data: Data) -> dict[str, Any]:
    stated = structured(record.use("chat_template_kwargs"))
    if is_filled(stated) and not isinstance(stated, dict):
        raise Refusal(f"{record.where}: chat_template_kwargs must be an object, and is {stated!r:.60}.")
    variables = {str(name): value for name, value in stated.items() if value is not None} if is_filled(stated) else {}
    documents = structured(record.use("documents"))
    return ({"documents": documents} if says_something(documents) else {}) | variables


def _tools(record: Record, variables: dict[str, Any]) -> list[Any] | None:
    """Takes any out of `variables`. OpenAI's older `functions` are tools without their wrapping."""
    stated = {
        "tools": record.use("tools"),
        "functions": record.use("functions"),
        "variables": variables.pop("tools", None),
    }
    tools = []
    for name, value in stated.items():
        for tool in map(structured, list_of(value, "tools", record.where)):
            if not isinstance(tool, dict):
                raise Refusal(f"{record.where}: a tool must be an object with its name, and is {tool!r:.60}.")
            is_bare = name == "functions" and "function" not in tool
            tools.append({"type": "function", "function": tool} if is_bare else tool)
    return tools or None
