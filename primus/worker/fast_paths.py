"""Tries a run's FP8 layers and compiled blocks on every rank before it trusts them."""

import dataclasses
import math
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch._inductor.config

from primus.backends import load_backend
from primus.backends.tensors import seeded_for
from primus.config.convert import updated
from primus.config.schema import RunConfig
from primus.errors import RunFailure
from primus.hardware.environment import KEEP_CASTS, NO_BUFFER_OPS
from primus.kernels.fast_paths import FastPath, Verdict, try_compiled, try_fp8
from primus.runs.events import Level, announce
from primus.runs.folder import RunFolder
from primus.runs.result import update_result
from primus.worker.tuning import key_compiler_caches
from primus.worker.world import World

_OUT_OF_MEMORY = "it ran out of memory"
Paths = Callable[[RunConfig, torch.device], Iterator[FastPath]]


def prove_fast_paths(config: RunConfig, folder: RunFolder, world: World) -> RunConfig:
    """Returns the config to run with. `result.json` gets each trial."""
    trials = _Trials(config, folder, world)
    if config.precision.scaling and (problem := trials.run("fp8", config.precision.name, "fp8_layers", try_fp8)):
        raise RunFailure(
            f"precision={config.precision.name} computes wrongly here: {problem}. The cause is in the FP8 library or "
            "the GPU. Use precision=bf16 or another image, or avoid that node if it is only one."
        )
    if config.train.compile and not _compiles_rightly(config, trials):
        trials.say("The run goes on with train.compile=false, which is slower and needs more memory.", "warning")
        overrides = {key: value for key, value in config.backend.overrides.items() if not key.startswith("compile.")}
        config = dataclasses.replace(config, backend=dataclasses.replace(config.backend, overrides=overrides))
        config = updated(config, {"train.compile": False})
    trials.record(compiled=config.train.compile)
    world.forget_peak_memory()
    return config


def _compiles_rightly(config: RunConfig, trials: "_Trials") -> bool:
    dtype = getattr(torch, config.precision.dtype or "")

    def passes(setting: str) -> bool:
        problem = trials.run("compile", setting, "compiled_blocks", lambda path: try_compiled(path, dtype))
        # Or the run's own shapes would count as a second set, and be compiled as dynamic ones.
        torch.compiler.reset()
        if problem:
            trials.say(f"Compiled code computes wrongly with {setting}: {problem}.", "warning")
        return not problem

    if passes("the run's settings"):
        return True
    guards = [KEEP_CASTS, NO_BUFFER_OPS] if config.hw.vendor == "amd" else [KEEP_CASTS]
    if not (unset := {each.name: each.value for each in guards if os.environ.get(each.name) != each.value}):
        return False
    os.environ.update(unset)
    torch._inductor.config.emulate_precision_casts = True
    torch._inductor.config.compile_threads = 1  # the compiler's worker processes keep their first environment
    key_compiler_caches()
    return passes(" ".join(f"{name}={value}" for name, value in unset.items()))


class _Trials:
    """Every rank makes each call, and all get the same answers."""

    def __init__(self, config: RunConfig, folder: RunFolder, world: World) -> None:
        self._config, self._folder, self._world = config, folder, world
        self._records: dict[str, Any] = {}
        self.record()

    def run(self, kind: str, setting: str, source: str, judge: Callable[[FastPath], Verdict]) -> str | None:
        """Returns what was wrong. `source` names the backend's function that gives the paths, if it has one."""
        started, paths = time.perf_counter(), getattr(load_backend(self._config), source, None)
        by_rank = self._world.gather(self._judge(paths, judge) if paths else {})
        verdicts = [(rank, name, each) for rank, own in enumerate(by_rank) for name, each in (own or {}).items()]
        what = "FP8 layers" if kind == "fp8" else "compiled blocks"
        record: dict[str, Any] = {"setting": setting, "passed": None, "problem": None}
        if verdicts:
            rank, name, worst = max(verdicts, key=lambda each: each[2].severity)
            record |= {"passed": worst.passed, "tried": list(by_rank[rank] or ())}
            record |= {key: _finite(getattr(worst, key)) for key in ("error", "tolerance")}
            if not worst.passed:
                failing = {each[0] for each in verdicts if not each[2].passed}
                record["problem"] = self._problem(name, worst, rank, len(failing))
        hosts = self._world.gather(os.environ.get("SLURMD_NODENAME"))
        if record["problem"] and hosts[rank]:
            record["problem"] += f" ({hosts[rank]})"
        record["seconds"] = seconds = time.perf_counter() - started
        if None in by_rank and not record["problem"]:
            record |= {"passed": None, "problem": _OUT_OF_MEMORY}
            self.say(f"The {what} are unchecked: their trial ran out of memory.", "warning")
        elif record["passed"]:
            self.say(f"The {what} match the eager result on every rank, with {setting} (tried in {seconds:.1f} s).")
        self.record(**{kind: [*self._records.get(kind, ()), record]})
        return record["problem"] if record["passed"] is False else None

    def record(self, **records: Any) -> None:
        self._records |= records
        if self._world.rank == 0:
            update_result(self._folder, trials=self._records)

    def say(self, message: str, level: Level = "info") -> None:
        if self._world.rank == 0:
            announce(self._folder, message, level)

    def _judge(self, paths: Paths, judge: Callable[[FastPath], Verdict]) -> dict[str, Verdict] | None:
        """None if it does not fit: eager code can need more memory than the run."""
        try:
            with seeded_for("trial", 0, self._world.device):
                return {path.name: judge(path) for path in paths(self._config, self._world.device)}
        except torch.OutOfMemoryError:
            return None

    def _problem(self, name: str, worst: Verdict, rank: int, failing: int) -> str:
        off = f"is off by {worst.error:.2%}" if math.isfinite(worst.error) else "is not finite"
        where = f"{failing} of {self._world.size} ranks, and most on rank {rank}" if failing > 1 else f"rank {rank}"
        return f"in {name}, {worst.tensor} {off}, where rounding explains {worst.tolerance:.2%}, on {where}"


def _finite(value: float) -> float | None:
    """JSON has no NaN."""
    return value if math.isfinite(value) else None
