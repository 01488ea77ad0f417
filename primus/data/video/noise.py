"""Flow matching's noise levels, as a function of a number drawn evenly from 0 to 1."""

import math
from statistics import NormalDist

from primus.config.schema import Flow, RunConfig

_EDGE = 1e-9


def sigma_at(flow: Flow, quantile: float) -> float:
    level = min(max(quantile, _EDGE), 1 - _EDGE)
    if flow.sampling == "logit_normal":
        level = (1 + math.tanh(NormalDist(flow.logit_mean, flow.logit_std).inv_cdf(level) / 2)) / 2
    return flow.shift * level / (1 + (flow.shift - 1) * level)


def expert_quantiles(config: RunConfig) -> list[tuple[float, float]]:
    """Each expert's range. The boundary is a noise level after the shift, as the pipeline reads it."""
    flow, boundary = config.flow, config.model.video.boundary
    if not boundary:
        return [(0.0, 1.0)]
    split = boundary / (flow.shift - (flow.shift - 1) * boundary)
    if flow.sampling == "logit_normal":
        split = NormalDist(flow.logit_mean, flow.logit_std).cdf(math.log(split / (1 - split)))
    return [(split, 1.0), (0.0, split)]


def expert_at(config: RunConfig, quantile: float) -> int:
    return int(quantile < expert_quantiles(config)[0][0])
