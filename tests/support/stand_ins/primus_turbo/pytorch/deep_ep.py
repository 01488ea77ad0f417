"""DeepEP's buffer, after primus_turbo/pytorch/deep_ep/buffer.py and the checks in csrc/pytorch/deep_ep/deep_ep.cpp.

Gloo carries the values between the hosts. As in DeepEP, tokens arrive in the order of their ranks.
"""

from typing import NamedTuple

import torch
import torch.distributed as dist
from stand_in_launch import launch, on_host

# fmt: off


class Config(NamedTuple):
    num_sms: int

    def get_nvl_buffer_size_hint(self, hidden_bytes, num_ranks):
        return self.num_sms // 2 * min(num_ranks, 8) * 256 * (hidden_bytes + 2048)

    def get_rdma_buffer_size_hint(self, hidden_bytes, num_ranks):
        raise RuntimeError("rocSHMEM is disabled during compilation")


class Buffer:
    num_sms = 20
    alive = 0

    def __init__(
        self, group, num_nvl_bytes=0, num_rdma_bytes=0, low_latency_mode=False, num_qps_per_rank=24,
        allow_nvlink_for_low_latency_mode=True, allow_mnnvl=False, explicitly_destroy=False,
    ):
        assert (group.size() in (2, 4, 8), num_rdma_bytes, low_latency_mode) == (True, 0, False)
        self.rank, self.group_size, self.num_nvl_bytes = group.rank(), group.size(), num_nvl_bytes
        self.explicitly_destroy = explicitly_destroy
        ranks = dist.get_process_group_ranks(group)
        self._peers = dist.new_group(ranks, backend="gloo", use_local_synchronization=True)
        Buffer.alive += 1

    def destroy(self):
        assert self.explicitly_destroy
        Buffer.alive, self._peers = Buffer.alive - 1, None

    @staticmethod
    def set_num_sms(new_num_sms):
        assert new_num_sms % 2 == 0
        Buffer.num_sms = new_num_sms

    @staticmethod
    def get_dispatch_config(num_ranks):
        return Config(Buffer.num_sms)

    get_combine_config = get_dispatch_config

    def get_dispatch_layout(
        self, topk_idx, num_experts, previous_event=None, async_finish=False, allocate_on_comm_stream=False
    ):
        assert (topk_idx.dtype, topk_idx.is_contiguous(), num_experts % self.group_size) == (torch.int64, True, 0)

        def compute(chosen):
            is_in_rank = (chosen[..., None] // (num_experts // self.group_size) == torch.arange(self.group_size)).any(1)
            return is_in_rank.sum(0), chosen.flatten().bincount(minlength=num_experts), is_in_rank

        outputs = [topk_idx.new_empty(size, dtype=torch.int32) for size in (self.group_size, num_experts)]
        outputs.append(topk_idx.new_empty(len(topk_idx), self.group_size, dtype=torch.bool))
        per_rank, per_expert, is_in_rank = launch("deepep layout", compute, [topk_idx], outputs)
        return per_rank, None, per_expert, is_in_rank, None

    def dispatch(
        self, x, handle=None, num_tokens_per_rank=None, num_tokens_per_rdma_rank=None, is_token_in_rank=None,
        num_tokens_per_expert=None, topk_idx=None, topk_weights=None, expert_alignment=1, num_worst_tokens=0,
        config=None, previous_event=None, async_finish=False, allocate_on_comm_stream=False,
    ):
        self._check_rows(x)
        if handle is not None:
            assert (topk_idx, topk_weights) == (None, None)
            return self._send(x, *handle), None, None, None, None, None
        assert (num_tokens_per_rank.dtype, num_tokens_per_expert.dtype) == (torch.int32, torch.int32)
        assert (topk_weights.dtype, topk_weights.stride()) == (torch.float32, topk_idx.stride())
        is_sent = self._gathered(on_host(is_token_in_rank))
        arriving = sum(int(each[:, self.rank].sum()) for each in is_sent)
        if not num_worst_tokens:
            num_tokens_per_rank.tolist()  # the host waits for the counts
        assert arriving <= (num_worst_tokens or arriving), "DeepEP would write past its buffer"
        handle, local = (is_sent, num_worst_tokens or arriving), len(num_tokens_per_expert) // self.group_size
        rows, choices, weights = (self._send(each, *handle) for each in (x, topk_idx, topk_weights))
        for_kernel = on_host(choices)
        is_here = for_kernel // local == self.rank
        for_kernel.copy_(torch.where(is_here, for_kernel % local, -1))
        on_host(weights)[:arriving].mul_(is_here[:arriving])
        return rows, choices, weights, [], handle, None

    def combine(
        self, x, handle, topk_weights=None, bias=None, config=None, previous_event=None, async_finish=False,
        allocate_on_comm_stream=False,
    ):
        self._check_rows(x)
        assert len(x) == handle[1]
        if topk_weights is None:
            return self._sum_back(x, handle[0]), None, None
        assert (topk_weights.dtype, len(topk_weights), topk_weights.is_contiguous()) == (torch.float32, len(x), True)
        return self._sum_back(x, handle[0]), self._sum_back(topk_weights, handle[0]), None

    def _check_rows(self, x):
        assert (x.dtype, x.ndim, x.is_contiguous(), x.shape[1] % 8) == (torch.bfloat16, 2, True, 0)
        assert Config(Buffer.num_sms).get_nvl_buffer_size_hint(2 * x.shape[1], self.group_size) <= self.num_nvl_bytes

    def _gathered(self, tensor):
        everyone = [None] * self.group_size
        with torch._C._DisableTorchDispatch():
            dist.all_gather_object(everyone, tensor.detach().clone(), self._peers)
        return everyone

    def _send(self, values, is_sent, length):
        def compute(values):
            pairs = zip(self._gathered(values), is_sent, strict=True)
            return [torch.cat([theirs[sent[:, self.rank]] for theirs, sent in pairs])]

        return launch("collective deepep", compute, [values], [values.new_empty(length, values.shape[1])])[0]

    def _sum_back(self, values, is_sent):
        def compute(values):
            total = torch.zeros(len(is_sent[self.rank]), values.shape[1])
            for rank, theirs in enumerate(self._gathered(values)):
                first = sum(int(each[:, rank].sum()) for each in is_sent[: self.rank])
                mine = is_sent[self.rank][:, rank]
                total[mine] += theirs[first : first + int(mine.sum())]
            return [total]

        out = values.new_empty(len(is_sent[self.rank]), values.shape[1])
        return launch("collective deepep", compute, [values], [out])[0]
