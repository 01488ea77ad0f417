"""Runs the start-up checks of FP8 layers and compiled blocks on every rank, and acts on their results."""

import math
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch._inductor.config

from primus.config.convert import updated
from primus.config.schema import RunConfig
from primus.errors import RunFailure
from primus.hardware.environment import KEEP_CASTS, NO_BUFFER_OPS
from primus.kernels.checks import CannotSetUp, FastPath, Verdict, check_compiled, check_fp8
from primus.kernels.fp8_output_check import output_layer
from primus.plugins import backend_of, task_of
from primus.training.tensors import seeded_for
from primus.worker.rank import Rank
from primus.worker.startup.kernel_cache import key_compiler_caches

Paths = Callable[[RunConfig, torch.device], Iterator[FastPath]]


def check_fast_paths(rank: Rank) -> None:
    """Fails the run if an FP8 layer computes wrongly, and turns compilation off if a compiled block does.

    Each check is recorded under `trials` in `result.json`.
    """
    config, checks = rank.config, _Checks(rank)
    problem = config.precision.scaling and checks.run("fp8", config.precision.name, _fp8_layers, check_fp8)
    if problem:
        raise RunFailure(
            f"precision={config.precision.name} computes wrongly here: {problem}. The cause is in the FP8 library or "
            "the GPU. Use precision=bf16 or another image, or avoid that node if it is only one."
        )
    if config.train.compile and not _compiles_correctly(config, checks):
        checks.say("The run goes on with train.compile=false, which is slower and needs more memory.", "warning")
        overrides = {key: value for key, value in config.backend.overrides.items() if not key.startswith("compile.")}
        rank.config = updated(config, {"backend.overrides": overrides, "train.compile": False})
    checks.record(compiled=rank.config.train.compile)
    rank.world.forget_peak_memory()


def _fp8_layers(config: RunConfig, device: torch.device) -> Iterator[FastPath]:
    yield from backend_of(config).fp8_layers(config, device)
    yield from output_layer(config, device)


def _compiles_correctly(config: RunConfig, checks: "_Checks") -> bool:
    """Checks the compiled blocks. If they fail, it turns on the compiler's safer settings and checks them again."""
    dtype = getattr(torch, config.precision.dtype)

    def passes(setting: str) -> bool:
        problem = checks.run(
            "compile", setting, backend_of(config).compiled_blocks, lambda path: check_compiled(path, dtype)
        )
        # Otherwise the run's own shapes would count as a second set, and be compiled as dynamic shapes.
        torch.compiler.reset()
        if problem:
            checks.say(f"Compiled code computes wrongly with {setting}: {problem}.", "warning")
        return not problem

    if passes("the run's settings"):
        return True
    safeguards = [KEEP_CASTS, NO_BUFFER_OPS] if config.hw.vendor == "amd" else [KEEP_CASTS]
    if not (unset := {each.name: each.value for each in safeguards if os.environ.get(each.name) != each.value}):
        return False
    os.environ.update(unset)
    torch._inductor.config.emulate_precision_casts = True
    torch._inductor.config.compile_threads = 1  # the compiler's worker processes keep their first environment
    key_compiler_caches()
    return passes(" ".join(f"{name}={value}" for name, value in unset.items()))


class _Checks:
    """Runs checks and records them. Every rank makes each call, and all ranks get the same answers."""

    def __init__(self, rank: Rank) -> None:
        self._rank, self._config, self._world, self.say = rank, rank.config, rank.world, rank.say
        self._records: dict[str, Any] = {}
        self.record()

    def run(self, kind: str, setting: str, paths: Paths, judge: Callable[[FastPath], Verdict]) -> str | None:
        """Judges the paths on every rank. Returns what was wrong, or None if they passed or could not be checked."""
        started = time.perf_counter()
        outcomes = self._world.gather(self._judge(paths, judge))
        skipped = next((each for each in outcomes if isinstance(each, str)), None)
        by_rank = [{} if isinstance(each, str) else each for each in outcomes]
        verdicts = [(rank, name, each) for rank, by_name in enumerate(by_rank) for name, each in by_name.items()]
        what = f"FP{self._config.precision.bits} layers" if kind == "fp8" else "compiled blocks"
        record: dict[str, Any] = {"setting": setting, "passed": None, "problem": None}
        if verdicts:
            rank, name, worst = max(verdicts, key=lambda each: each[2].severity)
            record |= {"passed": worst.passed, "tried": list(by_rank[rank])}
            record |= {key: _finite(getattr(worst, key)) for key in ("error", "tolerance")}
            if not worst.passed:
                failing = {each[0] for each in verdicts if not each[2].passed}
                record["problem"] = self._problem(name, worst, rank, len(failing))
        hosts = self._world.gather(os.environ.get("SLURMD_NODENAME"))
        if record["problem"] and hosts[rank]:
            record["problem"] += f" ({hosts[rank]})"
        record["seconds"] = seconds = time.perf_counter() - started
        if skipped and not record["problem"]:
            record |= {"passed": None, "problem": f"it {skipped}"}
            self.say(f"The {what} are unchecked: their start-up check {skipped}.", "warning")
        elif record["passed"]:
            where = "rank 0" if task_of(self._config).mirrors else "every rank"
            self.say(f"The {what} match the eager result on {where}, with {setting} (checked in {seconds:.1f} s).")
        self.record(**{kind: [*self._records.get(kind, ()), record]})
        return record["problem"] if record["passed"] is False else None

    def record(self, **records: Any) -> None:
        self._records |= records
        self._rank.update_result(trials=self._records)

    def _judge(self, paths: Paths, judge: Callable[[FastPath], Verdict]) -> dict[str, Verdict] | str:
        """Returns this rank's verdict on each path, or the reason that there are no verdicts.

        Eager code can need more memory than the run does, so running out of memory does not fail the run.
        """
        try:
            with seeded_for("start-up check", 0, self._world.device):
                return {path.name: judge(path) for path in paths(self._config, self._world.device)}
        except torch.OutOfMemoryError:
            return "ran out of memory"
        except CannotSetUp as cause:
            return f"could not be set up ({cause})"

    def _problem(self, name: str, worst: Verdict, rank: int, failing: int) -> str:
        off = f"is off by {worst.error:.2%}" if math.isfinite(worst.error) else "is not finite"
        where = f"{failing} of {self._world.size} ranks, and most on rank {rank}" if failing > 1 else f"rank {rank}"
        return f"in {name}, {worst.tensor} {off}, where rounding explains {worst.tolerance:.2%}, on {where}"


def _finite(value: float) -> float | None:
    """Returns None in place of an infinity or a NaN, which JSON cannot hold."""
    return value if math.isfinite(value) else None
