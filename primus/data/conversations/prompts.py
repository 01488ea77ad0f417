"""Reads the prompts that the user gives to generate from."""

from pathlib import Path

from primus.config.schema import Config
from primus.config.schema.data import Data
from primus.config.schema.launch import listed
from primus.data.conversations import columns, normalise
from primus.data.conversations.examples import records_of
from primus.data.conversations.forms import COLUMNS, are_turns
from primus.data.conversations.values import (
    Conversation,
    first_of,
    lower_keys,
    structured,
)
from primus.data.readers.documents import explaining_damage, open_reading, read_lines
from primus.data.readers.files import PLAIN_FORMATS, format_of
from primus.data.readers.records import read_records
from primus.errors import Refusal


def given_prompts(config: Config) -> list[str | Conversation]:
    """Returns `generate.prompt`, and each line of the file `generate.prompts` or each of its records without its
    answer.
    """
    file = config.generate.prompts
    return [*listed(config.generate.prompt or ()), *(_read_prompts(Path(file), config.data) if file else ())]


def as_text(prompt: str | Conversation) -> str:
    """Returns a prompt as plain text, for a model that has no chat template. It refuses a longer conversation."""
    if not isinstance(prompt, str) and (len(prompt.messages) > 1 or prompt.tools or prompt.variables):
        raise Refusal(
            "generate.prompts has conversations, and the model has no chat template for them. "
            "Give each record a prompt alone, or name a template with data.chat_template."
        )
    return prompt if isinstance(prompt, str) else prompt.messages[0]["content"]


def _read_prompts(file: Path, data: Data) -> list[str | Conversation]:
    names = [*COLUMNS, *columns.OTHER_PROMPTS]
    if format_of(file) in (None, *PLAIN_FORMATS):
        lines = [(f"{file}, line {number}", line) for number, line in enumerate(read_lines(file), 1) if line]
        values = [(where, structured(line)) for where, line in lines]
        if not any(
            are_turns(each) or (isinstance(each, dict) and first_of(lower_keys(each), names)) for _, each in values
        ):
            return [line for _, line in lines]
    else:
        with open_reading(file, None) as reading, explaining_damage(reading):
            values = list(read_records(reading, names))
    named = ((where, {"prompt": value} if isinstance(value, str) else value) for where, value in values)
    return [columns.question_of(normalise.normalised(record, None), data) for record in records_of(named, data, None)]
