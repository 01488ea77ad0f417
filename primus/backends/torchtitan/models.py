"""TorchTitan's model: built, parallelised, initialised, and converted to and from Hugging Face's names."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torchtitan.config import JobConfig
from torchtitan.distributed import ParallelDims
from torchtitan.protocols.train_spec import get_train_spec

from primus.backends.tensors import copy_slice, plain_name, seeded_for
from primus.backends.torchtitan import patches
from primus.backends.torchtitan.layers import LeanMoE
from primus.backends.torchtitan.spec import model_args
from primus.backends.weight_files import open_weights
from primus.config.schema import RunConfig
from primus.errors import RunFailure
from primus.weights.shards import TRANSFORMERS

_ENDS = ("tok_embeddings", "norm", "output")


@dataclasses.dataclass
class Dims(ParallelDims):
    """TorchTitan turns BF16 off under TP or PP without FSDP. FSDP over one rank keeps it on."""

    mixed_precision: bool = False

    @property
    def fsdp_enabled(self) -> bool:
        return super().fsdp_enabled or (self.mixed_precision and (self.tp_enabled or self.pp_enabled))

    @property
    def uses_ddp(self) -> bool:
        return self.dp_replicate_enabled and not self.fsdp_enabled

    def _mesh_exist(self, name: str, degree: int) -> bool:
        return self.fsdp_enabled if name == "fsdp" else super()._mesh_exist(name, degree)


def build_model(config: RunConfig, args: Any) -> nn.Module:
    model = config.model
    if model.has_latent_attention:
        # TorchTitan applies YaRN if and only if this is past the original length. It also sizes the rotary table.
        args.max_seq_len = max(args.max_seq_len, model.rope_original_len + 1 if config.uses_yarn else 0)
    built = get_train_spec(model.architecture).model_cls(args)
    built.norm.eps = model.norm_eps  # TorchTitan's DeepSeek leaves its last norm at the default
    if model.tie_embeddings:
        patches.tie_embeddings(built)
    patches.use_own_layers(built, config)
    return built


def parallelize(config: RunConfig, part: nn.Module, dims: Dims, job: JobConfig) -> nn.Module:
    """Applies TP, EP, activation checkpointing, compilation and FSDP or DDP to the model or to a pipeline stage."""
    for module in part.modules():
        if isinstance(module, LeanMoE):
            module.tp_mesh = dims.get_optional_mesh("tp")
            module.splits_tokens = dims.ep_enabled and not dims.etp_enabled
    part = patches.parallelize(get_train_spec(config.model.architecture).parallelize_fn, config, part, dims, job)
    if config.train.loss == "fused":
        patches.fuse_loss(part, compiled=config.train.compile)
    if config.on_cpu:
        patches.adapt_model(part)
    return part


@torch.no_grad()
def initialise(config: RunConfig, part: Any, args: Any, device: torch.device, *, offload: bool) -> None:
    """Allocates this rank's part of the model, and gives it initial weights that do not depend on the layout.

    Each unit is initialised whole, by TorchTitan's own code and from a seed of its own, and every rank keeps its
    slice. Initialising the shards directly gives all CPU ranks the same numbers.
    """
    part.to_empty(device="cpu" if offload else device)
    for buffer in part.buffers():  # FSDP brings only the parameters back to the device
        buffer.data = buffer.to(device)
    if tied := config.model.tie_embeddings:
        patches.tie_embeddings(part)  # leaving the meta device unties them
    with torch.device("meta"):
        whole = build_model(config, args)
    # A tied weight takes the output layer's initial values: the embedding's would be far too large.
    units = [name for name in _ENDS[tied:] if getattr(part, name) is not None]
    tensors = (*part.named_parameters(remove_duplicate=False), *part.named_buffers())
    targets = {plain_name(name): tensor for name, tensor in tensors}
    for unit in (*units, *(f"layers.{name}" for name in part.layers)):
        alone = _only(whole, unit).to_empty(device=device)
        with seeded_for(unit, config.seed, device):
            alone.init_weights(buffer_device=device)
        for name, tensor in (*alone.named_parameters(), *alone.named_buffers()):
            copy_slice(targets[name], tensor)
        del alone


def _only(whole: Any, unit: str) -> Any:
    """A copy of the model with one unit left in it, as a pipeline stage is."""
    dropped: dict[int, Any] = {id(getattr(whole, name)): None for name in _ENDS if name != unit}
    kept = {name: copy.deepcopy(block) for name, block in whole.layers.items() if f"layers.{name}" == unit}
    return copy.deepcopy(whole, dropped | {id(whole.layers): nn.ModuleDict(kept)})


def to_hugging_face(config: RunConfig, weights: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    adapter = _adapter(config)
    for name in weights:
        yield from adapter.to_hf({name: weights[name]}).items()


def load_pretrained(config: RunConfig, folder: Path, weights: Mapping[str, Tensor]) -> None:
    adapter = _adapter(config)
    files = open_weights(folder, TRANSFORMERS)
    for name, target in weights.items():
        wanted = adapter.to_hf({name: torch.empty(target.shape, device="meta")})
        if name.endswith("expert_bias") and not wanted.keys() & files.keys():
            continue  # the published model routes without a bias, which is a bias of zero
        found = {theirs: files[theirs].get_tensor(theirs) for theirs in wanted if theirs in files}
        for theirs, expected in wanted.items():
            if theirs not in found or found[theirs].shape != expected.shape:
                raise RunFailure(f"{folder} has no {theirs} of shape {list(expected.shape)}, which the model needs.")
        copy_slice(target, adapter.from_hf(found)[name])


def _adapter(config: RunConfig) -> Any:
    return get_train_spec(config.model.architecture).state_dict_adapter(model_args(config), None)
