"""What one real-size block and the loss cost, in Primus and in the stock program: `python -m benchmarks.trace`.

It needs no GPU. Each side builds its model as rank 0 of 8, with one block of each kind, and takes a step.
"""

import argparse
import dataclasses
import functools
import itertools
import logging
import multiprocessing
import os
import tempfile
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from primus import api
from primus.backends.ladder import RUNGS, describe_rungs, layer_rungs
from primus.config.schema import RunConfig
from primus.plan.speed import relative_speed

_SHARED = (
    "hw=mi300x recipe=none dry_run=true kernels.attention=sdpa train.local_batch_size=1 train.keep_gathered=false "
    "train.activation_checkpoint=none model.n_layers=1"
)
_DEEPSEEK = (
    "model=deepseek_v3_16b model.n_layers=2 train.local_batch_size=8 train.even_routing=true "
    "kernels.grouped_mm=torch precision.experts=false"
)
MODELS = {
    "llama-8b": "model=llama3_8b",
    "llama-70b": "model=llama3_70b",
    "deepseek-16b": f"{_DEEPSEEK} parallelism.ep=8",
    "deepseek-16b-no-ep": f"{_DEEPSEEK} parallelism.ep=1",
    "wan-1.3b": "model=wan2.1_t2v_1.3b",
    "wan-5b": "model=wan2.2_ti2v_5b flow.image_share=0",
}
_COLUMNS = {
    "gemm_flops": ("GEMM TFLOP", 1e12, 2),
    "attention_flops": ("attention TFLOP", 1e12, 2),
    "other_bytes": ("other GiB moved", 2**30, 2),
    "launches": ("launches", 1, 0),
    "host_waits": ("host waits", 1, 0),
    "kept_bytes": ("GiB kept", 2**30, 2),
}
Parts = dict[str, dict[str, float]]
"""The counts of the block, and of a language model's output layer and loss."""


def count_step(side: str, overrides: str) -> Parts:
    """Both sides patch TorchTitan, so a process serves only one of them."""
    import torch

    counter = _counter()
    torch.compiler.reset()
    with tempfile.TemporaryDirectory() as scratch, counter:
        config = api.plan([*f"{_SHARED} {overrides}".split(), f"run.dir={scratch}"]).config
        take_step, model = (_primus if side == "Primus" else _stock)(config)
        if config.unit == "tokens":
            counter.watch(list(model.layers.values())[-1], "block")
            counter.watch(model.output, "loss", to_the_end=True)
        else:
            counter.watch(model.blocks[-1], "block")
        counter.counts.clear()
        take_step(2)  # stock logs its first step
    return {part: dataclasses.asdict(counts) for part, counts in counter.counts.items() if part}


@functools.cache
def _counter() -> Any:
    import torch

    from benchmarks.counting import Counter
    from primus.backends.patching import replace
    from primus.backends.torchtitan.patches import import_torchtitan
    from primus.worker.mirror import join_mirror

    def on_a_gpu(*inputs: Any, is_causal: bool = False, scale: Any = None, **more: Any) -> Any:
        """The CPU's kernel is on no list of selective checkpointing, and cannot serve latent attention."""
        if not is_causal:
            return sdpa(*inputs, scale=scale, **more)
        return torch.ops.aten._scaled_dot_product_cudnn_attention(*inputs, None, True, is_causal=True, scale=scale)[0]

    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="8")
    import_torchtitan()
    join_mirror(8)
    sdpa, counter = replace(torch.nn.functional, "scaled_dot_product_attention", on_a_gpu), Counter()
    replace("primus.kernels.fused_loss", "_adds_in_float32", lambda _: True)
    from torchtitan.models.moe import kernels

    replace(kernels, "fill_indices_wrapper", counter.uncounted(kernels.fill_indices_cpu))  # one small kernel on a GPU
    return counter


def _primus(config: RunConfig) -> tuple[Any, Any]:
    import torch

    from primus.backends import load_backend
    from primus.data import open_loader

    engine, loader = load_backend(config).build(config, torch.device("cpu")), open_loader(config, 0)
    return lambda _: engine.step(loader.next_step()), engine._parts[0]


