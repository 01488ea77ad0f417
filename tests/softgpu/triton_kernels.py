"""Kernels in Triton's own language, which only a process with a GPU can import."""

import triton
import triton.language as tl


@triton.jit
def ragged_sums(values, lengths, sums, total, rows, width: tl.constexpr, block: tl.constexpr):
    """Its programs return early, loop for different lengths, and add to one address."""
    row = tl.program_id(0)
    if row >= rows:
        return
    length, found = tl.load(lengths + row), tl.zeros([block], tl.float32)
    for start in range(0, length, block):
        places = start + tl.arange(0, block)
        found += tl.load(values + row * width + places, places < length, 0)
    tl.store(sums + row, tl.sum(found))
    tl.atomic_add(total, tl.sum(found))


@triton.jit
def product(a, b, out, size: tl.constexpr):
    places = tl.arange(0, size)[:, None] * size + tl.arange(0, size)[None, :]
    tl.store(out + places, tl.dot(tl.load(a + places), tl.trans(tl.load(b + places))))


@triton.jit
def copy(source, target, size: tl.constexpr):
    tl.store(target + tl.arange(0, size), tl.load(source + tl.arange(0, size)))


@triton.jit
def holds_too_much(values, size: tl.constexpr):
    """Every value is needed again after a sum over them all, so a wave must hold more than its registers can."""
    places = tl.arange(0, size)
    block = tl.load(values + places)
    tl.store(values + places, block / tl.sum(block))


@triton.jit
def promises_runs_of_eight(values, run: tl.constexpr):
    """It skips every other run of values, and tells the compiler that the runs are 8 long."""
    lane = tl.arange(0, 64)
    tl.store(values + tl.max_contiguous(lane // run * run + lane, 8), 1.0)
