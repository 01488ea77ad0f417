import torch
from torch import nn

from primus.training.fsdp import FsdpEngine
from primus.training.language import ForwardPass, LanguageEngine


class Bigram(LanguageEngine, FsdpEngine):
    """A model that is never sharded, so `FsdpEngine` all-reduces its gradients."""

    def __init__(self, config, device):
        super().__init__(config, device)
        torch.manual_seed(config.seed)
        vocab, dim = config.model.vocab_size, config.model.dim
        self._parts = [nn.Sequential(nn.Embedding(vocab, dim), nn.Linear(dim, vocab, bias=False))]
        self._trained = dict(self._parts[0].named_parameters())
        self._optimizers = [torch.optim.AdamW(self._trained.values())]

    def weights(self):
        return self._parts[0].state_dict()

    def _forward(self, batch):
        logits, labels = self._parts[0](self.tensor(batch.inputs)), self.tensor(batch.labels).flatten()
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), labels, reduction="sum")
        return ForwardPass(lambda: loss, lambda: logits)
