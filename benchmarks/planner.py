"""Fits the planner to the published runs, and prints how far it is from each.

python -m benchmarks.planner          # prints the tables that docs/reference/planner.md shows
python -m benchmarks.planner --write  # also updates that page, and the fit that plans use
"""

import argparse
import math
import re
import statistics
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml

from primus.config.compose import compose
from primus.config.convert import updated
from primus.config.groups import Catalog
from primus.config.overrides import expand
from primus.config.schema import Request, RunConfig
from primus.plan.accuracy import likeness_of, traits_of
from primus.plan.derive import describe_layout
from primus.plan.efficiency import FITTED_FILE, Attention, Efficiency, Fit, expected_attention, setup_name
from primus.plan.memory import Memory, estimated_memory, measurable_gib
from primus.plan.published import PublishedRun, published_runs
from primus.plan.resolve import resolve
from primus.plan.speed import Ideal, ideal_step, step_seconds

PAGE = Path(__file__).parents[1] / "docs/reference/planner.md"
VENDORS = {"amd": "AMD", "nvidia": "NVIDIA"}
_WITHOUT_PRIMUS = {"tune": "false", "kernels.all_gather": "fsdp", "kernels.reduce_scatter": "fsdp"}
"""The settings that turn off what only Primus does."""
_RUN_SPREAD, _SHARE_SPREAD, _FACTOR_SPREAD = 0.1, 1.5, 0.2
"""The standard deviations that the fit expects: of a run's log time, of a share's logit, and of a factor's logarithm.

The last two pull a share towards one half and a factor towards one, which settles what the runs leave open.
"""
_PROFILED_ATTENTION = (4_750 / 26.95) / (50_758 / 67.43)
"""The rate of PyTorch's attention over that of the GEMMs, on an AMD GPU. The fit takes it as one more observation.

AMD's runs all have short sequences, so they cannot tell the two apart. In the profile that `AITER_GAIN` cites, the two
take 26.95% and 67.43% of the step. Their TFLOPs are those of AMD's recipe for that model, and any batch has that ratio.
"""


class Timing(NamedTuple):
    """A published step: its parts at the hardware's peaks, and the seconds that it really took."""

    ideal: Ideal
    seconds: float
    gpu: str
    attention: Attention

    def planned_seconds(self, fit: Fit) -> float:
        return step_seconds(self.ideal, fit.of(self.gpu, self.attention))


@dataclass(frozen=True)
class Comparison:
    run: PublishedRun
    config: RunConfig
    memory: Memory
    timing: Timing | None
    tokens_per_second: float | None = None
    """The estimated speed, from a fit that has not seen this run."""

    @property
    def memory_error(self) -> float | None:
        return _error(measurable_gib(self.config, self.memory), self.run.peak_memory_gib)

    @property
    def speed_error(self) -> float | None:
        return _error(self.tokens_per_second, self.run.tokens_per_second_per_device)


def _error(estimate: float | None, measured: float | None) -> float | None:
    return estimate / measured - 1 if estimate and measured else None


def config_of(run: PublishedRun) -> RunConfig:
    """Returns a published run as a config, as near as Primus can say it, and untuned."""
    settings = (
        run.settings | _WITHOUT_PRIMUS | ({"kernels.fused": "inductor"} if "fp8" in run.settings.values() else {})
    )
    if "lora.rank" in settings:  # Primus has no LoRA on Megatron
        settings["backend"] = "torchtitan"
    if not run.is_inferred:
        return resolve(_request(settings)).config
    # AMD's trainers have precisions and kernels where Primus refuses them, so those are put in after the checks.
    plain = {key: value for key, value in settings.items() if not key.startswith(("precision", "kernels"))}
    config, asked = resolve(_request(plain | {"precision": "bf16"})).config, _request(settings).config
    precision = replace(asked.precision, dtype=config.precision.dtype)
    return updated(config, {"precision": precision, "kernels": asked.kernels, "container.name": "docker"})


def _request(settings: dict[str, str]) -> Request:
    words = [f"{key}={value}" for key, value in settings.items()]
    (overrides,) = expand([*words, "task=plan"], Catalog(), multirun=False)
    return compose(overrides, Catalog(), lambda: "cpu")


def tokens_per_device(config: RunConfig) -> float:
    return config.global_batch_size * config.train.seq_len / config.world_size


