import torch
import torch.distributed as dist
from torch import nn

from primus.training.step import TorchEngine
from primus.training.tensors import total_norm


class Bigram(TorchEngine):
    def __init__(self, config, device):
        super().__init__(config, device)
        torch.manual_seed(config.seed)
        vocab, dim = config.model.vocab_size, config.model.dim
        self._parts = [nn.Sequential(nn.Embedding(vocab, dim), nn.Linear(dim, vocab, bias=False))]
        self._trained = dict(self._parts[0].named_parameters())
        self._optimizers = [torch.optim.AdamW(self._trained.values())]
        self.data_rank, self.facts, self.notes = dist.get_rank(), {}, []

    def weights(self):
        return self._parts[0].state_dict()

    def logits(self, batch):
        return self._parts[0](self.tensor(batch.inputs))

    def cross_entropy(self, batch):
        labels = self.tensor(batch.labels).flatten()
        return nn.functional.cross_entropy(self.logits(batch).flatten(0, 1), labels, reduction="sum")

    def _losses(self, batch):
        return self._objective.losses(self._config, self, batch)

    def _finish_gradients(self):
        gradients = [each.grad for each in self._trained.values()]
        for each in gradients:
            dist.all_reduce(each)
        return total_norm(gradients)

    def _global_sum(self, values):
        dist.all_reduce(total := sum(values))
        return total.item()
