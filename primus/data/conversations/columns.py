"""Makes conversations of a record's turns, and accounts for every other column: it is honoured, or refused."""

from collections.abc import Iterable, Sequence
from typing import Any

from primus.config.schema.training import Data
from primus.data.conversations import forms
from primus.data.conversations.forms import Record, Turns
from primus.data.conversations.messages import REASONING_NAMES, Turn, read_turn
from primus.data.conversations.metadata import MARKS, is_metadata, mark_of, stated_metadata, way_out
from primus.data.conversations.values import (
    REASONING,
    Conversation,
    Example,
    Fields,
    first_of,
    inline_thought,
    is_filled,
    known_role,
    leaves,
    list_of,
    says_something,
    squeezed,
    structured,
    text_of,
)
from primus.data.decoding import quoted_names
from primus.errors import Refusal

OTHER_PROMPTS = ("problem", "text", "caption")
"""Columns that hold a prompt only in a file of prompts."""
_SYSTEM = ("system", "system_prompt", "system_message")
_REASONING = (*REASONING_NAMES, "chain_of_thought", "complex_cot")
_GOLD = ("answer", "answers", "final_answer", "expected_answer", "ground_truth", "gold", "target", "reference")
"""What an answer is checked against."""
_HELD_BACK = (*forms.ANSWERS, *forms.PAIR, *_REASONING, *_GOLD, *MARKS, "solution", "explanation", "rationale")


def chat_example(record: Record, data: Data) -> Example:
    turns = forms.chat_turns(record, data.field)
    (ending,), answer = turns.endings, first_of(record, forms.ANSWERS)
    if answer and answer not in record.used and ending and known_role(ending[-1]) != "assistant" and not data.field:
        turns = Turns(turns.form, ending, [forms.as_turns(record.use(answer), "assistant", record.where)])
    conversation = _conversation(record, turns.context, _with_reasoning_column(record, turns.endings[0], data), data)
    unchosen = (*forms.COLUMNS, *forms.ANSWERS) if data.field else ()
    _account_for_the_rest(record, [conversation], data, (*MARKS, *_GOLD, *unchosen))
    if mark_of(record, data, record.where) is False:
        return Example(record.where, turns.form, (conversation._replace(answers=[]),), is_marked_bad=True)
    return Example(record.where, turns.form, (conversation,))


def pair_example(record: Record, data: Data) -> Example:
    turns = forms.pair_turns(record, data.field)
    sides = [_conversation(record, turns.context, ending, data, is_of_pair=True) for ending in turns.endings]
    if mark_of(record, data, record.where) is False:
        raise Refusal(
            f"{record.where}: the pair is marked false, which may mean that it is void or that its answers are "
            "swapped. Remove it or swap them; or, if the mark means neither, name its column in data.metadata."
        )
    _account_for_the_rest(record, sides, data, (*MARKS, *_GOLD))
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
    _account_for_the_rest(record, [question], data, _HELD_BACK)
    return question


def _with_reasoning_column(record: Record, ending: list[Fields], data: Data) -> list[Fields]:
    """Gives the last answer the record's reasoning. Where it has some of its own, the column can only repeat it."""
    name = next((name for name in _REASONING if says_something(record.get(name))), None)
    if not name or data.reasoning == "drop" or not ending or known_role(ending[-1]) != "assistant":
        return ending
    last = read_turn(ending[-1], data, record.where).message
    if REASONING in last or inline_thought(last["content"]) or _is_within(record[name], squeezed(last["content"])):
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


def _account_for_the_rest(record: Record, sides: Sequence[Conversation], data: Data, known: Iterable[str]) -> None:
    """Refuses a column that is not used, is no metadata, and does not repeat what is used."""
    passed_over = {*record.used, *known, *(_REASONING if data.reasoning == "drop" else ())}
    rest = [name for name, value in record.items() if name not in passed_over and not is_metadata(name, value)]
    if not rest:
        return
    messages = [message for side in sides for message in side.messages]
    said = squeezed("".join(leaf for _, leaf in leaves(messages) if isinstance(leaf, str)))
    asked = [squeezed(each["content"]) for each in messages if each["role"] == "user"][:1]

    def repeats(name: str) -> bool:
        if name == "prompt" and first_of(record, ("instruction", "chosen")):  # Alpaca's has its own wording
            return bool(asked)
        # These two often hold the conversation in the layout of some other template.
        is_laid_out = name in ("prompt", "text") and any(each in squeezed(str(record[name])) for each in asked if each)
        return is_laid_out or _is_within(record[name], said)

    if lost := [name for name in rest if not repeats(name)]:
        raise Refusal(
            f"{record.where}: the model would not see what is in {quoted_names(lost)}. "
            f"Move it into the conversation; {way_out(data, lost)}"
        )


def _is_within(value: Any, said: str) -> bool:
    texts = (leaf for path, leaf in leaves(structured(value)) if path[-1:] not in (("role",), ("from",), ("type",)))
    return all(
        isinstance(text, str) and text.lower() not in ("true", "false") and _occurs(text, said) for text in texts
    )


def _occurs(text: str, said: str) -> bool:
    thought = inline_thought(text)
    return squeezed(text) in said or bool(thought and squeezed(thought.answer) in said)
