"""Megatron's data-parallel wrappers, optimizer and schedules, driven one step at a time by Primus's loop."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core import optimizer as optimizers
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.distributed.torch_fully_sharded_data_parallel import TorchFullyShardedDataParallel
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.models.common.embeddings.language_model_embedding import LanguageModelEmbedding
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer.transformer_layer import TransformerLayer
from megatron.core.utils import get_te_version
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from primus.backends import StepResult
from primus.backends.megatron import patches, transformer_engine, weights
from primus.backends.megatron.costs import micro_batch_size, uses_fsdp
from primus.backends.megatron.description import settings_of
from primus.backends.megatron.model import build_model, configured, place_of, transformer_config
from primus.backends.megatron.weights import Held, Pieces, as_pieces, bands_of
from primus.backends.schedule import learning_rate
from primus.backends.step import world_timeout
from primus.backends.tensors import free_gathered
from primus.config.schema import RunConfig
from primus.data import IGNORED, Batch


class Shard(NamedTuple):
    """The contiguous range of a parameter's elements that this rank updates, in float32."""

    parameter: nn.Parameter
    start: int
    master: Tensor
    adam: dict[str, Tensor]


class Replicated:
    """Every rank has its stage's whole weights and gradients. The distributed optimizer shards the rest."""

    def __init__(self, settings: dict[str, Any], device: torch.device) -> None:
        self._settings, self._device = settings, device
        self._dtype = getattr(torch, settings["params_dtype"])

    def adopt(self, module: nn.Module) -> None:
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
                yield Shard(parameter, start, master, part.optimizer.state[master])

    @torch.no_grad()
    def publish(self) -> None:
        """Casts the master shards and all-gathers them into the model's weights."""
        for part in self._parts():
            part._copy_main_params_to_model_params()
        self.model.start_param_sync(force_sync=True)

    def release(self) -> None:
        """Nothing is gathered for a pass."""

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
        self._policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)

    def adopt(self, module: nn.Module, **_: Any) -> None:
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
        replicas = self._settings["num_distributed_optimizer_instances"]
        with patches.sharding_with(self.adopt):
            self.model = TorchFullyShardedDataParallel(
                model.config,
                DistributedDataParallelConfig(num_distributed_optimizer_instances=replicas),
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
            yield Shard(parameter, start, parameter, part.optimizer.state[parameter])

    def publish(self) -> None:
        """Each pass gathers the weights from the shards."""

    def release(self) -> None:
        free_gathered(self.model)


def _place(module: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Parameters only: the router's bias and its counts of tokens need float32."""
    for parameter in module.parameters():
        if not isinstance(parameter, DTensor):
            parameter.data = parameter.data.to(device, dtype)


def _optimizer(model: Any, settings: dict[str, Any], dtype: torch.dtype) -> Any:
    """Megatron's, around PyTorch's fused AdamW whatever is installed, so that its state has one form."""
    config = configured(optimizers.OptimizerConfig, settings, params_dtype=dtype, bf16=dtype == torch.bfloat16)
    with patches.torch_optimizer():
        # With no overrides, weight decay applies to norms too, as in the other backends.
        built = optimizers.get_megatron_optimizer(config, [model], config_overrides={}, use_gloo_process_groups=False)
    for part in built.chained_optimizers:
        for group in part.param_groups:
            group["fused"] = True
            for master in group["params"]:  # as Adam's first step would make it, so that there is state to load into
                moments = {name: torch.zeros_like(master) for name in ("exp_avg", "exp_avg_sq")}
                part.optimizer.state[master] = {"step": torch.zeros((), device=master.device), **moments}
    return built


class MegatronEngine:
    def __init__(self, config: RunConfig, device: torch.device) -> None:
        self._config, self._device, self._steps_done = config, device, 0
        with_te, self.notes = transformer_engine.choose(config, installed=HAVE_TE)
        settings = settings_of(config, with_te=with_te)
        _form_groups(settings)
        self.data_rank: int = parallel_state.get_data_parallel_rank()
        self._seed()

        native = transformer_config(config, settings)
        native.finalize_model_grads_func = finalize_model_grads
        self._wrapper = (Sharded if uses_fsdp(config) else Replicated)(settings, device)
        self._stage = build_model(config, native, self._wrapper.adopt)
        self._place = place_of(config, native)
        for name, parameter in self._stage.named_parameters():
            # The gradient norm counts unsplit weights on one rank only. Megatron marks them as it initialises them.
            parameter.tensor_model_parallel = bands_of(name, parameter.shape, config.model, self._place)[0].is_split
        self._wrapper.wrap(self._stage)
        if config.on_cpu:
            patches.adapt_model(self._stage)
        weights.initialise(config, self._weights())
        self._wrapper.publish()
        self.facts: dict[str, Any] = {
            "transformer_engine": str(get_te_version()) if with_te else None,
            "data_parallel": "fsdp2" if uses_fsdp(config) else "distributed_optimizer",
            "sequence_parallel": settings["sequence_parallel"],
            "fp8_recipe": settings.get("fp8_recipe"),
        }

    def step(self, batches: Sequence[Batch]) -> StepResult:
        model, optimizer = self._wrapper.model, self._wrapper.optimizer
        lr = learning_rate(self._config, self._steps_done)
        for group in optimizer.param_groups:
            group["lr"] = lr
        self._seed()
        model.zero_grad_buffer()
        optimizer.zero_grad()
        loss = self._run(batches, training=True)
        _, grad_norm, _ = optimizer.step()
        self._steps_done += 1
        return StepResult(loss.item(), float(grad_norm), lr)

    @torch.no_grad()
    def evaluate(self, batches: Sequence[Batch]) -> float:
        loss = self._run(batches, training=False)
        self._wrapper.release()
        return loss.item()

    def weights(self) -> dict[str, Tensor]:
        return dict(self._weights())

    def optimizer_state(self) -> dict[str, Tensor]:
        """Adam's count of steps is left out: it is the run's."""
        first = as_pieces(self._held(lambda shard: shard.adam["exp_avg"]), ".exp_avg")
        return {**first, **as_pieces(self._held(lambda shard: shard.adam["exp_avg_sq"]), ".exp_avg_sq")}

    def load_pretrained(self, folder: Path) -> None:
        weights.load_pretrained(folder, self._weights())

    def resume_at(self, steps_done: int) -> None:
        self._steps_done = steps_done
        for shard in self._wrapper.shards():
            shard.adam["step"].fill_(steps_done)
        self._wrapper.publish()

    def _seed(self) -> None:
        """From the step, so that Megatron's generators have no state to save."""
        rank = (self.data_rank, parallel_state.get_pipeline_model_parallel_rank())
        model_parallel_cuda_manual_seed(zlib.crc32(f"{self._config.seed} {self._steps_done} {rank}".encode()))

    def _weights(self) -> dict[str, Pieces]:
        biases = [
            Held(bands_of(name, buffer.shape, self._config.model, self._place), 1, 0, buffer)
            for name, buffer in self._stage.named_buffers()
            if name.endswith("router.expert_bias")
        ]
        return as_pieces([*self._held(lambda shard: shard.master), *biases])

    def _held(self, pick: Callable[[Shard], Tensor]) -> Iterator[Held]:
        names = {parameter: name for name, parameter in self._stage.named_parameters()}
        for shard in self._wrapper.shards():
            parameter, values = shard.parameter, pick(shard).detach()
            yield Held(
                bands_of(names[parameter], parameter.shape, self._config.model, self._place),
                parameter.shape[1:].numel(),
                shard.start,
                (values.to_local() if isinstance(values, DTensor) else values).view(-1),
                is_copy=getattr(parameter, "shared", False),  # the last stage's copy of a tied embedding
            )

    def _run(self, batches: Sequence[Batch], *, training: bool) -> Tensor:
        """Takes the batches through Megatron's schedule, and returns the mean loss over all ranks' tokens."""
        config, layout = self._config, self._config.parallelism
        size = micro_batch_size(config)
        microbatches = [pair for batch in batches for pair in self._split(batch, size)]
        tokens = torch.tensor(sum(int((batch.labels != IGNORED).sum()) for batch in batches), device=self._device)
        dist.all_reduce(tokens, group=parallel_state.get_data_parallel_group())
        # Megatron averages over microbatches and over ranks, which may have unequal numbers of labels.
        scale = len(microbatches) * layout.dp / tokens

        def forward(data: Iterator[tuple[Tensor, Tensor]], model: Any) -> tuple[Tensor, Callable[[Tensor], Any]]:
            inputs, labels = next(data)

            def loss_of(output: Tensor) -> tuple[Tensor, Tensor]:
                if config.train.loss == "fused":
                    return output * scale, output.detach()
                summed = (output * (labels != IGNORED)).sum()  # the same on every tensor-parallel rank
                return summed * scale, summed.detach() / layout.tp

            return model(inputs, None, None, labels=labels), loss_of

        self._wrapper.model.train(training)
        # Megatron decorates its fused functions with torch.compile whatever its config says.
        compiles = config.train.compile or config.train.loss == "compiled"
        with torch.compiler.set_stance("default" if compiles else "force_eager"):
            shares = get_forward_backward_func()(
                forward_step_func=forward,
                data_iterator=iter(microbatches),
                model=self._wrapper.model,
                num_microbatches=len(microbatches),
                seq_length=config.train.seq_len,
                micro_batch_size=size,
                forward_only=not training,
            )
        total = sum(shares, torch.zeros((), device=self._device))
        dist.all_reduce(total)
        return total / tokens

    def _split(self, batch: Batch, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        inputs, labels = (torch.from_numpy(each).to(self._device) for each in (batch.inputs, batch.labels))
        return zip(inputs.split(size), labels.split(size), strict=True)


build = MegatronEngine


def _form_groups(settings: dict[str, Any]) -> None:
    kinds = ("tensor_model", "pipeline_model", "expert_model", "expert_tensor")
    degrees = [*(f"{kind}_parallel_size" for kind in kinds), "num_distributed_optimizer_instances"]
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        **{name: settings[name] for name in degrees},
        distributed_timeout_minutes=world_timeout().total_seconds() / 60,  # the watchdog reports a hang first
        create_gloo_process_groups=False,
    )
