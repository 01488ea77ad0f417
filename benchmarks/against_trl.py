"""Primus and TRL's `SFTTrainer` on the same chats, in alternating runs: `python -m benchmarks.against_trl`."""

import argparse
import json
import random
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.against_stock import launch, run_program, spread
from primus.hardware.detect import local_gpus
from primus.io.files import records
from primus.plan.contenders import FILL
from primus.plan.memory import GPU_RUNTIME_GIB

WARMUP_STEPS = 3
_SPECIAL = ("<pad>", "<|im_start|>", "<|im_end|>", "user", "assistant")
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }} {% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant {% endif %}"
)
_LONGEST = 1024
"""The longest chat. It is TRL's own limit, so that neither side loses a token."""
_PACKED = {"packing": True, "torch_compile": True}


@dataclass(frozen=True)
class Race:
    llama: tuple[int, ...]
    """The model's width, layers, heads, key-value heads, feed-forward width and vocabulary."""
    conversations: int
    lora_rank: int
    primus: dict[str, Any]
    trl: dict[str, dict[str, Any]]
    """TRL's options for each way to run it. Primus may take as much memory as the first way does."""


ON_A_CPU = {
    name: Race(
        (384, 4, 6, 2, 1024, 8192),
        96,
        rank,
        {"train.seq_len": 1024, "train.grad_accum": 3, "train.compile": "true"},
        {"defaults": {}, "packed and compiled": _PACKED | {"per_device_train_batch_size": 3}},
    )
    for name, rank in (("chats", 0), ("chats-lora", 16))
}
ON_A_GPU = {
    "chats-8b-lora": Race(
        (4096, 32, 32, 8, 14336, 128256),
        320,
        16,
        {"train.seq_len": 4096, "train.local_batch_size": 1, "recipe": "none"},
        {
            "Liger": {"use_liger_kernel": True},
            "Liger, packed": {"use_liger_kernel": True, "packing": True, "per_device_train_batch_size": 4},
        },
    )
}
TINY = {"tiny": Race((32, 1, 2, 1, 64, 256), 40, 4, {"train.seq_len": 1024}, {"defaults": {}})}
"""A race that only shows whether the benchmark works. Its figures mean nothing."""
RACES = ON_A_CPU | ON_A_GPU | TINY


def write_model(race: Race, folder: Path) -> None:
    """Writes a Llama with random weights, and a tokenizer with a token for each word."""
    import torch
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    names = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "intermediate_size")
    sizes = dict(zip((*names, "vocab_size"), race.llama, strict=True))
    config = transformers.LlamaConfig(**sizes, max_position_embeddings=8192, bos_token_id=None, eos_token_id=2)
    with torch.device("cuda" if local_gpus() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    words = [*_SPECIAL, *(f"w{number}" for number in range(len(_SPECIAL), race.llama[-1]))]
    engine = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<pad>"))
    engine.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    engine.add_special_tokens(list(_SPECIAL[:3]))
    tokens = {"pad_token": "<pad>", "eos_token": "<|im_end|>", "chat_template": _TEMPLATE}
    transformers.PreTrainedTokenizerFast(tokenizer_object=engine, **tokens).save_pretrained(folder)


def write_chats(race: Race, file: Path) -> None:
    """Writes chats of one to three exchanges.

    Lengths are log-normal, with medians of 35 tokens asked and 100 answered.
    """
    draw, lines = random.Random(0), list[str]()
    while len(lines) < race.conversations:
        turns = [("user", 35), ("assistant", 100)] * draw.choice((1, 1, 2, 3))
        lengths = [1 + int(median * draw.lognormvariate(0, 0.8)) for _, median in turns]
        if sum(lengths) + 3 * len(turns) <= _LONGEST:
            texts = (" ".join(f"w{draw.randrange(len(_SPECIAL), race.llama[-1])}" for _ in range(n)) for n in lengths)
            messages = [{"role": role, "content": text} for (role, _), text in zip(turns, texts, strict=True)]
            lines.append(json.dumps({"messages": messages}) + "\n")
    file.write_text("".join(lines))


def run_primus(race: Race, scratch: Path, memory_gib: float, overrides: dict[str, str]) -> tuple[float, float]:
    """Returns Primus's trained tokens per second, and its peak memory in GiB."""
    settings = {"model": scratch / "model", "data": "chat", "data.path": scratch / "chats.jsonl", "gpus_per_node": 1}
    settings |= {"data.cache_dir": scratch / "cache", "lora.rank": race.lora_rank, "checkpoint.every": 0}
    capacity = (memory_gib + (GPU_RUNTIME_GIB if local_gpus() else 0)) / FILL
    within = {"hw.memory_gib": capacity, "train.activation_checkpoint": "auto", "plan.enforce": "false"}
    with tempfile.TemporaryDirectory() as folder:
        result = launch(settings | within | race.primus | overrides, Path(folder, "run"))
        return _speed(list(records(Path(folder, "run", "metrics.jsonl")))), result["peak_memory_gib"]


def run_trl(race: Race, scratch: Path, options: dict[str, Any]) -> tuple[float, float]:
    result = run_program("stock_trl", str(scratch), str(race.lora_rank), json.dumps(options))
    return _speed(result["steps"]), result["peak_memory_gib"]


def _speed(steps: list[dict[str, Any]]) -> float:
    timed = steps[WARMUP_STEPS:]
    return sum(each["trained_tokens"] for each in timed) / sum(each["step_seconds"] for each in timed)


def compare(name: str, rounds: int, overrides: dict[str, str]) -> None:
    race = RACES[name]
    runs: dict[str, list[tuple[float, float]]] = {label: [] for label in (*race.trl, "Primus")}
    with tempfile.TemporaryDirectory() as folder:
        run_program("against_trl", "--write", name, folder)  # in a process that then frees the GPU
        for number in range(rounds):
            for label in list(runs)[:: -1 if number % 2 else 1]:
                if label == "Primus":
                    runs[label].append(run_primus(race, Path(folder), next(iter(runs.values()))[0][1], overrides))
                else:
                    runs[label].append(run_trl(race, Path(folder), race.trl[label]))
                print(f"{name}, round {number + 1}, {label}: {runs[label][-1][0]:,.0f} trained tokens/s", flush=True)
    for label in race.trl:
        for place, figure in enumerate(("trained_tokens_per_second", "peak_memory_gib")):
            ours, theirs = ([run[place] for run in runs[side]] for side in ("Primus", label))
            ratios = [mine / other for mine, other in zip(ours, theirs, strict=True)]
            print(f"{name} {figure}: Primus {spread(ours)}  TRL, {label} {spread(theirs)}  ratio {spread(ratios)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="runs of each side")
    parser.add_argument("--races", nargs="*", choices=RACES)
    parser.add_argument("--write", nargs=2, metavar=("RACE", "FOLDER"), help="only write a race's model and chats")
    parser.add_argument("overrides", nargs="*", help="for Primus, such as backend=transformers")
    flags = parser.parse_args()
    if flags.write:
        write_model(RACES[flags.write[0]], Path(flags.write[1], "model"))
        write_chats(RACES[flags.write[0]], Path(flags.write[1], "chats.jsonl"))
        print(json.dumps({"folder": flags.write[1]}))
        return
    for name in flags.races or (ON_A_GPU if local_gpus() else ON_A_CPU):
        compare(name, flags.rounds, dict(each.split("=", 1) for each in flags.overrides))


if __name__ == "__main__":
    main()
