import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from primus.training.collectives.units import units_of
from primus.training.fsdp import Meshes, shard_model
from tests.support.configs import resolved


@pytest.fixture
def meshes():
    """Returns the meshes of rank 0 of four, which spread the experts in pairs."""
    dist.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
    of_experts = init_device_mesh("cpu", (2, 2), mesh_dim_names=("expert_shard", "ep"))
    weights = init_device_mesh("cpu", (4,), mesh_dim_names=("dp_shard",))
    yield Meshes(weights, None, of_experts["ep"], of_experts["expert_shard"])
    dist.destroy_process_group()


def test_frozen_experts_that_are_held_whole_do_not_decide_which_ranks_gather_their_adapters(meshes):
    experts = nn.Module()
    experts.frozen = nn.Parameter(torch.zeros(4, 8, 8), requires_grad=False)
    experts.adapter = nn.Parameter(torch.zeros(4, 2, 8))
    root = nn.Sequential(nn.Sequential(experts))
    shard_model(root, root, resolved("hw=cpu"), meshes, replicated=[experts.frozen], experts=[experts])
    listed = [weight for unit in units_of(root) for weight in unit.weights]
    assert [(each.name, dist.get_process_group_ranks(each.shards)) for each in listed] == [("adapter", [0, 2])]
