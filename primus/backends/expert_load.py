"""How evenly a step's tokens fall on the experts."""

import torch
import torch.distributed as dist


class ExpertLoad:
    """A backend adds the tokens that each expert gets to `counts`, which has a row for each layer of the model.

    A layer that is recomputed may count its tokens twice, since only the proportions within a row are used.
    """

    def __init__(self, layers: int, experts: int, device: torch.device) -> None:
        self.counts = torch.zeros(layers, experts, dtype=torch.int64, device=device)

    def clear(self) -> None:
        """Before a step's first pass, so that evaluation and generation do not count."""
        self.counts.zero_()

    def reduce(self) -> None:
        """After its last pass. All ranks call it together."""
        dist.all_reduce(self.counts)

    def metrics(self) -> dict[str, float]:
        """Without the empty rows: those of dense layers, and in a measurement those of other pipeline stages."""
        counts = self.counts.cpu().double()
        if not len(counts := counts[counts.any(1)]):
            return {}
        return {
            "expert_load_max": (counts.amax(1) / counts.mean(1)).max().item(),
            "experts_idle": (counts == 0).double().mean().item(),
        }
