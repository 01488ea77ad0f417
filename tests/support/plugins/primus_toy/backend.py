import importlib

from primus.backends.base import Backend
from primus.costs.terms import Collective, Tensors, Work


def _parameters(config):
    return 2 * config.model.vocab_size * config.model.dim


class Toy(Backend):
    name = "toy"

    def tensors(self, config):
        size = 4 * _parameters(config)
        return Tensors(weights=size, gradients=size, optimizer=2 * size)

    def collectives(self, config):
        size = _parameters(config)
        return [Collective("all_reduce", "gradients", "dp_shard", config.world_size, 1, "float32", size, 1)]

    def work(self, config):
        return Work(3 * _parameters(config) * config.units_per_step / config.world_size, 0, 0, 0)

    def build(self, config, device):
        from primus_toy.engine import Bigram

        if hook := config.backend.overrides.get("experimental.custom_import"):  # TorchTitan's option has this name
            importlib.import_module(hook)
        return Bigram(config, device)
