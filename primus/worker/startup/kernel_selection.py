"""Start-up trials on every rank: choosing the `auto` kernels, and checking FP8 layers and compiled blocks."""

import dataclasses
import functools
import math
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch._inductor.config
from torch import Tensor

from primus.config.convert import updated
from primus.config.schema import RunConfig
from primus.errors import RunFailure
from primus.hardware.environment import KEEP_CASTS, NO_BUFFER_OPS
from primus.kernels import fp8_linear
from primus.kernels.attention_checks import Shapes, stated_shape, try_attention
from primus.kernels.catalog import candidates, fp8_expert_kernels, kinds_in_use
from primus.kernels.checks import (
    Compute,
    FastPath,
    KernelTiming,
    Untried,
    Verdict,
    agree,
    fastest,
    time_kernels,
    try_compiled,
    try_fp8,
)
from primus.kernels.grouped_mm import PADDING_ROWS, expert_inputs, grouped_mm_kernel
from primus.plugins import backend_of, task_of
from primus.runs.folder import RunFolder
from primus.runs.result import read_result
from primus.training.tensors import seeded_for
from primus.worker.rank import Rank
from primus.worker.startup.kernel_cache import key_compiler_caches

Problem = tuple[Callable[[str], Compute], str, list[Tensor]]
"""What loads an implementation by name, the name of the reference, and the inputs."""
Paths = Callable[[RunConfig, torch.device], Iterator[FastPath]]


def choose_kernels(rank: Rank) -> None:
    """Leaves no `auto` among the kernels that the run uses. `result.json` gets the reasons."""
    config, folder, world = rank.config, rank.folder, rank.world
    if not backend_of(config).chooses_kernels:
        return
    earlier = world.gather(_earlier_choices(config, folder) if world.rank == 0 else {})[0]
    choices = {}
    for kind in kinds_in_use(config):
        preferred = fp8_expert_kernels(config) if kind == "grouped_mm" else []
        names = list(dict.fromkeys([*preferred, *candidates(config, kind)]))
        kept = earlier[kind] if earlier.get(kind, {}).get("chosen") in names else None
        if names == ["torchao"] or (config.on_cpu and getattr(config.kernels, kind) == "auto"):
            choices[kind] = kept or {"chosen": names[0], "trials": {}}
        elif kind == "attention":
            choices[kind] = _choose_attention(rank, names, kept)
        else:
            choices[kind] = kept or _choose_gemms(rank, kind, names, preferred)
    rank.update_result(kernels=choices)
    world.forget_peak_memory()
    rank.config = updated(config, {f"kernels.{kind}": choice["chosen"] for kind, choice in choices.items()})


def _earlier_choices(config: RunConfig, folder: RunFolder) -> dict[str, Any]:
    """A resume keeps them, so that its numbers are those of an undisturbed run."""
    if not folder.saved_steps():
        return {}
    result = read_result(folder)
    kept = result.kernels if result.hardware.get("name") == config.hw.name else {}
    # A run that records no choice began when torchao's was the only one.
    return kept if "fp8_linear" in result.kernels else kept | {"fp8_linear": {"chosen": "torchao", "trials": {}}}


def _choose_attention(rank: Rank, names: list[str], kept: dict[str, Any] | None) -> dict[str, Any]:
    """A resume that has other shapes than were tried keeps its kernel only if that takes them too."""
    config, world = rank.config, rank.world
    by_rank = world.gather(_attention_shapes(config, world.device))
    if cause := next((each for each in by_rank if isinstance(each, str)), None):
        rank.say(f"The shapes of {config.model.name}'s attention could not be found ({cause}).", "warning")
        names = ["sdpa"] if "sdpa" in names else names  # it is the one kernel that takes any shape
    found = {} if cause or isinstance(by_rank[0], str) else by_rank[0]
    shapes = found or {stated_shape(config): config.model.n_layers}
    tried = {"shapes": list(map(str, shapes))}
    if kept and kept.get("shapes") == tried["shapes"]:
        return kept
    trials = try_attention(config, names, shapes, world.device)
    return _choose(rank, "attention", trials, [kept["chosen"]] if kept and kept["chosen"] in names else []) | tried


def _attention_shapes(config: RunConfig, device: torch.device) -> Shapes | str:
    """Returns the shapes that the backend finds, which may be none, or the reason that it could not look."""
    try:
        return backend_of(config).attention_shapes(config, device)
    except Untried as cause:
        return str(cause)


def _choose_gemms(rank: Rank, kind: str, names: list[str], preferred: list[str]) -> dict[str, Any]:
    problem = {"grouped_mm": _grouped_mm, "fp8_linear": _fp8_linear}[kind]
    load, reference, inputs = problem(rank.config, rank.world.device)
    return _choose(rank, kind, time_kernels(names, load, load(reference), inputs), preferred)


