"""Tokenising on one worker and on two, and opening a corpus of a trillion tokens: `python -m benchmarks.corpora`."""

import argparse
import json
import os
import random
import shutil
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from benchmarks.against_stock import ROOT, spread

FILES, TOKENS, DOCUMENT_TOKENS = 1000, 10**12, 10**6
_OPEN = """
import sys
from primus import api
from primus.data.base import open_loader
config = api.check(api.compose(sys.argv[1:])).config
loader = open_loader(config, 0)
assert sum(batch.inputs.size for batch in loader.next_step()) == 8 * 8192
"""


def cost(*command: object) -> tuple[float, float]:
    """Runs a command, and returns its seconds and the MB of its largest process."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, command)], cwd=ROOT, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed.")
    return time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e6


def race_workers(scratch: Path, tokenizer: str, megabytes: int, rounds: int) -> None:
    paragraphs, draw = [each for text in topics.values() for each in text.split("\n\n")], random.Random(0)
    (scratch / "text").mkdir()
    for number in range(16):
        with (scratch / f"text/{number}.jsonl").open("w") as file:
            while file.tell() < megabytes * 10**6 / 16:
                print(json.dumps({"text": "\n\n".join(draw.sample(paragraphs, 16))}), file=file)

    def seconds(workers: int) -> float:
        shutil.rmtree(scratch / "cache", ignore_errors=True)
        places = f"data.path={scratch / 'text'}", f"data.cache_dir={scratch / 'cache'}"
        model = "hw=cpu", "model.vocab_size=262144", f"data.tokenizer={tokenizer}"
        return cost("launch.py", "task=preprocess", "data=text", *places, *model, f"data.workers={workers}")[0]

    times = [(seconds(1), seconds(2)) for _ in range(rounds)]
    for workers, own in enumerate(zip(*times, strict=True), 1):
        print(f"{megabytes} MB, data.workers={workers}: seconds {spread(list(own))}")
    print(f"two workers over one: {spread([one / two for one, two in times])}", flush=True)


def write_sparse(prefix: Path, tokens: int) -> None:
    """Writes an index, and a file of zeros that takes no room."""
    numbers = np.arange((documents := tokens // DOCUMENT_TOKENS) + 1, dtype="<i8")
    with prefix.with_suffix(".idx").open("wb") as index:
        index.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 4, documents, documents + 1))
        for table in (np.full(documents, DOCUMENT_TOKENS, "<i4"), 4 * DOCUMENT_TOKENS * numbers[:-1], numbers):
            index.write(table.tobytes())
    with prefix.with_suffix(".bin").open("wb") as stored:
        stored.truncate(4 * tokens)


def open_trillion(scratch: Path, rounds: int) -> None:
    for files in (1, FILES):
        (folder := scratch / f"{files}-files").mkdir()
        for number in range(files):
            write_sparse(folder / f"shard_{number:04}", TOKENS // files)
        line = ["hw=cpu", "data=tokens", f"data.path={folder}", "train.seq_len=8192", "train.tokens=1T"]
        line += ["plan.enforce=false", f"data.cache_dir={scratch}/cache"]
        cost("-c", _OPEN, *line)  # the first start reads the files through
        seconds, megabytes = zip(*(cost("-c", _OPEN, *line) for _ in range(rounds)), strict=True)
        print(f"1T tokens in {files} files: seconds {spread(list(seconds))}, MB {spread(list(megabytes))}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--megabytes", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        open_trillion(Path(scratch), flags.rounds)
        race_workers(Path(scratch), flags.tokenizer, flags.megabytes, flags.rounds)


if __name__ == "__main__":
    main()
