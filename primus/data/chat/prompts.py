"""Finds a language model's prompts, renders them through its chat template, and reads its answers."""

from typing import Literal, NamedTuple

from primus.config.schema import RunConfig
from primus.data.chat.pinning import pinned_template
from primus.data.chat.tokenizer import ChatTokenizer
from primus.data.conversations.prompts import as_text, given_prompts
from primus.data.conversations.rendered import ContentLost, TemplateError
from primus.data.conversations.values import Conversation
from primus.data.tokenizer import engine_and_settings, load_tokenizer
from primus.errors import Refusal
from primus.plugins import source_of, task_of

Prompt = str | Conversation
_LONGEST_STOP_TOKENS = 64


class Answer(NamedTuple):
    """A line of `generations.jsonl`."""

    prompt: str
    text: str
    tokens: int
    finish_reason: Literal["stop", "length"]


def prompts_of(config: RunConfig) -> list[Prompt]:
    """Returns the user's prompts, or else those of the data's first conversations that fit in a sample."""
    prompts = given_prompts(config)
    if not prompts and task_of(config).reads_data and (found := source_of(config).prompts(config)):
        prompter = Prompter(config)
        prompts = [each for each in found if len(prompter.encode(each)) <= config.train.seq_len]
    if not prompts:
        raise Refusal('There is no prompt to generate from. Give generate.prompt="...", or a file as generate.prompts.')
    return prompts


def longest_prompt(config: RunConfig) -> int:
    """Returns the number of tokens in the longest prompt."""
    return max(map(len, map(Prompter(config).encode, prompts_of(config))))


class Prompter:
    """An encoder of prompts and decoder of answers. A model without a chat template simply continues its prompt."""

    def __init__(self, config: RunConfig) -> None:
        data, self._system = config.data, config.generate.system
        self._chat = ChatTokenizer(data, text) if (text := pinned_template(config)) else None
        self._engine, settings = engine_and_settings(data)
        self._opening = load_tokenizer(data).opening
        self._stops = self._chat.stops if self._chat else (settings["eos_token"],)
        if self._system and not self._chat:
            raise Refusal(f"generate.system needs a chat template, and {data.tokenizer} has none. Leave it out.")
        if data.template_kwargs and not self._chat:
            raise Refusal(f"data.template_kwargs needs a chat template, and {data.tokenizer} has none. Leave it out.")

    def encode(self, prompt: Prompt) -> list[int]:
        """Returns the ids that the model continues. With a chat template, a text becomes the user's turn."""
        if not self._chat:
            return self._opening + self._engine.encode(as_text(prompt), add_special_tokens=False).ids
        if isinstance(prompt, str):
            prompt = Conversation([{"role": "user", "content": prompt}], [])
        if self._system and prompt.messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self._system}, *prompt.messages]
            prompt = prompt._replace(messages=messages, answers=[place + 1 for place in prompt.answers])
        try:
            text = self._chat.prompt(prompt)
        except ContentLost as error:
            raise Refusal(f"The chat template would lose a part of a prompt: {error}") from None
        except TemplateError as error:
            raise Refusal(f"The chat template does not take the prompt ({error}). Change it.") from None
        return self._engine.encode(text, add_special_tokens=False).ids

    def decode(self, tokens: list[int]) -> str:
        """Returns the text of an answer, without its special tokens and its stop."""
        return self._engine.decode(tokens).removesuffix(self._stop_of(tokens) or "")

    def has_stopped(self, tokens: list[int]) -> bool:
        """Returns whether an answer ends in one of the tokenizer's or the template's stops."""
        return self._stop_of(tokens) is not None

    def answer(self, prompt: Prompt, tokens: list[int]) -> Answer:
        stop = self._stop_of(tokens)
        asked = prompt if isinstance(prompt, str) else prompt.messages[min(prompt.answers, default=0) - 1]["content"]
        return Answer(asked, self.decode(tokens), len(tokens), "stop" if stop else "length")

    def _stop_of(self, tokens: list[int]) -> str | None:
        """Returns the stop with which the tokens end, if any.

        It compares text, since a stop may take several tokens.
        """
        ending = self._engine.decode(tokens[-_LONGEST_STOP_TOKENS:], skip_special_tokens=False)
        return next((stop for stop in self._stops if ending.endswith(stop)), None)
