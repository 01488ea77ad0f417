import torch


def is_gfx942():
    return torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 4)
