"""Has transformers load a tokenizer, and writes it as a definition that the `tokenizers` library can use alone."""

import base64
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

_SAMPLES = (
    "The quick brown fox, 12 times; it's 1234567.89 in ALL, McDonald'S.",
    "  def f(x):\n\t\treturn x**2  # two\r\n\n\n    end ",
    "Grüße, naïve café: 你好，世界 and こんにちは, Привет 🙂!",  # noqa: RUF001
)
"""A tokenizer that is written in Python is converted only if the conversion gives its ids for these."""


def convert_tokenizer(folder: Path, answer: Path, *, trusts_code: bool) -> None:
    """Writes the folder's tokenizer to `answer` as JSON: its definition and special tokens, or the reason it failed."""
    from transformers import AutoTokenizer

    found: dict[str, Any]
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trusts_code)
        engine = getattr(tokenizer, "backend_tokenizer", None) or _equivalent(tokenizer, folder)
        if len(engine.get_vocab(with_added_tokens=False)) <= len(tokenizer.all_special_tokens):
            raise ValueError(f"{type(tokenizer).__name__} finds no vocabulary among the files")
        named = {name: str(token) for name, token in tokenizer.special_tokens_map.items() if name.endswith("_token")}
        found = {"definition": engine.to_str(), "special_tokens": named}
    except Exception as error:  # each class has failures of its own
        said = " ".join(str(error).split())
        found = {"error": said[:300] or type(error).__name__, "needs_trust": "trust_remote_code" in said}
    answer.write_text(json.dumps(found))


def _equivalent(tokenizer: Any, folder: Path) -> Any:
    """Returns a `tokenizers` tokenizer that gives the same ids as this tokenizer, which is written in Python."""
    samples = [*_SAMPLES, *(f"One{token}two {token} three" for token in tokenizer.all_special_tokens[:8])]
    expected = [tokenizer(text, add_special_tokens=False).input_ids for text in samples]
    for engine in _candidates(tokenizer, folder):
        if [engine.encode(text, add_special_tokens=False).ids for text in samples] == expected:
            engine.post_processor = _post_processor(tokenizer, engine)
            return engine
    raise ValueError(f"{type(tokenizer).__name__} is written in Python, and no conversion of it gives the same ids")


def _candidates(tokenizer: Any, folder: Path) -> Iterator[Any]:
    from transformers import TokenizersBackend

    for value in vars(tokenizer).values():
        if type(value).__module__.startswith("tiktoken"):
            yield _from_tiktoken(value, folder / "ranks")
    with suppress(Exception):  # it reads a sentencepiece model, or a definition that lies beside the code
        yield TokenizersBackend.from_pretrained(folder).backend_tokenizer


def _from_tiktoken(encoding: Any, scratch: Path) -> Any:
    from transformers.convert_slow_tokenizer import TikTokenConverter

    ranks, special = encoding._mergeable_ranks, {number: text for text, number in encoding._special_tokens.items()}
    scratch.write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(piece), rank) for piece, rank in ranks.items()))
    extra = [special.get(number, f"<|reserved_token_{number}|>") for number in range(len(ranks), encoding.n_vocab)]
    return TikTokenConverter(str(scratch), pattern=encoding._pat_str, extra_special_tokens=extra).converted()


def _post_processor(tokenizer: Any, engine: Any) -> Any:
    """Returns a post-processor that puts the same tokens before a text as the tokenizer does, or None for none."""
    from tokenizers.processors import TemplateProcessing

    whole, plain = (tokenizer("One", add_special_tokens=adds).input_ids for adds in (True, False))
    prefix = whole[: whole.index(plain[0])]
    opening = [{"id": "opening", "ids": prefix, "tokens": list(map(engine.id_to_token, prefix))}]
    return TemplateProcessing("opening $A", special_tokens=opening) if prefix else None
