"""What is derived, and from what."""

import pytest

from tests.support.configs import plan, resolved


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("gpus_per_node=4", (1, 4, 1)),
        ("gpus_per_node=4 parallelism=ddp", (4, 1, 1)),
        ("gpus_per_node=4 parallelism=hsdp", (2, 2, 1)),
        ("hw=mi300x nodes=4 parallelism=hsdp", (4, 8, 1)),
        ("hw=mi300x nodes=4 parallelism=fsdp_tp", (1, 16, 1)),
        ("hw=mi300x nodes=4 model=deepseek_v3_16b", (1, 32, 8)),
        ("gpus_per_node=6 model=deepseek_v3_tiny", (1, 6, 2)),
    ],
)
def test_open_degrees_take_the_ranks_that_are_left(line, expected):
    layout = resolved(f"{line} dry_run=true").parallelism
    assert (layout.dp_replicate, layout.dp_shard, layout.ep) == expected


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", (8, 1, 16)),
        ("train.grad_accum=3", (8, 3, 48)),
        ("train.global_batch_size=64", (8, 4, 64)),
        ("train.global_batch_size=20", (5, 2, 20)),
        ("train.global_batch_size=64 train.local_batch_size=2", (2, 16, 64)),
        ("train.global_batch_size=64 train.grad_accum=2", (16, 2, 64)),
    ],
)
def test_whatever_was_not_given_gives_way_to_the_global_batch(line, expected):
    train = resolved(f"gpus_per_node=2 {line}").train
    assert (train.local_batch_size, train.grad_accum, train.global_batch_size) == expected


def test_a_recipe_keeps_its_work_per_gpu_when_nodes_are_added():
    line = "model=llama3_70b hw=mi355x precision=fp8 dry_run=true"
    assert [resolved(f"{line} nodes={nodes}").global_batch_size for nodes in (1, 3, 4)] == [96, 288, 384]


def test_fp8_warns_when_emulated_or_uncompiled():
    assert "emulated" in plan("precision=fp8").notes[0]
    assert "slower than BF16" in plan("precision=fp8 hw=mi300x train.compile=false dry_run=true").notes[0]
