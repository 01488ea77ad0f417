"""A checkpoint holds the separate layers, whether or not the run fuses their projections."""

import tempfile

import pytest
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from primus.worker.checkpoint.state import saved_state
from tests.support.configs import SMALL
from tests.support.ranks import on_ranks
from tests.support.training import build

LINE = f"{SMALL} train.global_batch_size=4"
CASES = {
    "to separate layers under tp": ("train.fuse_projections=true", "parallelism.tp=2"),
    "from separate layers": ("parallelism=ddp", "train.fuse_projections=true"),
}


def save_and_go_on(lines):
    (_, first, loader), (_, second, other_loader) = (build(f"{LINE} {line}") for line in lines)
    first.step(loader.next_step())
    other_loader.next_step()
    with tempfile.TemporaryDirectory() as scratch:
        dist.broadcast_object_list(folder := [scratch])
        dcp.save(saved_state(first), checkpoint_id=folder[0])
        dcp.load(saved_state(second), checkpoint_id=folder[0])
        dist.barrier()
    second.resume_at(1)
    return [
        {
            "shapes": {name: list(each.shape) for name, each in saved_state(engine).items()},
            "tensors": len(list(engine._parts[0].parameters())),
            "losses": [engine.step(batches.next_step()).loss for _ in range(3)],
        }
        for engine, batches in ((first, loader), (second, other_loader))
    ]


@pytest.mark.thorough
def test_a_checkpoint_moves_between_fused_and_separate_layers_with_its_optimizer_state():
    results = on_ranks(2, save_and_go_on, CASES)
    for first, second in (results[name] for name in CASES):
        assert sorted([first["tensors"], second["tensors"]]) == [3 + 2 * 6, 3 + 2 * 9]
        assert first["shapes"] == second["shapes"]
        assert first["losses"] == pytest.approx(second["losses"], rel=1e-5)
