"""With scales from the current tensor, the fused block computes what TorchTitan's block does on torchao's layers."""

import functools

import pytest
import torch

from primus.config.convert import updated
from primus.kernels.comparison import forward_and_backward, relative_error
from primus.plugins import backend_of
from primus.training.fp8.linear import use_fused_operators
from primus.training.tensors import trained_weights
from tests.support.configs import SMALL, resolved
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.slow
# The weights are laid out for two FSDP ranks. 3 x 40 tokens are no multiple of 16, as an FP8 GEMM would need.
LINE = f"{SMALL} precision=fp8_delayed train.fuse_projections=true gpus_per_node=2 train.local_batch_size=3"
CASES = {
    "llama": ("", "none", [True, True]),
    "llama, in halves": ("", "attention", [True, True]),
    "llama, packed": ("data=text data.path=README.md data.isolate_documents=true", "gemms", [True, True]),
    "qwen3": ("model=qwen3_tiny", "none", [True, True]),
    "qwen3, in halves": ("model=qwen3_tiny", "gemms", [True, True]),
    "latent attention": ("model=deepseek_v3_tiny model.moe.n_dense_layers=1", "projections", [False, True]),
    "keys too narrow to fuse": ("model.n_heads=8 model.n_kv_heads=2 gpus_per_node=4", "none", [False, True]),
}


def against_torchao(case):
    line, policy, _ = case
    delayed = updated(resolved(f"{LINE} {line}"), {"train.seq_len": 40})
    backend_of(delayed).load(delayed)
    from primus.backends.torchtitan import blocks, fast_paths

    config, device = updated(delayed, {"precision.delayed": False}), torch.device("cpu")
    torch.manual_seed(0)
    job = fast_paths.job_config(config)
    _, plain = next(fast_paths._one_block_models(delayed, job, device))
    stock, fused = (next(iter(fast_paths._converted(plain, config, job).layers.values())) for _ in range(2))
    use_fused_operators(fused, config, "inductor")
    blocks.split_in_halves(fused, config)
    fused.policy, weights = policy, trained_weights(stock)
    inputs = [fast_paths._hidden_states(config, stock, device)]
    got, wanted = (
        forward_and_backward(functools.partial(fast_paths._run, config, plain.rope, each), inputs, [*weights.values()])
        for each in (fused, stock)
    )
    return {"fuses": fused.fuses, "errors": list(map(relative_error, got, wanted))}


@functools.cache
def results():
    return on_ranks(1, against_torchao, CASES)


@pytest.mark.parametrize("name", CASES)
def test_the_output_and_every_gradient_are_torchaos(name):
    """A few values round the other way. Casting with another scale would be off by about 5%."""
    assert results()[name]["fuses"] == CASES[name][2]
    assert max(results()[name]["errors"]) < 5e-3
