"""Megatron's norm, clipping and copies with multi-tensor kernels that launch as Transformer Engine 2.17's do."""

import functools
import importlib

import pytest
import torch
import torch.distributed as dist

from primus.plugins import backend_of
from primus.training.patching import replaced
from primus.training.tensors import local_shard
from tests.support.configs import resolved
from tests.support.ranks import on_ranks
from tests.support.training import build

pytestmark = pytest.mark.slow
# Three ranks split a norm of 4 elements as 2, 2 and 0, and with a tied embedding the last weight is such a norm.
MODEL = (
    "backend=megatron model=qwen3_tiny model.dim=4 model.head_dim=4 model.n_layers=1 model.ffn_dim=12 "
    "model.tie_embeddings=true parallelism=fsdp train.seq_len=8 train.local_batch_size=1 train.global_batch_size=3 "
    "optimizer.max_grad_norm=0.001"
)
SLOTS, BLOCKS = {1: 110, 2: 64}, 320
"""What one launch has room for: tensors, by the number of lists, and chunks."""
SIZES = {
    "an empty one comes last": [3, 5, 0],
    "an empty one takes a launch's last slot": [*[2] * 63, 0, *[2] * 45, 0, 2, 2],
    "all are empty": [0, 0],
}


def launched_chunks(chunk_size, lists):
    """Yields what the kernel computes on. The loop decides to launch only while it is within a tensor's chunks."""
    if not lists[0]:
        raise RuntimeError("tensor_lists[0].size() is not > 0")
    waiting, slots = [], 0
    for number, tensors in enumerate(zip(*lists, strict=True), 1):
        if (slots := slots + 1) > SLOTS[len(lists)]:
            raise RuntimeError("an illegal memory access was encountered")
        for start in range(0, tensors[0].numel(), chunk_size):
            waiting.append([each.view(-1)[start : start + chunk_size] for each in tensors])
            ends_tensor = start + chunk_size >= tensors[0].numel()
            if len(waiting) == BLOCKS or (ends_tensor and (slots == SLOTS[len(lists)] or number == len(lists[0]))):
                yield from waiting
                waiting, slots = [], int(not ends_tensor)


def l2_norm(chunk_size, _, lists, per_tensor):
    return sum((chunk.square().sum() for (chunk,) in launched_chunks(chunk_size, lists)), torch.zeros(1)).sqrt(), None


def scale(chunk_size, _, lists, factor):
    for source, target in launched_chunks(chunk_size, lists):
        target.copy_(source * factor)


def norm_over_ranks(tensors):
    dist.all_reduce(total := sum(each.double().square().sum() for each in tensors))
    return total.sqrt().item()


def take_a_step():
    _, engine, loader = build(MODEL)
    gradients, norms = lambda: [local_shard(master.grad) for master in engine._masters()], {}

    def measure(*_):
        norms["unclipped"] = norm_over_ranks(gradients())
        return True

    engine.accepts = measure
    norms["reported"] = engine.step(loader.next_step()).grad_norm
    dist.all_reduce(ends_empty := torch.tensor(int(gradients()[-1].numel() == 0)))
    return norms | {"clipped": norm_over_ranks(gradients()), "ranks whose last shard is empty": ends_empty.item()}


def call_each_function(clipping, optimizer, sizes):
    weights = [torch.zeros(size) for size in sizes]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    gradients = [weight.grad for weight in weights]
    norm = clipping.get_grad_norm_fp32(gradients)
    clipping.clip_grad_by_total_norm_fp32(weights, 1.0, 4.0)
    optimizer._multi_tensor_copy_this_to_that(gradients, weights, torch.zeros(1, dtype=torch.int))
    return {"norm": norm, "clipped and copied": torch.cat(weights).tolist()}


def with_faulty_kernels(sizes):
    backend_of(config := resolved("backend=megatron")).load(config)
    clipping, optimizer = (
        importlib.import_module(f"megatron.core.optimizer.{name}") for name in ("clip_grads", "optimizer")
    )
    with (
        replaced(clipping, l2_norm_impl=l2_norm, multi_tensor_scale_impl=scale),
        replaced(optimizer, multi_tensor_scale_impl=scale),
    ):
        return call_each_function(clipping, optimizer, sizes) if sizes else take_a_step()


@functools.cache
def results():
    return on_ranks(3, with_faulty_kernels, {"a step": None, **SIZES}, preload="torchtitan megatron")


def test_a_step_in_which_a_rank_has_empty_shards_has_the_whole_norm_and_is_clipped():
    step = results()["a step"]
    assert step["ranks whose last shard is empty"] == 1
    assert step["reported"] == pytest.approx(step["unclipped"], rel=1e-5)
    assert step["clipped"] == pytest.approx(0.001, rel=1e-4)


@pytest.mark.parametrize("name", SIZES)
def test_every_element_is_counted_scaled_and_copied_wherever_the_empty_shards_are(name):
    found, elements = results()[name], sum(SIZES[name])
    assert found["norm"] == pytest.approx((3 * elements) ** 0.5)
    assert found["clipped and copied"] == pytest.approx([0.25] * elements)