def fit(vendor: str | None, timings: Sequence[Timing]) -> Fit:
    """Fits one vendor's efficiencies by least squares on the logarithm of the time, with Gauss-Newton steps."""
    setups, names = sorted({setup_name(each.gpu, each.attention) for each in timings}), Efficiency._fields
    is_share = np.array([name != "narrowing" for name in names] + [False] * len(setups))
    spreads = np.where(is_share, _SHARE_SPREAD, _FACTOR_SPREAD)

    def fit_at(point: np.ndarray) -> Fit:
        values = np.where(is_share, 1 / (1 + np.exp(-point)), np.exp(point)).tolist()
        return Fit(Efficiency(*values[: len(names)]), dict(zip(setups, values[len(names) :], strict=True)))

    def residuals(point: np.ndarray) -> np.ndarray:
        found = fit_at(point)
        misses = [math.log(each.planned_seconds(found) / each.seconds) / _RUN_SPREAD for each in timings]
        if vendor == "amd":
            misses.append(math.log(found.shares.attention / found.shares.matmul / _PROFILED_ATTENTION) / _RUN_SPREAD)
        return np.concatenate([misses, point / spreads])

    point, step = np.zeros(len(is_share)), np.ones(len(is_share))
    while np.abs(step).max() > 1e-3:
        here = residuals(point)
        slopes = np.stack([(residuals(point + nudge) - here) / 1e-6 for nudge in np.eye(len(point)) * 1e-6], axis=1)
        step = np.linalg.lstsq(slopes, here)[0]
        while np.linalg.norm(residuals(point - step)) > np.linalg.norm(here):
            step /= 2
        point -= step
    return fit_at(point)


def fits(comparisons: Sequence[Comparison]) -> dict[str, Fit]:
    """Returns each vendor's fit to all of its runs."""
    return {
        vendor: fit(vendor, [each.timing for each in _of(comparisons, vendor) if each.timing]) for vendor in VENDORS
    }


def _of(comparisons: Sequence[Comparison], vendor: str | None) -> list[Comparison]:
    return [each for each in comparisons if each.config.hw.vendor == vendor]


def compare() -> list[Comparison]:
    """Plans every published run, each with a fit to all the others."""
    comparisons = []
    for run in published_runs():
        config, timing = config_of(run), None
        if speed := run.tokens_per_second_per_device:
            seconds = tokens_per_device(config) / speed
            timing = Timing(ideal_step(config), seconds, config.hw.name, expected_attention(config))
        comparisons.append(Comparison(run, config, estimated_memory(config), timing))
    return leaving_out(comparisons, id)


def leaving_out(comparisons: Sequence[Comparison], group: Callable[[Comparison], Hashable]) -> list[Comparison]:
    """Returns the comparisons with each speed estimated by a fit that has seen no run of the same group."""
    without: dict[Hashable, Fit] = {}

    def estimated(each: Comparison) -> Comparison:
        if not each.timing:
            return each
        vendor, own = key = each.config.hw.vendor, group(each)
        if key not in without:
            without[key] = fit(
                vendor, [one.timing for one in _of(comparisons, vendor) if one.timing and group(one) != own]
            )
        seconds = each.timing.planned_seconds(without[key])
        return replace(each, tokens_per_second=tokens_per_device(each.config) / seconds)

    return [estimated(each) for each in comparisons]


def median_error(errors: Sequence[float | None]) -> float:
    return statistics.median(abs(error) for error in errors if error is not None)


def fitted_document(comparisons: Sequence[Comparison]) -> dict[str, Any]:
    """Returns what primus/plan/fitted.yaml holds."""

    def rounded(values: dict[str, float | None]) -> dict[str, float]:
        return {name: round(value, 3) for name, value in values.items() if value is not None}

    sources = list(dict.fromkeys(each.run.source for each in comparisons))
    runs = [
        likeness_of(each.config)._asdict()
        | {"traits": traits_of(updated(each.config, {"backend.name": each.run.settings["backend"]}))}
        | {"source": sources.index(each.run.source)}
        | rounded({"speed": each.speed_error, "memory": each.memory_error})
        for each in comparisons
    ]
    by_vendor = {
        vendor: {"shares": rounded(found.shares._asdict()), "setups": rounded({**found.setups})}
        for vendor, found in fits(comparisons).items()
    }
    return by_vendor | {"runs": runs}


def tables(comparisons: Sequence[Comparison]) -> dict[str, str]:
    """Returns the tables of the planner's page, by the first cell of their headings."""
    rows = [_efficiency_rows(comparisons), _error_rows(comparisons), _run_rows(comparisons)]
    return {
        names[0]: "\n".join(f"| {' | '.join(row)} |" for row in [names, ["---"] * len(names), *body])
        for names, *body in rows
    }


