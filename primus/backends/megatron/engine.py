"""Megatron's model and schedules, driven one step at a time by Primus's loop."""

import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import finalize_model_grads
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.optimizer.clip_grads import clip_grad_by_total_norm_fp32
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.utils import get_te_version
from torch import Tensor

from primus.backends.megatron import transformer_engine, weights
from primus.backends.megatron.balancing import Routers
from primus.backends.megatron.model import build_model, place_of, transformer_config
from primus.backends.megatron.pieces import Pieces
from primus.backends.megatron.placement import micro_batch_size, sharing, uses_fsdp
from primus.backends.megatron.settings import settings_of
from primus.backends.megatron.weights import Held, as_pieces, bands_of
from primus.backends.megatron.wrappers import Replicated, Sharded
from primus.config.schema import RunConfig
from primus.data.batches import IGNORED, Batch
from primus.training.engine import Engine, StepResult
from primus.training.expert_load import without_padding
from primus.training.fsdp import reduce_by_plain_sums
from primus.training.optim.build import build_optimizers
from primus.training.optim.schedule import learning_rate
from primus.training.step import as_on_rank_zero, to_device
from primus.training.tensors import local_shard, state_of
from primus.training.timeouts import world_timeout


class MegatronEngine(Engine):
    """One rank's pipeline stage of a Megatron model, with its data-parallel wrapper and its optimizers."""

    def __init__(self, config: RunConfig, device: torch.device) -> None:
        super().__init__(config, device)
        with_te, self.notes = transformer_engine.choose(config, installed=HAVE_TE)
        settings = settings_of(config, with_te=with_te)
        _form_groups(settings)
        self.data_rank = parallel_state.get_data_parallel_rank()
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
        reduce_by_plain_sums(self._stage)
        weights.initialise(config, self._weights())
        self._wrapper.publish()
        # In float32 a master weight is a view of a parameter, and PyTorch's optimizers take only leaves.
        self._leaves = {master: master if master.is_leaf else master.detach() for master in self._masters()}
        self._optimizers = self._build_optimizers()
        self._routers = Routers(config, self._stage, device) if config.model.n_moe_layers else None
        self.facts = {
            "transformer_engine": str(get_te_version()) if with_te else None,
            "data_parallel": "fsdp2" if uses_fsdp(config) else "distributed_optimizer",
            "sequence_parallel": settings["sequence_parallel"],
            "fp8_recipe": settings.get("fp8_recipe"),
        }

    def step(self, batches: Sequence[Batch]) -> StepResult:
        model, optimizer = self._wrapper.model, self._wrapper.optimizer
        lr = learning_rate(self._config, self._steps_done)
        self._seed()
        model.zero_grad_buffer()
        optimizer.zero_grad()
        mean, load = self._run(batches, training=True), self._routers.load if self._routers else None
        if self._routers:
            self._routers.stop()
            self._routers.load.reduce()
        optimizer.prepare_grads()
        norm = float(optimizer.get_grad_norm())

        if not self.accepts:
            self._update(lr, norm)
        loss, grad_norm = mean.item() + (load.weighted_aux_loss() if load else 0), norm
        if self.accepts:
            loss, grad_norm = as_on_rank_zero(self._device, loss, grad_norm)
            if self.accepts(loss, grad_norm):
                self._update(lr, norm)
        return StepResult(loss, grad_norm, lr, load.metrics() if load else {})

    @torch.no_grad()
    def evaluate_terms(self, batches: Sequence[Batch]) -> dict[str, float]:
        loss = self._run(batches, training=False)
        self._wrapper.release()
        return {"loss": loss.item()}

    def weights(self) -> dict[str, Tensor]:
        return dict(self._weights())

    def optimizer_state(self) -> dict[str, Tensor]:
        """Returns the optimizers' moments. The count of steps is left out, since `resume_at` sets it to the run's."""
        states, found = self._states(), dict[str, Tensor]()
        for key in ("exp_avg", "exp_avg_sq", "momentum_buffer"):
            moments = {master: state[key] for master, state in states.items() if key in state}
            found |= as_pieces(self._held(moments), f".{key}")
        return found

    def trained_parameters(self) -> dict[str, Tensor]:
        """Returns this rank's slices of the float32 master weights."""
        names = {parameter: name for name, parameter in self._stage.named_parameters()}
        return {names[parameter]: self._leaves[master] for parameter, _, master in self._wrapper.shards()}

    def load_pretrained(self, folder: Path) -> None:
        weights.load_pretrained(folder, self._weights())

    def resume_at(self, steps_done: int) -> None:
        super().resume_at(steps_done)
        for state in self._states().values():
            state["step"].fill_(steps_done)
        self._wrapper.publish()

    def _build_optimizers(self) -> list[torch.optim.Optimizer]:
        held = dict(zip(self._leaves.values(), self._held(self._leaves), strict=True))
        trained = {str(number): leaf for number, leaf in enumerate(held)}
        kinds = {leaf: weights.kinds_of(each.bands[0]) for leaf, each in held.items()}

        def separate(name: str, _: Tensor) -> dict[str, Pieces]:
            return as_pieces([held[trained[name]]])

        return build_optimizers(self._config, self._device, trained, kinds, separate, sharing(self._config))

    @torch.no_grad()
    def _update(self, lr: float, norm: float) -> None:
        """Clips and updates as Megatron's own step does, but with Primus's optimizers in place of its Adam."""
        for part in self._wrapper.optimizer.chained_optimizers:
            if not part.is_stub_optimizer and (masters := part.get_parameters()):
                clip_grad_by_total_norm_fp32(masters, self._config.optimizer.max_grad_norm, norm)
        for master, leaf in self._leaves.items():
            leaf.grad = master.grad
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr
            optimizer.step()
        self._wrapper.optimizer.step_with_ready_grads()
        if self._routers:
            self._routers.load.move_biases()
        self._steps_done += 1

    def _states(self) -> dict[Tensor, dict[str, Tensor]]:
        owners = {leaf: opt for opt in self._optimizers for group in opt.param_groups for leaf in group["params"]}
        return {master: state_of(owners[leaf], leaf) for master, leaf in self._leaves.items()}

    def _seed(self) -> None:
        """Seeds Megatron's generators from the step's number, so that they have no state to save."""
        rank = (self.data_rank, parallel_state.get_pipeline_model_parallel_rank())
        model_parallel_cuda_manual_seed(zlib.crc32(f"{self._config.seed} {self._steps_done} {rank}".encode()))

    def _biases(self) -> dict[str, Tensor]:
        return {name: each for name, each in self._stage.named_buffers() if name.endswith("router.expert_bias")}

    def _masters(self) -> dict[Tensor, Tensor]:
        return {shard.master: shard.master for shard in self._wrapper.shards()}

    def _weights(self) -> dict[str, Pieces]:
        biases = [
            Held(bands_of(name, bias.shape, self._config.model, self._place), 1, 0, bias)
            for name, bias in self._biases().items()
        ]
        return as_pieces([*self._held(self._masters()), *biases])

    def _held(self, values: Mapping[Tensor, Tensor]) -> Iterator[Held]:
        """Yields the range that this rank holds of each master weight in `values`, with that weight's tensor there.

        `values` maps master weights to tensors of the same shape, such as themselves or their moments.
        """
        names = {parameter: name for name, parameter in self._stage.named_parameters()}
        for parameter, start, master in self._wrapper.shards():
            if master in values:
                yield Held(
                    bands_of(names[parameter], parameter.shape, self._config.model, self._place),
                    parameter.shape[1:].numel(),
                    start,
                    local_shard(values[master]).view(-1),
                    is_copy=getattr(parameter, "shared", False),  # the last stage's copy of a tied embedding
                )

    def _run(self, batches: Sequence[Batch], *, training: bool) -> Tensor:
        """Takes the batches through Megatron's schedule, and returns the mean loss over all ranks' tokens."""
        config, layout = self._config, self._config.parallelism
        size = micro_batch_size(config)
        microbatches = [each for batch in batches for each in self._split(batch, size)]
        tokens = torch.full((), sum(int((batch.labels != IGNORED).sum()) for batch in batches), device=self._device)
        if training:
            self.arrived_at = time.perf_counter()
        dist.all_reduce(tokens, group=parallel_state.get_data_parallel_group())
        if routers := self._routers if training else None:
            routers.load.begin_step(batches)
        # Megatron averages over microbatches and over ranks, which may have unequal numbers of labels.
        scale = len(microbatches) * layout.dp / tokens

        def forward(data: Iterator[tuple[Tensor, ...]], model: Any) -> tuple[Tensor, Callable[[Tensor], Any]]:
            inputs, labels, *is_token = next(data)

            def loss_of(output: Tensor) -> tuple[Tensor, Tensor]:
                if config.train.loss == "fused":
                    return output * scale, output.detach()
                summed = (output * (labels != IGNORED)).sum()  # the same on every tensor-parallel rank
                return summed * scale, summed.detach() / layout.tp

            run = partial(model, inputs, None, None, labels=labels)
            return routers.watch(run, *is_token) if routers else run(), loss_of

        self._wrapper.model.train(training)
        # Megatron decorates its fused functions with torch.compile whatever its config says.
        compiles = config.train.compile or config.train.loss == "compiled"
        with torch.compiler.set_stance("default" if compiles else "force_eager"):
            losses = get_forward_backward_func()(
                forward_step_func=forward,
                data_iterator=iter(microbatches),
                model=self._wrapper.model,
                num_microbatches=len(microbatches),
                seq_length=config.train.seq_len,
                micro_batch_size=size,
                forward_only=not training,
            )
        total = sum(losses, torch.zeros((), device=self._device))
        dist.all_reduce(total)
        return total / tokens

    def _split(self, batch: Batch, size: int) -> Iterator[tuple[Tensor, ...]]:
        """Yields each microbatch's inputs and labels, and for a model with experts which inputs are not padding."""
        arrays = [batch.inputs, batch.labels, *([without_padding(batch)] if self._routers else [])]
        return zip(*(to_device(each, self._device).split(size) for each in arrays), strict=True)


def _form_groups(settings: dict[str, Any]) -> None:
    kinds = ("tensor_model", "pipeline_model", "expert_model", "expert_tensor")
    degrees = [*(f"{kind}_parallel_size" for kind in kinds), "num_distributed_optimizer_instances"]
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        **{name: settings[name] for name in degrees},
        distributed_timeout_minutes=world_timeout().total_seconds() / 60,  # the watchdog reports a hang first
        create_gloo_process_groups=False,
    )
