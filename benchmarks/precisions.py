"""What each narrow precision costs in loss, for a real model on real text: `python -m benchmarks.precisions`.

SmolLM2 goes on training on Python's language reference, which every Python has. A CPU emulates the narrow formats.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

from benchmarks.against_stock import launch
from primus import api

_LORA = {"lora.rank": 16, "optimizer.lr": 1e-3}
RUNS: dict[str, dict[str, Any]] = {
    "bf16": {"precision": "bf16"},
    "fp8_delayed": {"precision": "fp8_delayed"},
    "fp8_delayed-output": {"precision": "fp8_delayed", "precision.output": "true"},
    "mxfp4": {"precision": "mxfp4"},
    "lora-bf16": {"precision": "bf16", **_LORA},
    "lora-fp8": {"precision": "fp8", **_LORA},
}
_SHARED = {
    "model": "HuggingFaceTB/SmolLM2-135M",
    "data": "text",
    "data.holdout": 0.1,
    "gpus_per_node": 1,
    "train.seq_len": 128,
    "train.local_batch_size": 1,
    "optimizer.lr": 5e-5,
    "eval.samples": 32,
}
_ONLY_SCORING = {"precision": "bf16", "train.steps": 1, "eval.every": 1, "optimizer.lr": 1e-30, "checkpoint.every": 0}
"""A step too small to move a weight, and then an evaluation. `task=eval` would score all of the text."""


class Losses(NamedTuple):
    training: float
    """The mean over the last quarter of the steps."""
    held_out: float
    """The loss after the last step, in the run's own precision."""
    in_bf16: float
    """The held-out loss of the same weights in BF16, as an export would compute it."""


def write_text(file: Path) -> None:
    """Writes the reference as documents of eight paragraphs. Its topics overlap, so each paragraph is taken once."""
    paragraphs = list(dict.fromkeys(each for name in sorted(topics) for each in topics[name].split("\n\n")))
    documents = ("\n\n".join(paragraphs[start : start + 8]) for start in range(0, len(paragraphs), 8))
    file.write_text("".join(json.dumps({"text": each}) + "\n" for each in documents))


def losses_of(settings: dict[str, Any], folder: Path) -> Losses:
    lines = _metrics(settings | {"checkpoint.every": settings["train.steps"]}, folder)
    training, held_out = [line["loss"] for line in lines], lines[-1]["eval_loss"]
    in_bf16 = held_out
    if settings["precision"] != "bf16":
        scoring = settings | _ONLY_SCORING | {"precision.output": "false", "checkpoint.init_from": folder}
        in_bf16 = _metrics(scoring, folder.with_name(f"{folder.name}-in-bf16"))[-1]["eval_loss"]
    return Losses(statistics.mean(training[len(training) * 3 // 4 :]), held_out, in_bf16)


def _metrics(settings: dict[str, Any], folder: Path) -> list[dict[str, Any]]:
    """Returns a run's metrics. It trains first, unless `folder` holds the finished run already."""
    if not (folder.exists() and api.open_run(folder).result().status == "completed"):
        launch(settings, folder)
    return list(api.open_run(folder).metrics())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keeps the runs there, and reuses finished ones")
    parser.add_argument("overrides", nargs="*", help="for every run, such as train.seq_len=2048")
    flags = parser.parse_args()
    overrides = dict(each.split("=", 1) for each in flags.overrides)
    with tempfile.TemporaryDirectory() as scratch:
        (folder := flags.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        write_text(text := folder / "reference.jsonl")
        shared = _SHARED | {"data.path": text, "train.steps": flags.steps, "eval.every": flags.steps}
        print("| Run | Training loss | Held-out loss | Its weights in BF16 |\n|---|---|---|---|")
        found: dict[str, Losses] = {}
        for name in flags.runs:
            baseline = "lora-bf16" if name.startswith("lora") else "bf16"
            for each in (each for each in (baseline, name) if each not in found):
                found[each] = losses_of(shared | RUNS[each] | overrides, folder / each)
            cells = (f"{own:.4f} ({own / of - 1:+.2%})" for own, of in zip(found[name], found[baseline], strict=True))
            print(f"| `{name}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
