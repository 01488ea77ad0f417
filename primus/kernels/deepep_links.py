"""DeepEP's exchanges between ranks: through Primus-Turbo's buffer, or as local copies among mirrored ranks."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from primus.kernels.deepep_limits import NODE_RANKS, compute_units


class TurboLink:
    """Primus-Turbo's buffer, which the ranks of a node share as memory, and other nodes reach through rocSHMEM."""

    def __init__(self, group: dist.ProcessGroup, dim: int) -> None:
        from primus_turbo.pytorch.deep_ep import Buffer

        ranks, row_bytes = group.size(), 2 * dim
        Buffer.set_num_sms(compute_units(ranks))
        queues = Buffer.get_dispatch_config(ranks), Buffer.get_combine_config(ranks)
        in_node = max(each.get_nvl_buffer_size_hint(row_bytes, ranks) for each in queues)
        # A build without rocSHMEM raises an error if it is even asked for this size.
        across = max(each.get_rdma_buffer_size_hint(row_bytes, ranks) for each in queues) if ranks > NODE_RANKS else 0
        # Its destructor would wait for all ranks, and so hold up a job in which one has failed.
        self._buffer = Buffer(group, in_node, across, explicitly_destroy=True)

    def dispatch(self, tokens: Tensor, scores: Tensor, chosen: Tensor, experts: int, most: int) -> tuple[Any, ...]:
        """Returns `most` rows that begin with the arriving tokens, their scores and choices, and a handle.

        A choice counts from this rank's first expert. It is -1 for another rank's expert, and in a row without a token.
        """
        per_rank, per_node, per_expert, is_in_rank, _ = self._buffer.get_dispatch_layout(chosen, experts)
        rows, choices, weights, _, handle, _ = self._buffer.dispatch(
            tokens,
            num_tokens_per_rank=per_rank,
            num_tokens_per_rdma_rank=per_node,
            is_token_in_rank=is_in_rank,
            num_tokens_per_expert=per_expert,
            topk_idx=chosen,
            topk_weights=scores,
            num_worst_tokens=most,
        )
        return rows, weights, choices, handle

    def dispatch_again(self, tokens: Tensor, handle: Any) -> Tensor:
        return self._buffer.dispatch(tokens, handle=handle)[0]

    def combine(self, rows: Tensor, handle: Any, weights: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """Returns each token's sum over the ranks that it went to, of their rows and of any `weights`."""
        return self._buffer.combine(rows, handle, topk_weights=weights)[:2]

    def close(self) -> None:
        self._buffer.destroy()


class MirroredLink:
    """The link of a rank whose peers are mirror images: it receives from each what it would send to that peer."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._ranks = group.size()

    def dispatch(self, tokens: Tensor, scores: Tensor, chosen: Tensor, experts: int, most: int) -> tuple[Any, ...]:
        local, count = experts // self._ranks, len(tokens)
        is_there = chosen // local == torch.arange(self._ranks, device=chosen.device)[:, None, None]
        stays, order = is_there.any(2).logical_not_().flatten().byte().sort(stable=True)
        sources, is_there = order % count, is_there.flatten(0, 1)[order]
        handle = sources, sources + count * stays.long(), count
        return tokens[sources], scores[sources] * is_there, torch.where(is_there, chosen[sources] % local, -1), handle

    def dispatch_again(self, tokens: Tensor, handle: Any) -> Tensor:
        return tokens[handle[0]]

    def combine(self, rows: Tensor, handle: Any, weights: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        _, targets, count = handle

        def total(values: Tensor) -> Tensor:  # the rows without a token go to the second half
            return values.new_zeros(2 * count, values.shape[1]).index_add_(0, targets, values)[:count].clone()

        return total(rows), None if weights is None else total(weights)


Link = TurboLink | MirroredLink
_open: dict[tuple[int, ...], TurboLink] = {}
"""The links by their rows' width and their ranks. rocSHMEM starts once in a process, so its engines share a link."""


def link_for(group: dist.ProcessGroup, dim: int) -> Link:
    """Returns the link among the group's ranks, which all call this together."""
    if dist.get_backend(group) == "mirror":
        return MirroredLink(group)
    if (key := (dim, *dist.get_process_group_ranks(group))) not in _open:
        _open[key] = TurboLink(group, dim)
    return _open[key]


def close_links() -> None:
    """Frees the links' buffers. All ranks call it together."""
    while _open:
        _open.popitem()[1].close()