def _efficiency_rows(comparisons: Sequence[Comparison]) -> list[list[str]]:
    rows = [["GPU", "Attention kernel", "BF16 GEMMs", "FP8 GEMMs", "Attention", "Memory", "Overlap"]]
    by_vendor = fits(comparisons)
    setups = {(each.timing.gpu, each.timing.attention): each.config.hw.vendor for each in comparisons if each.timing}
    for (gpu, attention), vendor in sorted(setups.items()):
        found = by_vendor[str(vendor)].of(gpu, attention)
        shares = found.matmul, found.matmul * found.narrowing, found.attention, found.streaming, found.overlap
        rows.append([gpu, "AITER" if attention == "aiter" else "PyTorch", *(f"{share:.0%}" for share in shares)])
    return rows


def _error_rows(comparisons: Sequence[Comparison]) -> list[list[str]]:
    def cell(errors: Sequence[float | None]) -> str:
        return f"{median_error(errors):.1%} ({max(abs(error or 0) for error in errors):.0%})"

    by_source = leaving_out(comparisons, lambda each: each.run.source)
    by_model = leaving_out(comparisons, lambda each: each.config.model.name)
    rows = [["Vendor", "Runs", "Speed, leaving out the run", "its whole source", "its whole model", "Memory"]]
    for vendor, name in VENDORS.items():
        speeds = [cell([each.speed_error for each in _of(way, vendor)]) for way in (comparisons, by_source, by_model)]
        own = _of(comparisons, vendor)
        rows.append([name, str(len(own)), *speeds, cell([each.memory_error for each in own])])
    return rows


def _run_rows(comparisons: Sequence[Comparison]) -> list[list[str]]:
    names = ["Model", "GPUs", "Precision", "Layout", "Batch", "Settings", "GiB", "Planned", "Tokens/s", "Planned"]
    return [names, *(_row(each) for vendor in VENDORS for each in _of(comparisons, vendor))]


def _row(each: Comparison) -> list[str]:
    config, run, train = each.config, each.run, each.config.train
    native = ["async TP" if value is True else value for value in config.backend.overrides.values()]
    layers = config.backend.overrides.get("recompute_num_layers")
    settings = [train.activation_checkpoint + f" on {layers} layers" * bool(layers), f"{train.loss} loss"]
    settings += ["eager"] * (not train.compile) + ["LoRA"] * bool(config.lora.rank)
    settings += ["Megatron"] * (run.settings["backend"] == "megatron") + [
        word for word in native if isinstance(word, str)
    ]
    gathers_fp8 = config.precision.all_gather and not run.is_inferred
    planned = f"{measurable_gib(config, each.memory):.1f}"
    return [
        config.model.name,
        f"{config.world_size} {config.hw.name}{'*' * (config.hw.memory_gib == 95)}",
        config.precision.name + "+gather" * gathers_fp8,
        describe_layout(config.parallelism).replace("dp_shard", "fsdp"),
        f"{train.local_batch_size} x {train.seq_len}",
        ", ".join(settings) + "†" * bool(run.differs) + "‡" * run.is_inferred,
        "out of memory" if run.out_of_memory else f"{run.peak_memory_gib or ''}",
        planned if run.out_of_memory else _with_error(planned, each.memory_error),
        f"{run.tokens_per_second_per_device:,.0f}" if run.tokens_per_second_per_device else "",
        _with_error(f"{each.tokens_per_second or 0:,.0f}", each.speed_error),
    ]


def _with_error(figure: str, error: float | None) -> str:
    if error is None:
        return ""
    return f"**{figure} ({error:+.0%})**" if abs(error) > 0.15 else f"{figure} ({error:+.0%})"


def _as_yaml(document: dict[str, Any]) -> str:
    """Formats the fitted document with one line for each run."""
    runs = [f"- {yaml.safe_dump(run, default_flow_style=True, sort_keys=False, width=999)}" for run in document["runs"]]
    vendors = yaml.safe_dump({vendor: document[vendor] for vendor in VENDORS}, sort_keys=False)
    heading = "# Written by `python -m benchmarks.planner --write`. Each run's errors are from a fit without it."
    return f"{heading}\n{vendors}runs:\n{''.join(runs)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--write", action="store_true", help="update the fit that plans use, and the planner's page")
    writes, comparisons = parser.parse_args().write, compare()
    found = tables(comparisons)
    print("\n\n".join(reversed(found.values())))
    if not writes:
        return
    FITTED_FILE.write_text(_as_yaml(fitted_document(comparisons)))
    page = PAGE.read_text()
    for first, table in found.items():
        page = re.sub(rf"(?m)^\| {first} \|.*(\n\|.*)*", table, page)
    PAGE.write_text(page)


if __name__ == "__main__":
    main()
