"""Makes conversations of a record's turns, and of the columns that say more about them."""

from typing import Any

from primus.config.schema.data import Data
from primus.data.conversations import forms
from primus.data.conversations.forms import Record, Turns
from primus.data.conversations.messages import REASONING_NAMES, Turn, read_turn
from primus.data.conversations.metadata import EFFORTS, TRAIN_FLAGS, is_flag, metadata_names, train_flag_of
from primus.data.conversations.unused import is_within, require_all_used
from primus.data.conversations.values import (
    REASONING,
    Conversation,
    Example,
    Fields,
    first_of,
    has_content,
    inline_reasoning,
    is_filled,
    known_role,
    list_of,
    structured,
    text_of,
    without_whitespace,
)
from primus.data.readers.columns import quoted_names
from primus.errors import Refusal

OTHER_PROMPTS = ("problem", "text", "caption")
"""Columns that hold a prompt only in a file of prompts."""
_SYSTEM = ("system", "system_prompt", "system_message")
_REASONING = (*REASONING_NAMES, "chain_of_thought", "complex_cot")
_GOLD = ("answer", "answers", "final_answer", "expected_answer", "ground_truth", "gold")
"""The columns that hold what an answer is checked against."""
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
"""The columns that give an answer away, which a prompt for generation does without."""
_CLIPS = ("video_path", "video_file", "video_url", "file_name", "filename", "file", "path", "url")
"""The columns that name a video. A manifest of videos may serve as a file of prompts, by its captions."""


def chat_example(record: Record, data: Data) -> Example:
    """Returns a record's conversation. It refuses a record with a column that would go unused."""
    turns = forms.chat_turns(record, data.field)
    (ending,), answer = turns.endings, first_of(record, forms.ANSWERS)
    if answer and answer not in record.used and ending and known_role(ending[-1]) != "assistant" and not data.field:
        turns = Turns(turns.form, ending, [forms.as_turns(record.use(answer), "assistant", record.where)])
    _require_no_prefill(record, turns)
    conversation = _conversation(record, turns.context, _with_reasoning_column(record, turns.endings[0], data), data)
    unchosen = (*forms.COLUMNS, *forms.ANSWERS) if data.field else ()
    require_all_used(record, [conversation], data, (*TRAIN_FLAGS, *_GOLD, *_about_reasoning(record, data), *unchosen))
    if train_flag_of(record, data, record.where) is False:
        return Example(record.where, turns.form, (conversation._replace(answers=[]),), is_marked_bad=True)
    return Example(record.where, turns.form, (conversation,))


def pair_example(record: Record, data: Data) -> Example:
    """Returns a record's chosen and rejected conversation, which must have the same prompt."""
    turns = forms.pair_turns(record, data.field)
    _require_no_prefill(record, turns)
    context = [*_turns_before_both(record, turns), *turns.context]
    sides = [_conversation(record, context, ending, data, in_pair=True) for ending in turns.endings]
    prompts = {str([each["content"] for each in side.messages[: side.answers[0]]]) for side in sides if side.answers}
    if len(prompts) > 1:
        raise Refusal(
            f"{record.where}: the chosen and the rejected answer follow different prompts, and DPO compares two "
            "answers to one. Give both the same turns up to their answers, or remove the pair."
        )
    if train_flag_of(record, data, record.where) is False:
        raise Refusal(
            f"{record.where}: the pair is marked false, which may mean that it is void or that its answers are "
            "swapped. Remove it or swap them; or, if the mark means neither, name its column in data.metadata."
        )
    require_all_used(record, sides, data, (*TRAIN_FLAGS, *_GOLD, *_about_reasoning(record, data)))
    return Example(record.where, turns.form, tuple(sides))


def question_of(record: Record, data: Data) -> Conversation:
    """Returns a record's conversation up to its last answer. The answer is held back, with all that gives it away."""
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
    require_all_used(record, [question], data, (*_HELD_BACK, *TRAIN_FLAGS, *_CLIPS))
    return question


def _turns_before_both(record: Record, turns: Turns) -> list[Fields]:
    """Returns the turns of a pair's `prompt` column, if they lead up to the question with which both sides begin.

    TRL also puts such a prompt before both sides.
    """
    name = first_of(record, forms.PROMPTS)
    if not name or name in record.used or not forms.are_turns(structured(record[name])):
        return []
    earlier, turns_of_side = forms.turns_in(record[name], record.where), [*turns.context, *turns.endings[0]]
    if (
        known_role(earlier[-1]) == "user"
        or known_role(turns_of_side[0]) != "user"
        or _roles_and_contents(turns_of_side[: len(earlier)]) == _roles_and_contents(earlier)
    ):
        return []
    record.use(name)
    return earlier


