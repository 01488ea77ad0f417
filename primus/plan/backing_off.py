"""Picks the settings that a run tries next after it has run out of memory."""

from collections.abc import Collection, Sequence

from primus.config.schema import RunConfig
from primus.plan.contenders import leaner, leanest
from primus.plan.memory import memory_of
from primus.plan.tunable import DISPATCH, settings_at
from primus.runs.tuning import Settings

LEANER_SHARES = (0.92, 0.85, 0.7)
"""The share of its estimated memory that each back-off of one start keeps at most. The next takes the leanest."""


def next_settings(
    config: RunConfig, keys: Collection[str], too_large: Sequence[Settings], *, chose_deepep: bool
) -> Settings | None:
    """Returns leaner values of the open keys, or None if there are none.

    `too_large` has the settings that ran out earlier in this start. The estimate has just proved wrong, so the leanest
    settings are tried even if it sees no gain in them.
    """
    memory, own = memory_of(config), settings_at(config, keys)
    options = [settings_at(leanest(config, keys), keys)]
    if len(too_large) < len(LEANER_SHARES):
        below_gib = memory.runtime_gib + LEANER_SHARES[len(too_large)] * (memory.total_gib - memory.runtime_gib)
        options.insert(0, leaner(config, keys, below_gib) or own)
    if untried := [each for each in options if each not in (own, *too_large)]:
        return untried[0]
    # DeepEP's buffers were let in by an estimate too.
    return own | {DISPATCH: "all_to_all"} if chose_deepep and config.kernels.dispatch == "auto" else None
