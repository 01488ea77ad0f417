"""Tokenizers give the ids that Hugging Face's libraries give, however a text is cut into pieces."""

import json
import random

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from primus.config.schema.data import Data
from primus.data.readers import documents
from primus.data.tokenizer import load_tokenizer
from primus.errors import Refusal
from tests.support.tokenizers import write_tokenizer

REAL = ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"]


def prose(length):
    parts = ["the", "cat's", "naïve", "2024", "sat.", "文字", "\n", "\n\n", "  ", "(on)", "it\nwas"]
    return " ".join(["Once", *random.Random(0).choices(parts, k=length), "ended."])


def test_documents_open_with_bos_unless_it_is_also_eos(write, tokens_of, word_tokenizer):
    file = write("a.json", '["w1 w2 w3 w4", "w5"]')
    both = word_tokenizer(9, bos_token={"content": "<s>"}, eos_token="</s>", add_bos_token=True)
    assert tokens_of(file, tokenizer=both) == [9, 1, 2, 3, 4, 10, 9, 5, 10]
    same = word_tokenizer(9, bos_token="<s>", eos_token="<s>")
    assert tokens_of(file, tokenizer=same) == [1, 2, 3, 4, 9, 5, 9]


@pytest.mark.parametrize(
    ("adds_bos", "version", "expected"),
    [
        (True, 2, "<begin>a<end><begin>b<end><begin>c<end>\n<begin>d<end>"),
        (False, 2, "a<end><begin>b<end>c<end>\nd<end>"),
        (False, 1, "<begin>a<end><begin><begin>b<end><end><begin>c<end>\n<end><begin>d<end>"),
    ],
)
def test_a_document_gets_the_markers_that_it_lacks_and_its_tokenizer_would_add(
    adds_bos, version, expected, write, tokens_of, tmp_path
):
    engine = write_tokenizer(tmp_path / "chat", adds_bos=adds_bos)
    file = write("a.json", json.dumps(["a", "<begin>b<end>", "c<end>\n", "d"]))
    tokens_of(file, tokenizer=str(tmp_path / "chat"), reader_version=1)  # its cache must not be taken for the other's
    tokens = tokens_of(file, tokenizer=str(tmp_path / "chat"), reader_version=version)
    assert engine.decode(tokens, skip_special_tokens=False) == expected


def test_a_tokenizer_with_no_end_token_is_refused(tmp_path):
    tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a")).save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(Refusal, match="no end-of-text token"):
        load_tokenizer(Data(tokenizer=str(tmp_path)))


@given(st.text("ab \n", min_size=1), st.integers(1, 9))
def test_pieces_keep_all_the_text_and_ignore_how_it_was_read(text, size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(documents, "PIECE_CHARS", 5)
        pieces = list(documents.cut(text[start : start + size] for start in range(0, len(text), size)))
        assert pieces == list(documents.cut([text]))
    assert "".join(piece.text for piece in pieces) == text
    assert all(0 < len(piece.text) <= 5 for piece in pieces)


def test_a_tokenizer_that_prefixes_a_space_gives_a_long_file_the_ids_of_its_whole_text(
    write, tokens_of, tmp_path, monkeypatch
):
    text, engine = prose(3000), tokenizers.Tokenizer(tokenizers.models.BPE())
    engine.normalizer = tokenizers.normalizers.Prepend(" ")
    engine.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=["</s>"], show_progress=False)
    engine.train_from_iterator([text], trainer)
    engine.save(str(tmp_path / "tokenizer.json"))
    monkeypatch.setattr(documents, "PIECE_CHARS", 200)
    assert tokens_of(write("a.txt", text), tokenizer=str(tmp_path)) == [*engine.encode(text).ids, 0]


@pytest.mark.network
@pytest.mark.parametrize(("name", "size", "eos_id"), [(REAL[0], 49_152, 0), (REAL[1], 50_257, 50_256)])
@pytest.mark.usefixtures("converting_here")
def test_a_real_tokenizer_gives_a_long_file_the_ids_of_its_whole_text(
    name, size, eos_id, write, tokens_of, monkeypatch
):
    monkeypatch.setattr(documents, "PIECE_CHARS", 200)
    text = prose(20_000)
    whole = AutoTokenizer.from_pretrained(name)(text).input_ids
    assert load_tokenizer(Data(tokenizer=name)).size == size
    assert tokens_of(write("a.txt", text.replace("\n", "\r\n")), tokenizer=name) == [*whole, eos_id]
