"""Takes a few steps with a real engine inside `on_ranks`, and returns the figures by which to compare two runs."""

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from primus import api
from primus.backends.torchtitan.projections import separated
from primus.data.base import open_loader
from primus.plugins import backend_of
from primus.training.tensors import unwrapped
from primus.weights.source import pretrained_folder
from tests.support.configs import resolved


def whole(tensor):
    tensor = unwrapped(tensor)
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def merged(mine):
    """Returns all ranks' dictionaries as one, since pipeline stages hold different layers."""
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, mine)
    return {name: value for each in everyone for name, value in each.items()}


def build(line):
    line = f"{line} gpus_per_node={dist.get_world_size()}"
    config = api.check(api.compose([*line.split(), "hw=cpu"])).config if "model=/" in line else resolved(line)
    torch.compiler.reset()  # or a second case's shapes would be compiled as dynamic ones, which no run does
    engine = backend_of(config).build(config, torch.device("cpu"))
    if config.checkpoint.init_from:
        engine.load_pretrained(pretrained_folder(config))
    return config, engine, open_loader(config, engine.data_rank)


def train(line):
    config, engine, loader = build(line)
    computed_in = set()
    for part in engine._parts if not config.train.compile else []:
        for name, module in part.named_modules():
            if name.endswith("attention.wo"):
                module.register_forward_hook(lambda _, __, out: computed_in.add(str(out.dtype)))

    gradients = {}

    def note_gradients(norm):
        own = {name: each.grad for part in engine._parts for name, each in part.named_parameters()}
        gradients.update(merged({name: whole(each).norm().item() for name, each in separated(own, fused).items()}))
        del engine._clip
        engine._clip(norm)

    engine._clip, fused = note_gradients, getattr(engine, "_fused", {})
    steps = [engine.step(loader.next_step())]
    eval_loss = engine.evaluate(loader.held_out()) if config.eval.every else None
    steps += [engine.step(loader.next_step()) for _ in range(config.train.steps - 1)]
    return {
        "loss": [step.loss for step in steps],
        "grad_norm": [step.grad_norm for step in steps],
        "gradients": gradients,
        "eval_loss": eval_loss,
        "biases": merged({name: each.tolist() for name, each in engine.weights().items() if "expert_bias" in name}),
        "computed_in": sorted(computed_in),
        "facts": engine.facts,
        "notes": engine.notes,
    }
