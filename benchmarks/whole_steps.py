"""What a whole step costs at real size, in Primus and in the stock program: `python -m benchmarks.whole_steps`.

It needs no GPU. Each side takes its steps on the hollow software GPU, so these are counts, and not timings.
"""

import argparse
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.hollow import Step, config_of, count_step
from primus.plugins import backend_of
from primus.training.checkpointing_policies import POLICIES
from tests.support.softgpu.counts import Counts
from tests.support.softgpu.machine import ROOT

GIB = 2**30


class Job(NamedTuple):
    """A command whose step is counted. Nothing can be timed here, so it names the kernels that a GPU would time."""

    primus: str
    stock: str | None = None
    """The command whose settings the stock program gets, if it can do the job."""


def _recipe(line: str, own: str = "") -> Job:
    """Returns a job that both sides run by AMD's recipe. Only Primus gets `own`."""
    return Job(f"{line} tune=false {_DIRECT} {own}", f"{line} tune=false")


_DIRECT = "kernels.all_gather=direct kernels.reduce_scatter=direct"
_TRITON, _DELAYED = "kernels.fused=triton", "kernels.fused=triton precision=fp8_delayed"
_LLAMA_8B, _LLAMA_70B = (f"model=llama3_{size} hw=mi355x precision=fp8" for size in ("8b", "70b"))
_DEEPSEEK = "model=deepseek_v3_16b hw=mi355x train.local_batch_size=6"
_DEEPEP = "kernels.dispatch=deepep train.activation_checkpoint=projections"  # its buffers are for the worst case
JOBS = {
    "llama-8b": _recipe("model=llama3_8b hw=mi355x"),
    "llama-8b-fp8": _recipe(_LLAMA_8B, _TRITON),
    "llama-8b-delayed": _recipe(_LLAMA_8B, _DELAYED),
    "llama-8b-delayed-output": _recipe(_LLAMA_8B, f"{_DELAYED} precision.output=true"),
    "llama-70b-fp8": _recipe(_LLAMA_70B, _TRITON),
    "llama-70b-tuned": Job(f"{_LLAMA_70B} {_DIRECT} {_TRITON}"),
    "llama-70b-tuned-delayed": Job(f"{_LLAMA_70B} {_DIRECT} {_DELAYED}"),
    "llama-70b-lora": Job(f"{_LLAMA_70B} lora.rank=16 train.global_batch_size=8 train.local_batch_size=1"),
    "deepseek-16b": _recipe(_DEEPSEEK),
    "deepseek-16b-deepep": Job(f"{_DEEPSEEK} tune=false {_DIRECT} {_DEEPEP}"),
    "wan-1.3b": _recipe("model=wan2.1_t2v_1.3b hw=mi355x gpus_per_node=1 train.activation_checkpoint=none"),
}
"""Stock runs out of memory at the batch of DeepSeek's recipe, and Wan's plain loop is for one GPU."""
_TFLOP_S = {"gemm fp8": 2800, "gemm": 1400, "attention": 800}
_GIB_S = 5100
"""The rates that are assumed for an MI355X. A kernel gets the first whose name begins its own."""
_NEED_SEVERAL_NODES = ("llama3_405b", "gpt_oss_120b", "mixtral_8x22b", "qwen3_235b_a22b")
_LOCAL_LAYERS = " +backend.overrides.transformer_impl=local"
_FOUR_LAYERS = (
    "model=llama3_70b hw=mi355x recipe=none model.n_layers=4 train.local_batch_size=1 train.keep_gathered=false"
)
_FIGURES: dict[str, Callable[[Counts], float]] = {
    "FP8 TFLOP": lambda counts: counts.total("gemm fp8").flops / 1e12,
    "Other GEMM TFLOP": lambda counts: (counts.total("gemm").flops - counts.total("gemm fp8").flops) / 1e12,
    "Attention TFLOP": lambda counts: counts.total("attention").flops / 1e12,
    "Other GiB": lambda counts: counts.other_bytes / GIB,
    "Collective GiB": lambda counts: counts.total("collective").bytes / GIB,
    "Launches": lambda counts: counts.total().launches,
    "Host waits": lambda counts: counts.host_waits,
    "Peak GiB": lambda counts: counts.peak_gib,
}