def _choose(rank: Rank, kind: str, own: dict[str, KernelTiming], preferred: list[str]) -> dict[str, Any]:
    """Takes the first of the preferred kernels that passed on every rank, or else the fastest that did."""
    trials, asked = agree(rank.world.gather(own)), getattr(rank.config.kernels, kind)
    # If torchao's layers fail here, the later trials tell whether they or the compiler are at fault.
    if (chosen := fastest(trials) or ("torchao" if "torchao" in trials else None)) is None:
        way_out = "" if asked == "auto" else f" Use kernels.{kind}=auto."
        raise RunFailure(f"kernels.{kind}={asked} cannot be used. {_reasons(trials)}.{way_out}")
    chosen = next((name for name in preferred if trials[name].problem is None), chosen)
    rank.say(f"kernels.{kind} is {chosen}. {_reasons(trials)}.")
    return {"chosen": chosen, "trials": {name: dataclasses.asdict(trial) for name, trial in trials.items()}}


def _grouped_mm(config: RunConfig, device: torch.device) -> Problem:
    rows, weights, counts = expert_inputs(config, device)

    def load(name: str) -> Compute:
        multiply = grouped_mm_kernel(name, config.precision.scaling)
        padded = functools.partial(torch.nn.functional.pad, pad=(0, 0, 0, PADDING_ROWS))  # as routing leaves them
        return lambda rows, weights: multiply(padded(rows), weights, counts)[: len(rows)]

    return load, "loop", [rows, weights]


def _fp8_linear(config: RunConfig, device: torch.device) -> Problem:
    return functools.partial(fp8_linear.down_projection, config), "bf16", fp8_linear.sample_inputs(config, device)


def _reasons(trials: dict[str, KernelTiming]) -> str:
    outcomes = {name: trial.problem or f"{(trial.seconds or 0) * 1e3:.3g} ms" for name, trial in trials.items()}
    return "; ".join(f"{name}: {outcome}" for name, outcome in outcomes.items())


def prove_fast_paths(rank: Rank) -> None:
    """Turns compilation off if it computes wrongly. `result.json` gets each trial."""
    config, trials, backend = rank.config, _Trials(rank), backend_of(rank.config)
    if config.precision.scaling and (problem := trials.run("fp8", config.precision.name, backend.fp8_layers, try_fp8)):
        raise RunFailure(
            f"precision={config.precision.name} computes wrongly here: {problem}. The cause is in the FP8 library or "
            "the GPU. Use precision=bf16 or another image, or avoid that node if it is only one."
        )
    if config.train.compile and not _compiles_rightly(config, trials):
        trials.say("The run goes on with train.compile=false, which is slower and needs more memory.", "warning")
        overrides = {key: value for key, value in config.backend.overrides.items() if not key.startswith("compile.")}
        rank.config = updated(config, {"backend.overrides": overrides, "train.compile": False})
    trials.record(compiled=rank.config.train.compile)
    rank.world.forget_peak_memory()


def _compiles_rightly(config: RunConfig, trials: "_Trials") -> bool:
    dtype = getattr(torch, config.precision.dtype)

    def passes(setting: str) -> bool:
        problem = trials.run(
            "compile", setting, backend_of(config).compiled_blocks, lambda path: try_compiled(path, dtype)
        )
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

    def __init__(self, rank: Rank) -> None:
        self._rank, self._config, self._world, self.say = rank, rank.config, rank.world, rank.say
        self._records: dict[str, Any] = {}
        self.record()

    def run(self, kind: str, setting: str, paths: Paths, judge: Callable[[FastPath], Verdict]) -> str | None:
        """Returns what was wrong."""
        started = time.perf_counter()
        outcomes = self._world.gather(self._judge(paths, judge))
        untried = next((own for own in outcomes if isinstance(own, str)), None)
        by_rank = [{} if isinstance(own, str) else own for own in outcomes]
        verdicts = [(rank, name, each) for rank, own in enumerate(by_rank) for name, each in own.items()]
        what = "FP8 layers" if kind == "fp8" else "compiled blocks"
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
        if untried and not record["problem"]:
            record |= {"passed": None, "problem": f"it {untried}"}
            self.say(f"The {what} are unchecked: their trial {untried}.", "warning")
        elif record["passed"]:
            where = "rank 0" if task_of(self._config).mirrors else "every rank"
            self.say(f"The {what} match the eager result on {where}, with {setting} (tried in {seconds:.1f} s).")
        self.record(**{kind: [*self._records.get(kind, ()), record]})
        return record["problem"] if record["passed"] is False else None

    def record(self, **records: Any) -> None:
        self._records |= records
        self._rank.update_result(trials=self._records)

    def _judge(self, paths: Paths, judge: Callable[[FastPath], Verdict]) -> dict[str, Verdict] | str:
        """Or why there are none. It may not fit: eager code can need more memory than the run."""
        try:
            with seeded_for("trial", 0, self._world.device):
                return {path.name: judge(path) for path in paths(self._config, self._world.device)}
        except torch.OutOfMemoryError:
            return "ran out of memory"
        except Untried as cause:
            return f"could not be set up ({cause})"

    def _problem(self, name: str, worst: Verdict, rank: int, failing: int) -> str:
        off = f"is off by {worst.error:.2%}" if math.isfinite(worst.error) else "is not finite"
        where = f"{failing} of {self._world.size} ranks, and most on rank {rank}" if failing > 1 else f"rank {rank}"
        return f"in {name}, {worst.tensor} {off}, where rounding explains {worst.tolerance:.2%}, on {where}"


def _finite(value: float) -> float | None:
    """JSON has no NaN."""
    return value if math.isfinite(value) else None
