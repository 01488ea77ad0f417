from primus.backends.costs import Collective, Tensors, Work

PACKAGES = FULL_SIZE_OPTIONS = UNPLANNED_OPTIONS = ()
EMULATES_FP8 = CHOOSES_KERNELS = False
REJECTS_STEPS = True


def _parameters(config):
    return 2 * config.model.vocab_size * config.model.dim


def check(config):
    return []


def native_options(config):
    return dict(config.backend.overrides)


def batch_unit(config):
    return 1


def tensors(config):
    size = 4 * _parameters(config)
    return Tensors(weights=size, gradients=size, optimizer=2 * size)


def collectives(config):
    return [Collective("all_reduce", "gradients", "dp_shard", config.world_size, 1, "float32", _parameters(config), 1)]


def work(config):
    return Work(3 * _parameters(config) * config.units_per_step / config.world_size, 0, 0, 0)