def assumed_seconds(counts: Counts) -> float:
    """Returns the time that the counted work would take at the assumed rates, if communication cost nothing."""
    rates = {name: next((rate for kind, rate in _TFLOP_S.items() if name.startswith(kind)), 0) for name in counts.work}
    computing = sum(counts.work[name].flops / 1e12 / rate for name, rate in rates.items() if rate)
    return computing + counts.other_bytes / GIB / _GIB_S


def recipe_commands() -> list[str]:
    """Returns the command of each shipped recipe of 70B or less that needs no library of AMD's."""
    commands = []
    for file in sorted((ROOT / "conf/recipe").glob("*/*/*_*.yaml")):
        backend, model, (hw, precision) = file.parts[-3], file.parts[-2], file.stem.split("_", 1)
        needs_transformer_engine = backend == "megatron" and precision != "bf16"
        # TI2V's plan is for the costlier of its two kinds of step, and Megatron has its local layers here.
        more = " flow.image_share=1" * ("ti2v" in model) + _LOCAL_LAYERS * (backend == "megatron")
        if model not in _NEED_SEVERAL_NODES and not needs_transformer_engine:
            commands.append(f"backend={backend} model={model} hw={hw} precision={precision}{more}")
    return commands


def planned_bytes(line: str) -> float:
    """Returns the plan's tensors at the peak, without its allowances for the allocator and the driver."""
    config = config_of(line)
    return backend_of(config).tensors(config).alive


def _row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def _header(*titles: str) -> None:
    _row(*titles)
    _row(*["---"] * len(titles))


def _against_stock(jobs: list[str], overrides: str, kernels: int, sides: list[str]) -> None:
    _header("Step", *_FIGURES, "Seconds at the assumed rates")
    counted = set()
    for job in jobs:
        for side, line in zip(("Primus", "stock"), JOBS[job], strict=True):
            if line is None or side not in sides or (side, line) in counted:
                continue
            counted.add((side, line))
            counts = count_step(f"{line} {overrides}", side).counts
            figures = (f"{figure(counts):,.0f}" for figure in _FIGURES.values())
            _row(f"`{job}`, {side}", *figures, f"{assumed_seconds(counts):.2f}")
            for name, work in sorted(counts.work.items(), key=lambda each: -each[1].bytes)[:kernels]:
                print(f"{work.launches:9,.0f} launches {work.bytes / GIB:9,.1f} GiB  {name}")


def _policies(overrides: str) -> None:
    """Prints a block's cost under each checkpointing policy, as the difference between four layers and three."""

    def tflop(more: Step, fewer: Step, kind: str) -> str:
        return f"{(more.counts.total(kind).flops - fewer.counts.total(kind).flops) / 1e12:.2f}"

    _header("Policy", "GEMM TFLOP", "Attention TFLOP", "GiB kept")
    for policy in reversed(POLICIES):
        line = f"{_FOUR_LAYERS} train.activation_checkpoint={policy} {overrides}"
        more, fewer = count_step(line), count_step(f"{line} model.n_layers=3")
        kept = f"{more.kept_bytes[-1] / GIB:.2f}"
        _row(f"`{policy}`", tflop(more, fewer, "gemm"), tflop(more, fewer, "attention"), kept)


def _recipes(overrides: str) -> None:
    _header("Recipe", "Counted GiB", "Planned", "Kernels that spill")
    for command in recipe_commands():
        counts, planned = count_step(line := f"{command} tune=false {overrides}").counts, planned_bytes(line)
        error, spilling = planned / counts.peak_bytes - 1, sum(map(bool, counts.spills.values()))
        _row(f"`{command}`", f"{counts.peak_gib:.1f}", f"{planned / GIB:.1f} ({error:+.1%})", spilling)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="for both sides, such as train.fuse_projections=true")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--kernels", type=int, default=0, metavar="N", help="list the N that move the most bytes")
    parser.add_argument("--sides", nargs="+", choices=("Primus", "stock"), default=["Primus", "stock"])
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--policies", action="store_true", help="a block under each activation checkpointing policy")
    instead.add_argument("--recipes", action="store_true", help="each recipe's peak memory against its plan")
    flags = parser.parse_args()
    overrides = " ".join(flags.overrides)
    if flags.policies:
        _policies(overrides)
    elif flags.recipes:
        _recipes(overrides)
    else:
        _against_stock(flags.jobs, overrides, flags.kernels, flags.sides)


if __name__ == "__main__":
    main()
