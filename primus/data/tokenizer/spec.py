"""A tokenizer's spec: all that decides its ids, in a form that can be stored."""

import hashlib
import itertools
import json
from dataclasses import dataclass
from typing import Any

from primus.data.tokenizer.files import DEFINITION, SETTINGS, SPECIAL_TOKENS, Files, content_of, fields_of
from primus.errors import Refusal

END_OF_TEXT = "<|endoftext|>"
USUAL_END_TOKENS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
_WITHOUT_EFFECT_ON_IDS = ("trim_offsets", "special")


@dataclass(frozen=True)
class TokenizerSpec:
    """A tokenizer as it was read from its files."""

    definition: str
    """The JSON that `tokenizers.Tokenizer.from_str` takes."""
    settings: dict[str, Any]
    """The fields of `tokenizer_config.json`, with each special token as text. `eos_token` is always among them."""
    prefix: list[int]
    """The ids that the tokenizer puts before every text."""
    splits_special_tokens: bool = False
    """Whether a special token that occurs in a document's text is encoded as ordinary text."""

    def engine(self) -> Any:
        return engine_of(self.definition)

    @property
    def markers(self) -> tuple[object, ...]:
        """Returns all that decides a document's ids, besides the definition."""
        return self.settings["eos_token"], self.prefix, self.splits_special_tokens

    def digest(self) -> str:
        """Returns a hash of what decides the ids. It does not depend on how the definition's JSON is formatted."""
        parts = json.loads(self.engine().to_str())
        deciding = [_without_idle_fields(parts[name]) for name in ("added_tokens", "normalizer", "pre_tokenizer")]
        model = {name: value for name, value in parts["model"].items() if value}
        return hashlib.sha256(json.dumps([deciding, model, self.markers], sort_keys=True).encode()).hexdigest()

    def encodes_as(self, other: "TokenizerSpec") -> bool:
        """Returns whether both specs give every text the same ids."""
        return self.markers == other.markers and (
            self.definition == other.definition or self.digest() == other.digest()
        )


def engine_of(definition: str) -> Any:
    import tokenizers

    engine = tokenizers.Tokenizer.from_buffer(definition.encode())
    # Some definitions come with these switched on, and would cut or pad every document.
    engine.no_truncation()
    engine.no_padding()
    return engine


def load_definition(name: str, files: Files) -> tuple[str, Any]:
    """Returns the text of `tokenizer.json`, and the engine that it defines."""
    try:
        return (definition := content_of(files[DEFINITION]).decode()), engine_of(definition)
    except ValueError as error:
        raise cannot_load(name, error) from None


def cannot_load(name: str, cause: object) -> Refusal:
    return Refusal(f"data.tokenizer={name} cannot be loaded ({cause}). Save or download its files again.")


def with_tokens_as_text(name: str, engine: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings with each special token as text, and an end token that the vocabulary has."""
    try:
        as_objects = [key for key, value in settings.items() if key.endswith("_token") and isinstance(value, dict)]
        settings = settings | {key: settings[key]["content"] for key in as_objects}
        ends = [settings.get("eos_token"), *USUAL_END_TOKENS]
        end = next((end for end in ends if end and engine.token_to_id(end) is not None), None)
        engine.token_to_id(settings.get("bos_token") or "")
    except (TypeError, KeyError) as error:
        raise cannot_load(name, f"{SETTINGS} has a special token that is not text: {error}") from None
    if not end:
        raise Refusal(
            f"data.tokenizer={name} has no end-of-text token to put between documents. "
            f"Name one of its tokens as eos_token in its {SETTINGS}."
        )
    return settings | {"eos_token": end}


def new_spec(name: str, definition: str, engine: Any, settings: dict[str, Any]) -> TokenizerSpec:
    """Returns the spec of a definition that transformers has settled, in which only the post-processor adds tokens."""
    settings = with_tokens_as_text(name, engine, settings)
    encoded = engine.encode(settings["eos_token"])
    added = sum(1 for _ in itertools.takewhile(lambda sequence: sequence is None, encoded.sequence_ids))
    return TokenizerSpec(definition, settings, encoded.ids[:added], settings.get("split_special_tokens") is True)


def plain_spec(name: str, files: Files) -> TokenizerSpec:
    """Returns the spec of `tokenizer.json` alone, whatever the tokenizer's class would make of it.

    Runs of reader versions 1 and 2 use this spec, and every tokenizer's fingerprint depends on it, so it must not
    change.
    """
    if DEFINITION not in files:
        raise Refusal(f"data.tokenizer={name} has no {DEFINITION}, which this run began with. Put it back.")
    definition, engine = load_definition(name, files)
    settings = with_tokens_as_text(name, engine, fields_of(files.get(SPECIAL_TOKENS)) | fields_of(files.get(SETTINGS)))
    bos_id, setting = engine.token_to_id(settings.get("bos_token") or ""), settings.get("add_bos_token")
    adds_bos = setting if isinstance(setting, bool) else engine.encode("").ids[:1] == [bos_id]
    return TokenizerSpec(definition, settings, [bos_id] if adds_bos and bos_id is not None else [])


def plain_fingerprint(files: Files) -> str:
    """Returns a hash of the files that `plain_spec` reads. Cache keys hold it, so it must not change."""
    contents = (content_of(files[file]) for file in (DEFINITION, SETTINGS, SPECIAL_TOKENS) if file in files)
    return hashlib.sha256(b"\0".join(contents)).hexdigest()


def byte_spec() -> TokenizerSpec:
    """Returns the built-in tokenizer, as a byte-level BPE with no merges."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    # Byte-level vocabularies write a printable byte as itself, and the others in order from U+0100.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (letter for letter in alphabet if ord(letter) > 255)
    vocabulary = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    engine = Tokenizer(models.BPE(vocabulary, merges=[]))
    engine.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    engine.decoder = decoders.ByteLevel()
    engine.add_special_tokens([END_OF_TEXT])
    return TokenizerSpec(engine.to_str(), {"eos_token": END_OF_TEXT, "split_special_tokens": True}, [], True)


def _without_idle_fields(part: Any) -> Any:
    if isinstance(part, dict):
        return {name: _without_idle_fields(value) for name, value in part.items() if name not in _WITHOUT_EFFECT_ON_IDS}
    return list(map(_without_idle_fields, part)) if isinstance(part, list) else part
