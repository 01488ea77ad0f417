"""A callback: adds the norm of the weights, and the largest norm of one gradient, to the metrics of some steps."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from primus import api


class WeightNorm(api.Callback):
    name = "weight_norm"

    @dataclass(frozen=True)
    class Settings:
        """The keys `plugins.weight_norm.*`."""

        every: int = 10

    def check(self, config: api.Config) -> None:
        if api.plugin_settings(config, self.name, self.Settings).every < 1:
            raise api.Refusal("plugins.weight_norm.every must be at least 1.")
        if config.parallelism.pp > 1 or config.backend.name == "megatron":
            raise api.Refusal("weight_norm needs every parameter on every rank. Use backend=torchtitan, without pp.")

    def after_step(self, context: api.StepContext, metrics: Mapping[str, Any]) -> None:
        if context.step % api.plugin_settings(context.config, self.name, self.Settings).every:
            return
        # Each rank squares its own shard, and `whole` adds up the ranks' sums. So no parameter is ever gathered.
        weights = context.parameters().values()
        squares = [context.whole(each.detach().float().square().sum()) for each in weights]
        grad_squares = [context.whole(each.grad.float().square().sum()) for each in weights if each.grad is not None]
        context.add_metric("weight_norm", float(sum(squares)) ** 0.5)
        context.add_metric("largest_grad_norm", max(map(float, grad_squares), default=0) ** 0.5)
