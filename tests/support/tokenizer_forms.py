"""Tokenizers in each form that transformers reads. Each function writes one into an empty folder."""

import base64
import json

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

ALPHABET = sorted(pre_tokenizers.ByteLevel.alphabet())
PIECES = {"t i": "ti", "d e": "de", "ti de": "tide", "1 2": "12", "Ġ tide": "Ġtide"}
VOCABULARY = {each: number for number, each in enumerate([*ALPHABET, *PIECES.values(), "<|endoftext|>"])}
GENERIC = {"tokenizer_class": "PreTrainedTokenizerFast"}
IN_PYTHON = """
import tiktoken
from tiktoken.load import load_tiktoken_bpe
from transformers import PreTrainedTokenizer

from .pattern import PATTERN


class Own(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "tiktoken.model"}

    def __init__(self, vocab_file, **settings):
        self.ranks = load_tiktoken_bpe(vocab_file)
        special = {"<s>": len(self.ranks), "</s>": len(self.ranks) + 2}
        self.model = tiktoken.Encoding("own", pat_str=PATTERN, mergeable_ranks=self.ranks, special_tokens=special)
        self.vocabulary = {str(number): number for number in self.ranks.values()} | special
        super().__init__(**settings)

    vocab_size = property(lambda self: self.model.n_vocab)

    def get_vocab(self):
        return dict(self.vocabulary)

    def _tokenize(self, text):
        return list(map(str, self.model.encode(text)))

    def _convert_token_to_id(self, token):
        return self.vocabulary[token]

    def build_inputs_with_special_tokens(self, ids, _=None):
        return [self.bos_token_id, *ids]
"""


def write_json(folder, **files):
    for name, fields in files.items():
        (folder / f"{name}.json").write_text(json.dumps(fields))


def definition(folder, *, opening=(), **settings):
    engine = Tokenizer(models.BPE(VOCABULARY, [tuple(each.split()) for each in PIECES]))
    engine.pre_tokenizer, engine.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    engine.add_special_tokens(["<|endoftext|>", "<s>", "</s>"])
    if opening:
        named = [(each, engine.token_to_id(each)) for each in opening]
        engine.post_processor = processors.TemplateProcessing([*opening, "$A"], special_tokens=named)
    engine.save(str(folder / "tokenizer.json"))
    write_json(folder, tokenizer_config={"eos_token": "<|endoftext|>", "bos_token": "<s>"} | settings)
    return engine


def as_it_is(folder):
    definition(folder, opening=["<s>"], **GENERIC)
    write_json(folder, config={"model_type": "gemma2"})


def opened_by_two_tokens(folder):
    definition(folder, opening=["</s>", "<s>"], bos_token=None, **GENERIC)


def with_a_bos_that_only_its_settings_ask_for(folder):
    definition(folder, add_bos_token=True, **GENERIC)


def that_splits_special_tokens(folder):
    definition(folder, split_special_tokens=True, **GENERIC)


def with_tokens_only_in_its_settings(folder):
    added = {str(264 + at): {"content": each, "normalized": False} for at, each in enumerate(["<think>", "</think>"])}
    definition(folder, added_tokens_decoder=added, **GENERIC)


def with_a_token_that_its_settings_let_take_spaces(folder):
    end = {"content": "</s>", "lstrip": True, "normalized": False, "special": True}
    definition(folder, added_tokens_decoder={"263": end}, **GENERIC)


def with_tokens_in_files_of_the_older_form(folder):
    definition(folder, **GENERIC)
    special = {"eos_token": "</s>", "additional_special_tokens": ["</think>"]}
    write_json(folder, added_tokens={"<think>": 264}, special_tokens_map=special)


def that_its_class_rebuilds(folder):
    definition(folder, tokenizer_class="Qwen2Tokenizer")


def that_its_model_type_rebuilds(folder):
    definition(folder, **GENERIC)
    write_json(folder, config={"model_type": "qwen2"})


def with_no_class_but_its_models(folder):
    engine = definition(folder)
    engine.normalizer = normalizers.Lowercase()
    engine.save(str(folder / "tokenizer.json"))
    write_json(folder, config={"model_type": "gpt2"})


def vocabulary_and_merges(folder):
    write_json(folder, vocab=VOCABULARY, tokenizer_config={"tokenizer_class": "GPT2Tokenizer"})
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *PIECES, ""]))


def sentencepiece(folder):
    from sentencepiece import SentencePieceTrainer

    lines = ["the tide turns at 12, and the boats are back", "a tide that is high at noon is low at dusk"] * 9
    options = {"vocab_size": 300, "model_type": "bpe", "byte_fallback": True, "minloglevel": 2, "num_threads": 1}
    with (folder / "tokenizer.model").open("wb") as file:
        SentencePieceTrainer.train(sentence_iterator=iter(lines), model_writer=file, **options)
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    write_json(folder, tokenizer_config=settings, added_tokens={"<think>": 300})


def tiktoken(folder, name="tokenizer.model"):
    pieces = [*(bytes([each]) for each in range(256)), b"ti", b"de", b"tide", b"12", b"123", b" tide"]
    (folder / name).write_text("".join(f"{base64.b64encode(each).decode()} {at}\n" for at, each in enumerate(pieces)))
    write_json(folder, tokenizer_config=GENERIC | {"eos_token": "</s>"})


def tiktoken_with_code_of_its_own(folder):
    tiktoken(folder, "tiktoken.model")
    (folder / "own.py").write_text(IN_PYTHON)
    (folder / "pattern.py").write_text(r'PATTERN = r"\p{L}+|\p{N}{1,2}|[^\p{L}\p{N}]"')
    added = {"262": {"content": "<s>", "special": True}, "264": {"content": "</s>", "special": True}}
    settings = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    settings |= {"bos_token": "<s>", "eos_token": "</s>", "added_tokens_decoder": added}
    write_json(folder, tokenizer_config=settings)