def _roles_and_contents(turns: list[Fields]) -> list[tuple[str | None, Any]]:
    return [(known_role(each), each.get("content", each.get("value"))) for each in turns]


def _require_no_prefill(record: Record, turns: Turns) -> None:
    """Refuses a prompt that ends with the start of its answer."""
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
    """Gives the last answer the reasoning in the record's column, unless the answer already has reasoning.

    In that case the column stays unused, and is accepted only if it repeats the answer's.
    """
    given = (name for name in _REASONING if has_content(record.get(name)) and not is_flag(record[name]))
    name = next((name for name in given if str(record[name]).strip().lower() not in EFFORTS), None)
    if not name or data.reasoning == "drop" or not ending or known_role(ending[-1]) != "assistant":
        return ending
    last = read_turn(ending[-1], data, record.where).message
    answer = last["content"]
    if REASONING in last or inline_reasoning(answer) or is_within(record[name], without_whitespace(answer).lower()):
        return ending
    return [*ending[:-1], ending[-1] | {REASONING: record.use(name)}]


def _conversation(
    record: Record, context: list[Fields], ending: list[Fields], data: Data, *, in_pair: bool = False
) -> Conversation:
    """Returns the conversation of a context and an ending.

    Unless flags say otherwise, the ending's answers are trained on.
    """
    where, turns = record.where, [read_turn(turn, data, record.where) for turn in (*context, *ending)]
    name = next((name for name in _SYSTEM if is_filled(record.get(name))), None)
    if name and not (turns and turns[0].message["role"] == "system"):
        turns.insert(0, Turn({"role": "system", "content": text_of(record.use(name), where)}, None))
    first = len(turns) - len(ending)
    _require_flags_can_be_honoured(turns[first:] if in_pair else turns, data, where, in_pair=in_pair)
    answers = [
        place
        for place, (message, train_flag) in enumerate(turns)
        if message["role"] == "assistant" and (place >= first if train_flag is None or in_pair else train_flag)
        if message["content"] or message.keys() & {"tool_calls", REASONING}
    ]
    variables = _variables(record, data)
    tools = _tools(record, variables)
    return Conversation(
        [each.message for each in turns], answers, None if "tools" in metadata_names(data) else tools, variables
    )


def _require_flags_can_be_honoured(turns: list[Turn], data: Data, where: str, *, in_pair: bool) -> None:
    otherwise = "name the field that marks it in data.metadata"
    for message, train_flag in turns:
        if train_flag is False and (in_pair or data.train_on == "all"):
            why = "DPO scores the whole of both answers" if in_pair else "data.train_on=all trains on every token"
            raise Refusal(f"{where}: a turn is marked as not to be trained on, and {why}. To do so, {otherwise}.")
        if train_flag and message["role"] != "assistant" and not in_pair and data.train_on != "all":
            raise Refusal(
                f"{where}: a {message['role']} turn is marked to be trained on, and only answers are. "
                f"Give data.train_on=all, or {otherwise}."
            )


def _variables(record: Record, data: Data) -> dict[str, Any]:
    """Returns the variables that a record gives to the chat template."""
    given = structured(record.use("chat_template_kwargs"))
    if is_filled(given) and not isinstance(given, dict):
        raise Refusal(f"{record.where}: chat_template_kwargs must be an object, and is {given!r:.60}.")
    variables = {str(name): value for name, value in given.items() if value is not None} if is_filled(given) else {}
    documents = structured(record.use("documents"))
    return ({"documents": documents} if has_content(documents) else {}) | variables


def _tools(record: Record, variables: dict[str, Any]) -> list[Any] | None:
    """Returns a record's tools, and removes any from `variables`. OpenAI's older `functions` are wrapped as tools."""
    given = {
        "tools": record.use("tools"),
        "functions": record.use("functions"),
        "variables": variables.pop("tools", None),
    }
    tools = []
    for name, value in given.items():
        for tool in map(structured, list_of(value, "tools", record.where)):
            if not isinstance(tool, dict):
                raise Refusal(f"{record.where}: a tool must be an object with its name, and is {tool!r:.60}.")
            is_bare = name == "functions" and "function" not in tool
            tools.append({"type": "function", "function": tool} if is_bare else tool)
    return tools or None
