"""Chooses how many samples a GPU takes in one forward pass, where neither the user nor a recipe has."""

from collections.abc import Collection
from operator import attrgetter

from primus.config.convert import updated
from primus.config.schema import Config, Request, RunConfig
from primus.plan.batch import PASS_TOKENS, is_fine_tune
from primus.plan.derive import variation
from primus.plan.memory import ROOMY, memory_of
from primus.plan.tunable import AUTO, BATCH, CHECKPOINT, LIGHTER, POLICY, SPLIT, untuned
from primus.plugins import backend_of
from primus.runs.folder import RunFolder
from primus.runs.result import read_result
from primus.runs.tuning import given_at_any_start


def with_pass_size(request: Request, typed: Collection[str], earlier: RunConfig | None) -> Request:
    """Returns the request with a fine-tune's local batch and automatic policy, or with those that a stored run has.

    `typed` has the keys that the user gave at this start. The choice does not depend on `tune`, since an auxiliary loss
    makes the local batch part of what is learnt.
    """
    config = request.config
    if config.on_cpu or config.unit != "tokens" or config.branch.parent:
        return request
    picks_policy = is_fine_tune(config) and backend_of(config).shares_step and not any(key in typed for key in POLICY)
    is_given = config.plan.auto_batch or any(key in typed for key in SPLIT)
    if earlier and config.train.global_batch_size:
        changes = {AUTO: True} if picks_policy and earlier.plan.auto_checkpoint else {}
        kept = {} if is_given else _as_it_began(config, earlier)
        return Request(updated(config, changes | kept), request.given)
    if not is_fine_tune(config):
        return request
    config = updated(config, {AUTO: True} if picks_policy else {})
    return Request(updated(config, {} if is_given else {BATCH: _fitting(request)}), request.given)


def _as_it_began(config: Config, earlier: RunConfig) -> dict[str, int]:
    """Returns the local batch that the run took by default, which a later release may choose differently."""
    job = attrgetter("hw.name", "precision.name", "train.seq_len")
    was_given = not {*SPLIT}.isdisjoint(given_at_any_start(read_result(RunFolder(config.folder))))
    return {BATCH: untuned(earlier).train.local_batch_size} if job(config) == job(earlier) and not was_given else {}


def _fitting(request: Request) -> int:
    """Returns the samples that make up a usual pass, or fewer if even full recomputation leaves no room for them."""
    config = request.config
    size = max(1, PASS_TOKENS * config.parallelism.cp // config.train.seq_len)
    leanest = {} if CHECKPOINT in request.given else {CHECKPOINT: "full", LIGHTER: 0}
    while size > 1 and (tried := variation(request, leanest | {BATCH: size})) and not memory_of(tried).within(ROOMY):
        size //= 2
    return size
