"""The encoders of the models that download nothing."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from primus.backends.diffusion.adapter import adapter_for
from primus.backends.diffusion.encoding import encoders_folder
from primus.backends.diffusion.wan.pipelines import WanEncoders
from tests.support.configs import resolved


@pytest.mark.slow
def test_whichever_rank_writes_the_tiny_encoders_they_are_the_same(tmp_path):
    def written(name):
        return encoders_folder(adapter_for(resolved(f"model=wan2.1_tiny data.cache_dir={tmp_path / name}")))

    dist.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
    try:
        by_second_rank = written("second")
    finally:
        dist.destroy_process_group()
    embeddings = [
        WanEncoders(each, torch.device("cpu")).caption("a café")["text"] for each in (by_second_rank, written("alone"))
    ]
    np.testing.assert_array_equal(*embeddings)
