"""Small jobs for the software GPU, and what a step of any of them is allowed to wait for."""

import torch.distributed as dist

from benchmarks.hollow import count_step_here

JOB = "gpus_per_node=1 train.steps=3 train.compile=false kernels.attention=sdpa train.local_batch_size=2"
LLAMA = f"{JOB} model.n_layers=2 train.seq_len=64"
DEEPSEEK = f"{JOB} model=deepseek_v3_tiny model.n_layers=2 train.seq_len=64"
WAN = f"{JOB} model=wan2.2_tiny"
USUAL_WAITS = 2
"""The loop reads the step's loss and gradient norm, and then whether any rank was asked to stop."""


def check_step(counts, waits=USUAL_WAITS):
    assert counts.host_waits <= waits, f"the host waited for the device {counts.host_waits} times: {counts.waits}"
    assert not counts.cpu_collectives, f"a step gave CPU tensors to collectives: {counts.cpu_collectives}"


def mirrored_step(case):
    """Counts a command's step inside `on_ranks`, as `Primus` or `stock`, with its other ranks mirrored."""
    dist.destroy_process_group()
    return count_step_here(*case).to_json()
