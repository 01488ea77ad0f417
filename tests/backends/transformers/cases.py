"""What the ranks run for the transformers backend's tests."""

import shlex

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from primus import api
from primus.data.base import open_loader
from primus.plugins import backend_of
from primus.weights.source import pretrained_folder
from tests.support.ranks import on_ranks
from tests.support.tiny_models import loss_and_gradient_norm

SHARED = "backend=transformers hw=cpu train.seq_len=32 train.steps=4 optimizer.lr=1e-3 train.global_batch_size=4"


def run_cases(size, function, cases):
    return on_ranks(size, function, cases, preload="transformers")


def start(line):
    ranks = dist.get_world_size()
    words = shlex.split(f"{SHARED} gpus_per_node={ranks} train.local_batch_size={4 // ranks} {line}")
    config = api.check(api.compose(words)).config
    torch.compiler.reset()  # as in a run, which compiles one model
    engine = backend_of(config).build(config, torch.device("cpu"))
    if config.checkpoint.init_from:
        engine.load_pretrained(pretrained_folder(config))
    return config, engine, open_loader(config, engine.data_rank)


def train(line):
    config, engine, loader = start(line)
    steps = [engine.step(loader.next_step()) for _ in range(config.train.steps)]
    curves = {name: [getattr(step, name) for step in steps] for name in ("loss", "grad_norm", "metrics")}
    return curves | {"facts": engine.facts, "notes": engine.notes}


def against_the_library(case):
    """Returns the figures of two steps on one rank, and those that the library itself gives for the first."""
    source, line = case
    _, engine, loader = start(line)
    (batch,) = loader.next_step()
    first = engine.step([batch])
    second = engine.step(loader.next_step())
    return {
        "first": [first.loss, first.grad_norm],
        "second": [second.loss, second.grad_norm],
        "library": loss_and_gradient_norm(source, batch),
        "facts": engine.facts,
    }


def interrupted(case):
    """Takes four steps, and the last two again in a new engine that has only what a checkpoint holds."""
    line, scratch = case

    def state(engine):
        return {"model": engine.weights(), "optimizer": engine.optimizer_state()}

    _, engine, loader = start(line)
    batches = [loader.next_step() for _ in range(4)]
    steps = [engine.step(each) for each in batches[:2]]
    dcp.save(state(engine), checkpoint_id=scratch)
    steps += [engine.step(each) for each in batches[2:]]
    _, engine, _ = start(f"{line} checkpoint.init_from=null seed=1")
    dcp.load(state(engine), checkpoint_id=scratch)
    engine.resume_at(2)
    steps += [engine.step(each) for each in batches[2:]]
    return [[step.loss, step.grad_norm] for step in steps]
