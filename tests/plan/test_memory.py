"""The planner's tensors, held against PyTorch's own memory tracker on real steps."""

import functools
from collections import Counter

import pytest

from primus.plugins import backend_of
from tests.plan import tracker
from tests.support.configs import resolved
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.slow
IN_A_FAKE_GROUP = [*tracker.spread(0, 24, tracker.ANY_RANKS), *tracker.policies(), *tracker.accumulations()]
IN_A_FAKE_GROUP.append(
    "model=llama3_tiny model.dim=128 model.n_layers=6 model.ffn_dim=448 model.vocab_size=256 gpus_per_node=8 "
    "train.seq_len=256 train.local_batch_size=2 precision=fp8 precision.dtype=bfloat16 train.activation_checkpoint=full"
)
IN_A_FAKE_GROUP += tracker.optimizers()
ON_REAL_RANKS = list(tracker.spread(1, 6, tracker.TWO_REAL_RANKS))
STATES = [
    ("", 8, 8),
    ("optimizer.algorithm=muon", 4, 8),
    ("optimizer.state_dtype=bfloat16", 4, 4),
    ("optimizer.algorithm=muon optimizer.state_dtype=bfloat16", 2, 4),
]


@functools.cache
def tracked(ranks):
    function, lines = (
        (tracker.track_in_fake_group, IN_A_FAKE_GROUP) if ranks == 1 else (tracker.track_fullest_rank, ON_REAL_RANKS)
    )
    return on_ranks(ranks, function, dict(zip(lines, lines, strict=True)))


@pytest.mark.thorough
@pytest.mark.parametrize("line", IN_A_FAKE_GROUP + ON_REAL_RANKS, ids=range(len(IN_A_FAKE_GROUP + ON_REAL_RANKS)))
def test_the_planned_tensors_are_within_five_percent_of_the_tracked_peak(line):
    config, measured = resolved(line), tracked(2 if line in ON_REAL_RANKS else 1)[line]["peak"]
    assert backend_of(config).tensors(config).alive == pytest.approx(measured, rel=0.05), line


@pytest.mark.thorough
@pytest.mark.parametrize("line", list(tracker.accumulations()), ids=range(6))
def test_a_step_that_accumulates_sends_the_planned_collectives(line):
    config, sent = resolved(line), Counter(op for op, _, elements in tracked(1)[line]["messages"] if elements > 1)
    planned = Counter(each.op for each in backend_of(config).collectives(config) for _ in range(each.calls))
    assert sent == planned


@pytest.mark.thorough
@pytest.mark.parametrize("line", [line for line in tracker.optimizers() if "deepseek" not in line], ids=range(4))
def test_muon_sends_the_planned_all_to_alls(line):
    sent = [elements for op, _, elements in tracked(1)[line]["messages"] if op == "all_to_all"]
    planned = [each for each in backend_of(resolved(line)).collectives(resolved(line)) if each.op == "all_to_all"]
    assert len(sent) == sum(each.calls for each in planned)
    assert max(sent, default=0) == sum(each.elements for each in planned)  # on the way there, an owner keeps its own


@pytest.mark.parametrize(("layout", "is_smaller"), [("gpus_per_node=1", False), ("parallelism=ddp", False), ("", True)])
def test_fp8_all_gather_saves_memory_only_where_torchtitan_turns_it_on(layout, is_smaller):
    """The weights stay gathered here. A step that gathers them again keeps their FP8 shards, which costs memory."""
    line = "model=llama3_8b hw=mi355x precision=fp8 task=plan tune=false train.keep_gathered=true"
    line += f" {layout} precision.all_gather="
    on, off = (backend_of(config := resolved(line + value)).tensors(config).alive for value in ("true", "false"))
    assert (on < off) == is_smaller


@pytest.mark.parametrize("backend", ["torchtitan", "transformers", "megatron"])
@pytest.mark.parametrize(("line", "of_blocks", "of_others"), STATES)
def test_the_optimizers_state_takes_its_bytes_for_each_parameter(backend, line, of_blocks, of_others):
    blocks, others = 32 * 218_112_000, 8_030_261_248 - 32 * 218_112_000  # Llama 3.1 8B's
    config = resolved(f"model=llama3_8b hw=mi355x backend={backend} task=plan {line}")
    expected = (of_blocks * blocks + of_others * others) / 8
    assert backend_of(config).tensors(config).optimizer == pytest.approx(expected, rel=1e-3)
