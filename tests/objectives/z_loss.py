"""An objective as a user's package would have it."""

from primus.data.batches import IGNORED
from primus.objectives.next_token import NextToken


class ZLoss(NextToken):
    name = "z_loss"
    needs_logits = True
    coefficient = 0.01

    def losses(self, config, model, batch):
        cross_entropy = model.cross_entropy(batch)
        log_z = model.logits(batch).float().logsumexp(-1)
        z_loss = (log_z.square() * model.tensor(batch.labels != IGNORED)).sum()
        return {"loss": cross_entropy + self.coefficient * z_loss, "cross_entropy": cross_entropy, "z_loss": z_loss}
