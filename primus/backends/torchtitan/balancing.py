"""Shows the routing of a TorchTitan model to `ExpertLoad`, from outside its checkpointed and compiled blocks."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from primus.backends.torchtitan.parallelism import Dims
from primus.config.schema import RunConfig
from primus.training.expert_load import ExpertLoad, Routing, Sharing

IS_TOKEN = "is_token"
"""The keyword by which a training pass says which inputs are not padding. A pipeline splits it like the tokens."""


def watch_routers(config: RunConfig, parts: list[Any], dims: Dims, device: torch.device) -> ExpertLoad:
    """Returns an `ExpertLoad` that sees every router of this rank's parts of the model.

    Tensor-parallel ranks route the same tokens, so only the first of them is counted.
    """
    batch, sample, tp = (dims.get_optional_mesh(name) for name in ("loss", "cp", "tp"))
    sharing = Sharing(
        batch=None if batch is None else batch.get_group(),
        sample=None if sample is None else sample.get_group(),
        is_counted=tp is None or tp.get_local_rank() == 0,
        averaged_over=dims.dp_replicate if dims.uses_ddp else 1,
    )
    blocks = [{int(number): each for number, each in part.layers.items() if each.moe_enabled} for part in parts]
    biases = {number: block.moe.expert_bias for part_blocks in blocks for number, block in part_blocks.items()}
    load = ExpertLoad(config, device, sharing, biases if config.model.has_routing_bias else {})
    for part, part_blocks in zip(parts, blocks, strict=True):
        _Watcher(load).watch(part, part_blocks)
    return load


class _Watcher:
    """Keeps one `Routing` for each forward pass of a model or a pipeline stage."""

    def __init__(self, load: ExpertLoad) -> None:
        self._load = load
        self._routing: Routing | None = None

    def watch(self, part: nn.Module, blocks: dict[int, nn.Module]) -> None:
        part.register_forward_pre_hook(self._begin, with_kwargs=True)
        for number, block in blocks.items():
            block.register_forward_hook(partial(self._take, number))
        part.register_forward_hook(self._finish)

    def _begin(self, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        is_training = IS_TOKEN in kwargs and torch.is_grad_enabled()
        self._routing = Routing(self._load, kwargs[IS_TOKEN]) if is_training else None
        return args, {name: value for name, value in kwargs.items() if name != IS_TOKEN}

    def _take(self, number: int, _: nn.Module, __: Any, outputs: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        hidden, scores, chosen = outputs
        if self._routing is None:
            return hidden
        self._routing.count(number, chosen)
        return self._routing.attach(hidden, number, scores)

    def _finish(self, *_: Any) -> None:
        if self._routing is not None:
            self._routing.finish()
        self._routing = None
