"""What a chat template makes of a conversation: a text, or an error."""

from typing import NamedTuple


class Rendered(NamedTuple):
    """A conversation as the text that is tokenised."""

    text: str
    spans: list[tuple[int, int]]
    """The start and end of each range of characters that is trained on."""


class TemplateError(Exception):
    """The template does not accept a conversation."""


class ContentLost(Exception):
    """The template leaves out a part of a conversation. The message says which part, and what to do about it."""
