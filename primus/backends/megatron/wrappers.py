"""Megatron's two kinds of data parallelism, and the shards of the master weights that each gives a rank."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from megatron.core import optimizer as optimizers
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.distributed.torch_fully_sharded_data_parallel import TorchFullyShardedDataParallel
from megatron.core.models.common.embeddings.language_model_embedding import LanguageModelEmbedding
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from primus.backends.megatron import patches
from primus.backends.megatron.model import configured
from primus.training.tensors import free_gathered


class Shard(NamedTuple):
    """The contiguous range of a parameter's elements that this rank updates, in float32."""

    parameter: nn.Parameter
    start: int
    master: Tensor


class Replicated:
    """Megatron's DDP, under which every rank has its stage's whole weights and gradients.

    The distributed optimizer shards the master weights and the optimizer's state.
    """

    def __init__(self, settings: dict[str, Any], device: torch.device) -> None:
        self._settings, self._device = settings, device
        self._dtype = getattr(torch, settings["params_dtype"])

    def adopt(self, module: nn.Module) -> None:
        """Moves a newly built module's parameters to the device, in the run's type."""
        _place(module, self._device, self._dtype)

    def wrap(self, model: Any) -> None:
        self.adopt(model)
        self.model = DistributedDataParallel(
            model.config, configured(DistributedDataParallelConfig, self._settings), model
        )
        model.config.no_sync_func = self.model.no_sync
        self.optimizer = _optimizer(self.model, self._settings, self._dtype)

    def shards(self) -> Iterator[Shard]:
        for part in self._parts():
            for parameter, (group, index) in part.model_param_group_index_map.items():
                master = part.optimizer.param_groups[group]["params"][index]
                start = part._get_model_param_range_map(parameter)["param"].start
                yield Shard(parameter, start, master)

    @torch.no_grad()
    def publish(self) -> None:
        """Casts the master shards and all-gathers them into the model's weights."""
        for part in self._parts():
            part._copy_main_params_to_model_params()
        self.model.start_param_sync(force_sync=True)

    def release(self) -> None:
        """Does nothing, since no weights are gathered for a pass."""

    def _parts(self) -> list[Any]:
        return [part for part in self.optimizer.chained_optimizers if not part.is_stub_optimizer]


class Sharded:
    """PyTorch's FSDP2, through Megatron's wrapper.

    Alone, that wrapper needs the whole model on each GPU first, and adds up gradients in BF16. Here a block
    is sharded as soon as it is built, and the shards and their gradients are float32.
    """

    def __init__(self, settings: dict[str, Any], device: torch.device) -> None:
        self._settings, self._device = settings, device
        self._group = parallel_state.get_data_parallel_group(with_context_parallel=True, partial_data_parallel=True)
        self._mesh = DeviceMesh.from_group(self._group, device.type)
        # Casting the inputs would round the rotary angles.
        dtype = getattr(torch, settings["params_dtype"])
        summed = torch.float32 if settings["grad_reduce_in_fp32"] else dtype
        self._policy = MixedPrecisionPolicy(dtype, summed, cast_forward_inputs=False)

    def adopt(self, module: nn.Module, **_: Any) -> None:
        """Moves a newly built module's parameters to the device in float32, and shards them."""
        if isinstance(module, FSDPModule):
            return
        _place(module, self._device, torch.float32)
        marks = {name: dict(vars(each)) for name, each in module.named_parameters() if not isinstance(each, DTensor)}
        fully_shard(module, mesh=self._mesh, mp_policy=self._policy)
        for name, marked in marks.items():  # such as `sequence_parallel`, by which gradients are summed
            vars(module.get_parameter(name)).update(marked)

    def wrap(self, model: Any) -> None:
        units = {TransformerLayer}
        if not model.share_embeddings_and_output_weights:  # a tied weight stays whole for the length of a pass
            units.add(LanguageModelEmbedding)
            self.adopt(model.output_layer)
            model.output_layer.set_reshard_after_forward(False)  # its backward pass comes at once
        names = ("num_distributed_optimizer_instances", "grad_reduce_in_fp32")
        with patches.sharding_with(self.adopt):
            self.model = TorchFullyShardedDataParallel(
                model.config,
                DistributedDataParallelConfig(**{name: self._settings[name] for name in names}),
                model,
                sub_modules_to_wrap=units,
                process_group=self._group,
            )
        self.optimizer = _optimizer(self.model, self._settings, torch.float32)

    def shards(self) -> Iterator[Shard]:
        (part,) = self.optimizer.chained_optimizers
        for parameter in part.get_parameters():
            rows = -(-len(parameter) // self._group.size())
            start = self._group.rank() * rows * parameter.shape[1:].numel()
            yield Shard(parameter, start, parameter)

    def publish(self) -> None:
        """Does nothing, since each pass gathers the weights from the shards."""

    def release(self) -> None:
        free_gathered(self.model)


def _place(module: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Moves and casts the parameters only. The router's buffers, its bias and its counts of tokens, need float32."""
    for parameter in module.parameters():
        if not isinstance(parameter, DTensor):
            parameter.data = parameter.data.to(device, dtype)


def _optimizer(model: Any, settings: dict[str, Any], dtype: torch.dtype) -> Any:
    """Builds Megatron's optimizer, without its update.

    It still keeps the master weights, takes the gradients' norm, and publishes the updated weights.
    """
    config = configured(optimizers.OptimizerConfig, settings, params_dtype=dtype, bf16=dtype == torch.bfloat16)
    with patches.torch_optimizer():
        built = optimizers.get_megatron_optimizer(config, [model], config_overrides={}, use_gloo_process_groups=False)
    for part in built.chained_optimizers:
        if not part.is_stub_optimizer:
            patches.leave_update_out(part)
    return built
