"""Compares an engine with plain transformers, which takes each document by itself and without padding."""

import numpy as np
import torch
from torch.distributed.tensor import DTensor
from torch.nn.functional import cross_entropy, logsigmoid

from primus.data.batches import IGNORED
from primus.training.patching import replaced

_PROJECTIONS = 16


def fingerprint(weights):
    """Returns random projections of the whole gradient, whose relative error is about that of the gradient itself.

    Each direction is a function of the weights' values, so their names, order, fusing and sharding do not matter.
    """
    pairs = [[whole(each).flatten() for each in (weight, weight.grad)] for weight in weights if weight.grad is not None]
    values, gradient = (torch.cat(each).double() for each in zip(*pairs, strict=True))
    return [(torch.sin(values * (1e5 + 977 * number) + number) @ gradient).item() for number in range(_PROJECTIONS)]


def whole(tensor):
    return tensor.detach().full_tensor() if isinstance(tensor, DTensor) else tensor.detach()


def of_engine(engine, batches):
    """Returns the loss and the gradient of a step that changes nothing, without the experts' auxiliary loss."""
    load = engine._expert_load
    with replaced(engine, accepts=lambda *_: False), replaced(load, aux_weight=0.0) if load else replaced(engine):
        loss = engine.step(batches).loss
    return {"loss": loss, "gradient": fingerprint(engine.trained_parameters().values())}


def documents(batch):
    """Yields the inputs and the labels of each document that has a label, without padding."""
    for row, (inputs, labels) in enumerate(zip(batch.inputs, batch.labels, strict=True)):
        starts = [] if batch.positions is None else np.flatnonzero(batch.positions[row] == 0)[1:]
        for own_inputs, own_labels in zip(np.split(inputs, starts), np.split(labels, starts), strict=True):
            if len(trained := np.flatnonzero(own_labels != IGNORED)):
                yield (torch.from_numpy(each[: trained[-1] + 1]) for each in (own_inputs, own_labels))


def log_probabilities(model, batch):
    """Returns those of each document's trained labels."""
    return [
        -cross_entropy(model(input_ids=inputs[None], use_cache=False).logits[0], labels, reduction="none")[
            labels != IGNORED
        ]
        for inputs, labels in documents(batch)
    ]


def of_library(model, batch, dpo_beta=None):
    """Returns the mean cross-entropy and its gradient, or those of DPO for a model that is its own reference."""
    found = log_probabilities(model, batch)
    if dpo_beta:
        scores = torch.stack([each.sum() for each in found]).view(-1, 2)
        chosen, rejected = (dpo_beta * (scores - scores.detach())).unbind(1)
        loss = -logsigmoid(chosen - rejected).mean()
    else:
        loss = -torch.cat(found).mean()
    model.zero_grad()
    loss.backward()
    return {"loss": loss.item(), "gradient": fingerprint(model.parameters())}


def relative_error(ours, theirs):
    return float(np.linalg.norm(np.subtract(ours, theirs)) / np.linalg.norm(theirs))


def errors(ours, theirs):
    return {name: relative_error(ours[name], theirs[name]) for name in ("loss", "gradient")}
