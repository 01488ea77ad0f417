"""Holds the planner against the published runs, and prints the table and the fit that docs/reference/planner.md shows.

python -m benchmarks.planner
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from primus.config.compose import compose
from primus.config.groups import Catalog
from primus.config.overrides import expand
from primus.config.schema import RunConfig
from primus.plan.derive import describe_layout
from primus.plan.memory import Memory, estimated_memory, measurable_gib
from primus.plan.published import PublishedRun, published_runs
from primus.plan.resolve import resolve
from primus.plan.speed import Efficiency, Ideal, ideal_step, step_seconds

Timing = tuple[Ideal, float]
"""A step at the hardware's peaks, and the seconds that it really took."""


@dataclass(frozen=True)
class Comparison:
    run: PublishedRun
    config: RunConfig
    memory: Memory
    tokens_per_second: float | None
    """Estimated with efficiencies fitted to all the other runs."""

    @property
    def memory_error(self) -> float | None:
        return _error(measurable_gib(self.config, self.memory), self.run.peak_memory_gib)

    @property
    def speed_error(self) -> float | None:
        return _error(self.tokens_per_second, self.run.tokens_per_second_per_device)


def _error(estimate: float | None, measured: float | None) -> float | None:
    return estimate / measured - 1 if estimate and measured else None


def config_of(run: PublishedRun) -> RunConfig:
    words = [f"{key}={value}" for key, value in run.settings.items()]
    (overrides,) = expand([*words, "task=plan"], Catalog(), multirun=False)
    return resolve(compose(overrides, Catalog(), lambda: "cpu")).config


def tokens_per_device(config: RunConfig) -> float:
    return config.global_batch_size * config.train.seq_len / config.world_size


def timings(runs: Sequence[PublishedRun]) -> dict[int, Timing]:
    speeds = {index: run.tokens_per_second_per_device for index, run in enumerate(runs)}
    configs = {index: (config_of(runs[index]), speed) for index, speed in speeds.items() if speed}
    return {
        index: (ideal_step(config), tokens_per_device(config) / speed) for index, (config, speed) in configs.items()
    }


def fit(measured: Sequence[Timing]) -> Efficiency:
    """Fits the efficiencies by least squares on the logarithm of the time, with a pattern search from one half."""

    def misfit(shares: Efficiency) -> float:
        return sum(math.log(step_seconds(ideal, shares) / seconds) ** 2 for ideal, seconds in measured)

    best, stride = Efficiency(*[0.5] * len(Efficiency._fields)), 0.16
    while stride > 0.002:
        moves = [
            best._replace(**{name: min(1.0, share * math.exp(move))})
            for name, share in best._asdict().items()
            for move in (-stride, stride)
        ]
        nearby = min(moves, key=misfit)
        best, stride = (nearby, stride) if misfit(nearby) < misfit(best) else (best, stride / 2)
    return best


def compare() -> list[Comparison]:
    runs = published_runs()
    measured = timings(runs)
    comparisons = []
    for index, run in enumerate(runs):
        config, speed = config_of(run), None
        if index in measured:
            others = fit([timing for other, timing in measured.items() if other != index])
            speed = tokens_per_device(config) / step_seconds(measured[index][0], others)
        comparisons.append(Comparison(run, config, estimated_memory(config), speed))
    return comparisons


def median_error(errors: Sequence[float | None]) -> float:
    return statistics.median(abs(error) for error in errors if error is not None)


def table(comparisons: Sequence[Comparison]) -> str:
    names = ["Model", "GPUs", "Precision", "Layout", "Batch", "Settings", "GiB", "Planned", "Tokens/s", "Planned"]
    rows = [names, ["---"] * len(names), *map(_row, comparisons)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _row(each: Comparison) -> list[str]:
    config, run, train = each.config, each.run, each.config.train
    native = ["async TP" if value is True else str(value) for value in config.backend.overrides.values()]
    settings = [train.activation_checkpoint, f"{train.loss} loss", *["eager"] * (not train.compile)]
    planned = f"{measurable_gib(config, each.memory):.1f}"
    return [
        config.model.name,
        f"{config.world_size} {config.hw.name}{'*' * (config.hw.memory_gib == 95)}",
        config.precision.name + "+gather" * config.precision.all_gather,
        describe_layout(config.parallelism).replace("dp_shard", "fsdp"),
        f"{train.local_batch_size} x {train.seq_len}",
        ", ".join(settings + [word for word in native if not word.isdigit()]) + "†" * bool(run.differs),
        "out of memory" if run.out_of_memory else f"{run.peak_memory_gib or ''}",
        planned if run.out_of_memory else _with_error(planned, each.memory_error),
        f"{run.tokens_per_second_per_device:,.0f}" if run.tokens_per_second_per_device else "",
        _with_error(f"{each.tokens_per_second or 0:,.0f}", each.speed_error),
    ]


def _with_error(figure: str, error: float | None) -> str:
    if error is None:
        return ""
    return f"**{figure} ({error:+.0%})**" if abs(error) > 0.15 else f"{figure} ({error:+.0%})"


def main() -> None:
    comparisons = compare()
    print(table(comparisons))
    print(f"\nMedian error of memory: {median_error([each.memory_error for each in comparisons]):.1%}")
    print(f"Median error of speed, each left out: {median_error([each.speed_error for each in comparisons]):.1%}")
    shares = fit(list(timings(published_runs()).values()))
    print("Fitted to all:", ", ".join(f"{name}={share:.2f}" for name, share in shares._asdict().items()))


if __name__ == "__main__":
    main()
