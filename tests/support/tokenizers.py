"""A small Hugging Face tokenizer with a chat model's special tokens."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

BEGIN, END, TURN_END, PAD = range(256, 260)


def write_tokenizer(folder, *, reverse=False, adds_bos=True):
    """Writes a tokenizer with a token for each byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet(), reverse=reverse)
    engine = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    engine.pre_tokenizer, engine.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    engine.add_special_tokens(["<begin>", "<end>", "<turn_end>", "<pad>"])
    if adds_bos:
        engine.post_processor = processors.TemplateProcessing("<begin> $A", special_tokens=[("<begin>", BEGIN)])
    folder.mkdir(exist_ok=True)
    engine.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<begin>", "eos_token": "<end>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return engine
