"""Names the tensors that a checkpoint holds."""

import torch

from primus.training.engine import Engine
from primus.training.tensors import is_adapter
from primus.worker.world import World


def saved_state(engine: Engine, adapter_only: bool = False) -> dict[str, torch.Tensor]:
    weights = {name: each for name, each in engine.weights().items() if is_adapter(name) or not adapter_only}
    parts = {"model": weights, "optimizer": engine.optimizer_state()}
    return {f"{part}.{name}": tensor for part, tensors in parts.items() for name, tensor in tensors.items()}


def random_state(world: World) -> dict[str, torch.Tensor]:
    name = f"random.{world.rank}_of_{world.size}"
    states = {f"{name}.cpu": torch.get_rng_state()}
    if world.device.type == "cuda":
        states[f"{name}.cuda"] = torch.cuda.get_rng_state(world.device)
    return states
