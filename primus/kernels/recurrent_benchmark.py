"""Checks and times the kernels of `kernels.recurrent` against plain PyTorch, at the shapes that a rank's scans have."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import softplus

from primus.config.schema import RunConfig
from primus.kernels.benchmark import KernelTiming, time_kernels
from primus.kernels.comparison import Compute
from primus.kernels.head_shares import head_shares
from primus.kernels.packed_attention import example_positions
from primus.kernels.recurrent.scans import gated_delta_rule, state_space_scan
from primus.kernels.recurrent.shapes import PLAIN, Scan, scan_of


def time_recurrent(config: RunConfig, names: list[str], device: torch.device) -> dict[str, KernelTiming]:
    scan, size = scan_of(config), (config.train.local_batch_size, config.train.seq_len)
    assert scan is not None
    shares = head_shares(scan.heads, scan.groups, config.parallelism.cp)
    scan = scan._replace(heads=shares.heads, groups=shares.kv_heads)
    load = partial(scan_kernel, scan, example_positions(*size, device) if config.isolates_documents else None)
    inputs = scan_inputs(scan, *size, getattr(torch, config.precision.dtype), device)
    return time_kernels(names, load, load(PLAIN), inputs)


def scan_inputs(scan: Scan, batch: int, tokens: int, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """Returns queries, keys, values and two gates. All have one type, since that sets each gradient's tolerance."""
    keys, decays = (scan.groups, scan.key_size), (scan.heads, scan.key_size if scan.rule == "delta_by_channel" else 1)
    draw = partial(torch.randn, dtype=dtype, device=device, generator=torch.Generator(device))
    return [draw(batch, tokens, *each) for each in (keys, keys, (scan.heads, scan.value_size), decays, (scan.heads,))]


def scan_kernel(scan: Scan, positions: Tensor | None, name: str) -> Compute:
    """Returns the named kernel as a function of `scan_inputs`. Some heads forget within a chunk, and others do not."""

    def compute(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, write: Tensor) -> Tensor:
        rate = -torch.logspace(-2, 0, scan.heads, device=v.device)
        if scan.rule == "mamba2":
            return state_space_scan(name, positions, v, softplus(decay.float()[..., 0] + write), k, q, rate)
        return gated_delta_rule(name, positions, q, k, v, softplus(decay.float()) * rate[:, None], write.sigmoid())

    return compute
