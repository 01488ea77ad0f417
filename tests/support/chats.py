"""Chat templates in the styles of the main families, tiny chat models, and conversations of mixed length."""

import functools
import importlib.util
import itertools
import json
import random
import re
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

# Each has `[[` and `]]` around what is trained on. They are dropped, or become the markers of transformers.
_CALLS = "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}"
_STYLES = {
    "chatml": (
        "{% if messages[0].role != 'system' %}<|im_start|>system\nBe brief.<|im_end|>\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
        "[[{{ m.content }}"
        + _CALLS
        + "<|im_end|>]]{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    ),
    "llama3": (
        "{{ bos_token }}{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n"
        "{% if m.tool_calls %}[[" + _CALLS + "<|eom_id|>]]{% elif m.role == 'assistant' %}"
        "[[{{ m.content | trim }}<|eot_id|>]]{% elif m.role == 'tool' %}{{ m.content | tojson }}<|eot_id|>"
        "{% else %}{{ m.content | trim }}<|eot_id|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
    ),
    # The system turn moves into the last question, and there is no header to prompt with.
    "mistral": (
        "{{ bos_token }}{% set last = messages | selectattr('role', 'eq', 'user') | list | last %}"
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'assistant' %}"
        "[[ {{ m.content | trim }}" + _CALLS + "{{ eos_token }}]]{% else %}[INST] "
        "{% if m is sameas last and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}"
        "{{ m.content }}[/INST]{% endif %}{% endfor %}"
    ),
    # The stop token is not the tokenizer's end of text, and roles must alternate.
    "gemma": (
        "{{ bos_token }}{% set system = messages[0].content + '\n\n' if messages[0].role == 'system' else '' %}"
        "{% for m in messages if m.role != 'system' %}{% if (m.role == 'assistant') == (loop.index0 is even) %}"
        "{{ raise_exception('Roles must alternate') }}{% endif %}{% if m.role == 'assistant' %}"
        "<start_of_turn>model\n[[{{ m.content | trim }}" + _CALLS + "<end_of_turn>]]{% else %}<start_of_turn>user\n"
        "{{ system if loop.first }}{{ m.content | trim }}<end_of_turn>{% endif %}{{ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
    ),
    # Answers before the last question lose their reasoning, and the last answer gains an empty one.
    "qwen3": (
        "{% set ns = namespace(asked=0) %}{% for m in messages %}{% if m.role == 'user' %}"
        "{% set ns.asked = loop.index0 %}{% endif %}{% endfor %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
        "{% set parts = m.content.split('</think>') %}{% set thought = parts[0].replace('<think>', '') if parts[1:] %}"
        "[[{% if loop.index0 > ns.asked and (loop.last or thought) %}<think>\n{{ thought | trim }}\n</think>\n\n"
        "{% endif %}{{ parts[-1].lstrip('\n') }}"
        + _CALLS
        + "<|im_end|>]]{% else %}{{ m.content }}<|im_end|>{% endif %}"
        "{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    ),
}
STOPS = {"chatml": "<|im_end|>", "llama3": "<|eot_id|>", "mistral": "<end>", "gemma": "<end_of_turn>"}
STOPS["qwen3"] = STOPS["chatml"]
SPECIAL = [
    *("<begin>", "<end>", "<pad>", "<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>"),
    *("<|eot_id|>", "<|eom_id|>", "[INST]", "[/INST]", "<start_of_turn>", "<end_of_turn>"),
]


def template(style, *, with_markers=False):
    opening, closing = ("{% generation %}", "{% endgeneration %}") if with_markers else ("", "")
    return _STYLES[style].replace("[[", opening).replace("]]", closing)


def write_chat_tokenizer(folder, style="chatml"):
    """Makes a token for each byte, and one for a space with an `a`, which spans the start of some answers."""
    vocabulary = {letter: number for number, letter in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġa"])}
    engine = Tokenizer(models.BPE(vocabulary, [("Ġ", "a")]))
    engine.pre_tokenizer, engine.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    engine.add_special_tokens(SPECIAL)
    folder.mkdir(exist_ok=True)
    engine.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<begin>", "eos_token": "<end>", "pad_token": "<pad>"}
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": style and template(style)}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def write_chat_model(folder, kind, style="chatml", **fields):
    from tests.support.tiny_models import write_model

    return write_chat_tokenizer(write_model(folder, kind, **{"bos_token_id": 257, "eos_token_id": 258} | fields), style)


def write_chats(path, count, *, pairs=False, seed=0):
    draw = random.Random(seed)

    def turn(role, longest):
        return {"role": role, "content": "".join(draw.choices("abcde fg", k=draw.randint(1, longest))).strip() or "a"}

    def record():
        if pairs:
            return {"prompt": [turn("user", 8)], "chosen": [turn("assistant", 12)], "rejected": [turn("assistant", 12)]}
        return {"messages": [turn(role, 14) for role in ("user", "assistant") * draw.choice((1, 1, 2))]}

    return write_lines(path, [record() for _ in range(count)])


def write_lines(path, records):
    path.write_text("".join(json.dumps(each) + "\n" for each in records))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def marked_by_transformers(tokenizer, style, messages, **options):
    """Returns the ids up to the last trained one, and which are trained according to the template's markers."""
    options |= {"chat_template": template(style, with_markers=True), "return_assistant_tokens_mask": True}
    found = tokenizer.apply_chat_template(messages, return_dict=True, **options)
    end = len(found["assistant_masks"]) - found["assistant_masks"][::-1].index(1)
    return found["input_ids"][:end], found["assistant_masks"][:end]


@functools.cache
def published_templates():
    """Returns every chat template that TRL ships, by its name."""
    folder = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
    return {file.stem: file.read_text() for file in sorted(folder.glob("*.jinja"))}


def write_tokenizer_for(folder, text, eos="<end>", *, as_its_own=True):
    """Makes a tokenizer of bytes, with each special token that occurs in a template."""
    spelt = re.findall(r"<\|[\w.]+\|?>|<\w+\|>|<\uff5c[^<>\s]+\uff5c>|<(?:start|end)_of_\w+>|</s>", text)
    engine = Tokenizer.from_file(str(write_chat_tokenizer(folder, None) / "tokenizer.json"))
    engine.add_special_tokens([eos, *spelt])
    engine.save(str(folder / "tokenizer.json"))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings |= {"eos_token": eos, "chat_template": text if as_its_own else None}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def user(text, **fields):
    return {"role": "user", "content": text} | fields


def bot(text, **fields):
    return {"role": "assistant", "content": text} | fields


def texts_of(folder, record, *, train_on="assistant", **settings):
    """Returns each text that a record becomes under the folder's tokenizer, with the trained parts in [[brackets]]."""
    from primus.config.schema.data import Data
    from primus.data.chat.encoding import Encoder, Tally
    from primus.data.chat.template import template_text
    from primus.data.versions import rules_of

    pairs = train_on == "completion"
    data = Data(tokenizer=str(folder), train_on="assistant" if pairs else train_on, **settings)
    examples = rules_of(data).examples_of([("here", record)], data, pairs=pairs)
    engine, texts = Tokenizer.from_file(str(folder / "tokenizer.json")), []
    for tokens, _ in Encoder(data, template_text(data), train_on).encode(examples, Tally()):
        runs = itertools.groupby(tokens.tolist(), lambda token: token >= 2**31)
        decoded = ((engine.decode([token % 2**31 for token in run], False), trained) for trained, run in runs)
        texts.append("".join(f"[[{text}]]" if trained else text for text, trained in decoded))
    return texts


def trained_in(texts):
    return [each for text in texts for each in re.findall(r"\[\[(.*?)\]\]", text, re.DOTALL)]


def unbracketed(text):
    return text.replace("[[", "").replace("]]", "")
