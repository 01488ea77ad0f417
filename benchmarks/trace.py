"""What one real-size block and the loss cost, in Primus and in the stock program: `python -m benchmarks.trace`.

It needs no GPU. Each side builds its model as rank 0 of 8, with one block of each kind, and takes a step.
"""

import argparse
import dataclasses
import functools
import logging
import multiprocessing
import os
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from primus import api
from primus.config.schema import RunConfig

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

    def on_a_gpu(q: Any, k: Any, v: Any, *, is_causal: bool = False, scale: Any = None, **more: Any) -> Any:
        """The CPU's kernel is on no list of selective checkpointing, and cannot serve latent attention."""
        if not is_causal:
            return sdpa(q, k, v, scale=scale, **more)
        return torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, is_causal=True, scale=scale)[0]

    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="8")
    import_torchtitan()
    join_mirror(8)
    sdpa, counter = replace(torch.nn.functional, "scaled_dot_product_attention", on_a_gpu), Counter()
    replace("primus.kernels.fused_loss", "_adds_in_float32", lambda _: True)
    replace("torchtitan.models.deepseek_v3.model.args", "has_cuda_capability", lambda *_: True)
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS))
    parser.add_argument("--precisions", nargs="*", default=["bf16", "fp8"])
    parser.add_argument("overrides", nargs="*", help="for both sides")
    flags = parser.parse_args()
    processes = {side: ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for side in ("Primus", "stock")}
    for model in flags.models:
        for precision in flags.precisions:
            line = " ".join([MODELS[model], f"precision={precision}", *flags.overrides])
            pending = {side: process.submit(count_step, side, line) for side, process in processes.items()}
            _compare(f"{model}, {precision}", {side: each.result() for side, each in pending.items()})


if __name__ == "__main__":
    main()
