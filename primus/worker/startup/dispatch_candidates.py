"""Decides whether `kernels.dispatch=auto` may try DeepEP, whose buffers the run's plan did not count."""

from primus.config.convert import updated
from primus.kernels import deepep
from primus.kernels.catalog import is_installed
from primus.plan.memory import ROOMY, memory_of
from primus.plugins import task_of
from primus.worker.rank import Rank


def within_reach(rank: Rank, names: list[str]) -> list[str]:
    """Returns the candidates, without DeepEP if it would not fit or cannot be tried. All ranks call it together."""
    config, others = rank.config, [name for name in names if name != "deepep"]
    if config.kernels.dispatch != "auto" or others == names:
        return names
    memory = memory_of(updated(config, {"kernels.dispatch": "deepep"}))
    if task_of(config).mirrors:
        reason: str | None = "mirrored ranks cannot show which is faster"
    elif not memory.within(ROOMY):
        reason = f"its worst-case buffers would bring the run to about {memory.total_gib:,.0f} GiB on each GPU"
    else:
        reason = deepep.why_unavailable() if is_installed("turbo") else "Primus-Turbo is not installed"
    if reason := next(filter(None, rank.world.gather(reason)), None):
        rank.say(f"kernels.dispatch is all_to_all. DeepEP is not tried: {reason}.")
    return others if reason else names
