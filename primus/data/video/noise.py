"""The distribution of a sample's noise level, and how two experts divide it between them."""

import math
from statistics import NormalDist
from typing import NamedTuple

from primus.config.schema import RunConfig
from primus.config.schema.training import Flow
from primus.data.video.family import diffusion_family

_EDGE = 1e-9


class NoiseLevels(NamedTuple):
    """The noise levels for samples of one shape, addressed by their quantiles."""

    flow: Flow
    shift: float
    boundary: float
    """The level below which the second expert takes over, or 0. It is a level after the shift, as in the pipeline."""

    @classmethod
    def of(cls, config: RunConfig, latent: tuple[int, ...]) -> "NoiseLevels":
        family = diffusion_family(config)
        return cls(config.flow, family.flow_shift(config, latent), family.expert_boundary(config.model))

    def sigma_at(self, quantile: float) -> float:
        level = min(max(quantile, _EDGE), 1 - _EDGE)
        if self.flow.sampling == "logit_normal":
            level = (1 + math.tanh(NormalDist(self.flow.logit_mean, self.flow.logit_std).inv_cdf(level) / 2)) / 2
        return self.shift * level / (1 + (self.shift - 1) * level)

    def expert_ranges(self) -> list[tuple[float, float]]:
        """Returns the lowest and the highest quantile of each expert."""
        if not self.boundary:
            return [(0.0, 1.0)]
        split = self.boundary / (self.shift - (self.shift - 1) * self.boundary)
        if self.flow.sampling == "logit_normal":
            split = NormalDist(self.flow.logit_mean, self.flow.logit_std).cdf(math.log(split / (1 - split)))
        return [(split, 1.0), (0.0, split)]

    def expert_at(self, quantile: float) -> int:
        return int(quantile < self.expert_ranges()[0][0])
