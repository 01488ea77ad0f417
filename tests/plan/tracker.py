"""A step of the real engine under PyTorch's memory tracker, inside `on_ranks`; and a seeded spread of runs to try."""

import gc
import os
import random
from unittest import mock

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FakeProcessGroup
from torch.distributed._tools.mem_tracker import MemTracker
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from primus.data.base import open_loader
from primus.plugins import backend_of
from tests.support.configs import resolved

# A fake group cannot carry these: a pipeline learns its shapes from its neighbours, and DDP waits for a result.
TWO_REAL_RANKS = ["gpus_per_node=2 parallelism=ddp", "gpus_per_node=2 parallelism.pp=2"]
ANY_RANKS = [
    "gpus_per_node=1",
    "gpus_per_node=2",
    "gpus_per_node=8",
    "gpus_per_node=8 parallelism=hsdp",
    "gpus_per_node=2 parallelism.tp=2",
    "gpus_per_node=8 parallelism.tp=2",
]


def spread(seed, count, layouts):
    """Yields command lines. Each layout has its turn, and all other settings are drawn at random."""
    draw = random.Random(seed).choice
    for index in range(count):
        layout, family = layouts[index % len(layouts)], draw(["llama3", "qwen3", "deepseek_v3", "qwen3_moe"])
        words = [
            f"model={family.removesuffix('_moe')}_tiny {layout} precision={draw(['fp32', 'bf16'])}",
            f"model.dim={draw([64, 128, 192])} model.n_layers={draw([2, 3, 4])} model.ffn_dim={draw([128, 256, 512])}",
            f"model.vocab_size={draw([256, 1024, 4096])} train.seq_len={draw([32, 64, 128])}",
            f"train.keep_gathered={str(index % 5 == 4).lower()}",
            f"train.local_batch_size={draw([2, 4])} train.grad_accum={draw([1, 1, 2])}",
            f"train.activation_checkpoint={draw(['none', 'selective', 'full'])} train.loss={draw(['fused', 'plain'])}",
        ]
        if family == "qwen3_moe":
            words.append("model.moe.n_experts=8 model.moe.top_k=2 model.moe.ffn_dim=64")
        if family in ("deepseek_v3", "qwen3_moe"):
            ep = draw([1, 8]) if layout == "gpus_per_node=8" else 2 if layout == "gpus_per_node=2" else 1
            words.append(f"train.even_routing=true parallelism.ep={ep}")
        elif "pp" not in layout:
            words.append(f"model.tie_embeddings={draw(['false', 'false', 'true'])}")
        words.append(f"train.defer_reduction={('none', 'replicas', 'all')[index % 3]}")
        yield " ".join(words)


def policies():
    """Yields each checkpointing policy, alone and mixed with the next, on shapes where activations outweigh weights."""
    deep = "model.dim=128 model.n_layers=4 model.ffn_dim=448 model.vocab_size=256 train.seq_len=128"
    deep += " train.local_batch_size=4"
    jobs = [
        f"model=llama3_tiny {deep} gpus_per_node=8 precision=bf16",
        f"model=qwen3_tiny {deep} gpus_per_node=4 parallelism.tp=2",
        f"model=deepseek_v3_tiny {deep} gpus_per_node=4 parallelism.ep=4 train.even_routing=true",
    ]
    for policy in ("full", "attention", "projections", "gemms"):
        for index, job in enumerate(jobs):
            yield f"{job} train.activation_checkpoint={policy} train.lighter_layers={(index == 1) * 2}"


def accumulations():
    wide = "model=llama3_tiny model.dim=256 model.n_layers=4 train.seq_len=32 train.local_batch_size=1 gpus_per_node=8"
    for extra in ("train.grad_accum=2 precision=bf16", "train.grad_accum=3 parallelism=hsdp"):
        for keeps, defers in (("true", "replicas"), ("false", "all"), ("true", "all")):
            yield f"{wide} {extra} train.keep_gathered={keeps} train.defer_reduction={defers}"


def optimizers():
    """Yields runs with so few tokens that the optimizer's state and scratch matter.

    Under `task=measure`, Muon needs no answer from another rank, so it works in a fake group.
    """
    wide = "model.dim=256 model.n_layers=4 model.ffn_dim=768 train.seq_len=16 train.local_batch_size=1"
    muon, bf16 = "optimizer.algorithm=muon task=measure", "optimizer.state_dtype=bfloat16"
    yield f"{wide} {muon} gpus_per_node=1"
    yield f"{wide} {muon} gpus_per_node=8 model.n_layers=16"
    yield f"{wide} {bf16} gpus_per_node=2 model.vocab_size=8192"
    yield f"{wide} {muon} {bf16} gpus_per_node=4 backend=transformers"
    yield f"{wide} {muon} gpus_per_node=4 model=deepseek_v3_tiny model.moe.ffn_dim=256 train.even_routing=true"


class StepTracker(MemTracker):
    """Also lists the collectives. It drops the statistics for each module, which allow a module only one pass."""

    def __init__(self):
        super().__init__()
        self.messages = []
        self._mod_tracker = mock.MagicMock(is_bw=False, parents=set())

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if sent := whole_buffer(str(func), args):
            op, tensor, copies = sent
            self.messages.append((op, str(tensor.dtype).removeprefix("torch."), tensor.numel() * copies))
        return super().__torch_dispatch__(func, types, args, kwargs)


def whole_buffer(name, args):
    match name.split("."):
        case ["c10d", "_allgather_base_", _]:
            return "all_gather", args[0], 1
        case ["c10d", "_reduce_scatter_base_", _]:
            return "reduce_scatter", args[1], 1
        case ["c10d", "allreduce_", _]:
            return "all_reduce", args[0][0], 1
        case ["c10d", "alltoall_base_", _]:
            return "all_to_all", args[1], 1
        case ["_c10d_functional", "all_gather_into_tensor", _]:
            return "all_gather", args[0], args[1]
        case ["_c10d_functional", "reduce_scatter_tensor", _]:
            return "reduce_scatter", args[0], 1
        case ["_c10d_functional", "all_to_all_single", _]:
            return "all_to_all", args[0], 1
    return None


def receive_buffers(engine):
    """Returns the buffers that a pipeline made in its first step, before the tracker was there to see them."""
    lists = [each for stage in getattr(engine, "_stages", []) for each in (stage.args_recv_info, stage.grad_recv_info)]
    infos = [info for by_microbatch in lists for infos in by_microbatch.values() for info in infos]
    return [info.buffer for info in infos if getattr(info, "buffer", None) is not None]


def track(config):
    engine = backend_of(config).build(config, torch.device("cpu"))
    loader = open_loader(config, engine.data_rank)
    engine.optimizer_state()  # a first step would run without it
    if config.parallelism.pp > 1:
        engine.step(loader.next_step())  # the first finds out the shapes, in a pass of its own
    tracker = StepTracker()
    for optimizer in engine._optimizers:
        optimizer.zero_grad()
    tracker.track_external(*engine._parts, *engine._optimizers, *receive_buffers(engine))
    gc.collect()
    with tracker:
        engine.step(loader.next_step())
    return {"peak": tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"], "messages": tracker.messages}


def track_in_fake_group(line):
    """Tracks a step as rank 0 of as many ranks as the line asks for."""
    config = resolved(line)
    dist.destroy_process_group()
    os.environ["WORLD_SIZE"] = str(config.world_size)
    options = FakeProcessGroup.Options()
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=config.world_size, pg_options=options)
    return track(config)


def track_fullest_rank(line):
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, track(resolved(line)))
    return max(everyone, key=lambda each: each["peak"])
