"""How far the planner was from the published runs that are like a given run."""

import functools
import statistics
from typing import Any, Literal, NamedTuple

from primus.config.schema import RunConfig
from primus.plan.efficiency import expected_attention, fitted
from primus.plugins import backend_of

Figure = Literal["speed", "memory"]


class Likeness(NamedTuple):
    """What runs must have in common for the planner's error on one to say something about the other."""

    gpu: str
    attention: str
    model: str
    lora: bool
    te_experts: bool
    """Whether the model has routed experts that are Transformer Engine's, which have an efficiency of their own."""


def likeness_of(config: RunConfig) -> Likeness:
    kind = "diffusion" if config.unit != "tokens" else "moe" if config.model.n_moe_layers else "dense"
    te_experts = kind == "moe" and backend_of(config).uses_transformer_engine
    return Likeness(config.hw.name, expected_attention(config), kind, bool(config.lora.rank), te_experts)


def traits_of(config: RunConfig) -> list[str]:
    """Returns what else about a run bears on the error, in the words that a plan uses."""
    layout = config.parallelism
    unusual = {
        "several nodes": config.nodes > 1,
        "TP": layout.tp > 1,
        "PP": layout.pp > 1,
        "CP": layout.cp > 1,
        "train.compile=false": not config.train.compile,
        "Muon": config.optimizer.algorithm == "muon",
    }
    usual = [_backend(config), f"precision={config.precision.name}", f"train.loss={config.train.loss}"]
    return usual + [trait for trait, holds in unusual.items() if holds]


def _backend(config: RunConfig) -> str:
    return f"backend={config.backend.name}"


def accuracy_of(config: RunConfig, figure: Figure) -> dict[str, Any]:
    """Returns the planner's errors in one figure, on the published runs like this one, as a plan's JSON has them.

    The errors are None if no run is like it. `unlike` lists the run's traits that none of those runs had.
    """
    likeness, runs = likeness_of(config)._asdict(), _runs_with(figure)
    if figure == "memory":  # the attention kernels all keep the same tensors
        del likeness["attention"]
    like = [run for run in runs if likeness.items() <= run.items()]
    unlike = [trait for trait in traits_of(config) if like and all(trait not in run["traits"] for run in like)]
    if all(_backend(config) not in run["traits"] for run in runs):  # nothing has tested this backend's estimates
        like, unlike = [], [_backend(config)]
    errors = [abs(run[figure]) for run in like]
    return {
        "like": likeness,
        "runs": len(like),
        "sources": len({run["source"] for run in like}),
        "median_error": statistics.median(errors) if errors else None,
        "worst_error": max(errors, default=None),
        "unlike": unlike,
    }


@functools.cache
def _runs_with(figure: Figure) -> list[dict[str, Any]]:
    return [run for run in fitted()["runs"] if figure in run]