def _stock(config: RunConfig) -> tuple[Any, Any]:
    from benchmarks import stock, stock_wan

    return (stock if config.unit == "tokens" else stock_wan).build(config)


def _row(name: str, cells: list[str]) -> None:
    print(f"{name:<34}{''.join(f'{cell:>17}' for cell in cells)}", flush=True)


def _figures(counts: dict[str, float]) -> list[str]:
    return [f"{counts[key] / unit:,.{digits}f}" for key, (_, unit, digits) in _COLUMNS.items()]


def _compare(title: str, sides: dict[str, Parts]) -> None:
    print()
    _row(title, [heading for heading, *_ in _COLUMNS.values()])
    for part in sorted(sides["Primus"]):
        for side, parts in sides.items():
            _row(f"  {part}, {side}", _figures(parts[part]))
    for name, summed in {"block": ["block"], "block and loss": ["block", "loss"]}.items():
        if summed[-1] in sides["Primus"]:
            totals = [[sum(parts[part][key] for part in summed) for parts in sides.values()] for key in _COLUMNS]
            _row(f"  {name}, over stock's", [f"{ours / theirs:.2f}" if theirs else "" for ours, theirs in totals])


def _ladder(model: str, precision: str, count: Callable[[str], Parts]) -> None:
    print()
    _row(f"{model}, {precision}, by rung", [*(heading for heading, *_ in _COLUMNS.values()), "GiB planned"])
    for rung in reversed(RUNGS):
        line = f"{MODELS[model]} precision={precision} train.activation_checkpoint={rung}"
        _row(f"  {rung}", [*_figures(count(line)["block"]), f"{_planned_gib(line):.2f}"])


def _planned_gib(line: str) -> float:
    """What one more block adds to the planner's activations."""
    plans = (api.plan(f"{_SHARED} {line} task=plan nodes=64 model.n_layers={count}".split()) for count in (40, 41))
    fewer, more = (plan.memory.parts["activations"] for plan in plans)
    return more - fewer


def _tuned(count: Callable[[str], Parts]) -> None:
    """The batches are equal, so the FLOPs of a sample stand for a step's."""

    def flops(config: RunConfig) -> float:
        traced = [
            count(f"model=llama3_70b precision=bf16 train.activation_checkpoint={each}") for each in layer_rungs(config)
        ]
        parts = [*(each["block"] for each in traced), traced[0]["loss"]]
        return sum(each["gemm_flops"] + each["attention_flops"] for each in parts)

    print()
    for hw in ("mi355x", "mi325x"):
        recipe, tuned = (
            api.plan(f"model=llama3_70b hw={hw} task=plan tune={on}".split()).config for on in (False, True)
        )
        print(
            f"llama-70b, bf16, {hw}, tune=true over the recipe: {flops(tuned) / flops(recipe):.3f} of the FLOPs, "
            f"planned at {relative_speed(tuned) / relative_speed(recipe):.3f} of the speed ({describe_rungs(tuned)})"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="for both sides, such as train.fuse_projections=true")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--precisions", nargs="+", default=["bf16", "fp8"])
    parser.add_argument("--ladder", action="store_true", help="Primus alone, on each rung of activation checkpointing")
    flags = parser.parse_args()
    processes = {side: ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for side in ("Primus", "stock")}
    count = functools.cache(lambda line: processes["Primus"].submit(count_step, "Primus", line).result())
    for model, precision in itertools.product(flags.models, flags.precisions):
        if flags.ladder:
            _ladder(model, precision, count)
            continue
        line = " ".join([MODELS[model], f"precision={precision}", *flags.overrides])
        pending = {side: process.submit(count_step, side, line) for side, process in processes.items()}
        _compare(f"{model}, {precision}", {side: each.result() for side, each in pending.items()})
    if flags.ladder and "llama-70b" in flags.models:
        _tuned(count)


if __name__ == "__main__":
    main()
