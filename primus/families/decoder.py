"""The base class of decoder-only language models: their checks, parameters and FLOPs."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from primus.config import keys
from primus.config.convert import updated
from primus.config.places import absolute
from primus.config.schema import Config, RunConfig
from primus.config.schema.machine import Parallelism
from primus.config.schema.model import Model
from primus.config.schema.ranges import divisors
from primus.data.text.checks import check_tokenizer
from primus.data.tokenizer import needs_network
from primus.errors import Refusal, RunFailure, one_of
from primus.families import Family
from primus.families.adapter_sizes import (
    active_adapter_parameters,
    adapter_parameters,
    holds_frozen_experts_whole,
    holds_frozen_whole,
    lora_of,
)
from primus.families.block_weights import attention_weights, block_weights, expert_parameters
from primus.plugins import source_of, task_of
from primus.runs.folder import RunFolder
from primus.weights.adapter import MODEL_FILES
from primus.weights.architectures import position_limit
from primus.weights.model_check import check_model_folder
from primus.weights.routed_experts import why_experts_keep_their_code
from primus.weights.tensor_names import check_tensors

MAX_REHEARSAL_RANKS = 8


class Decoder(Family):
    """The base class of language models."""

    modality, noun, objective, unit = "language", "language model", "next_token", "tokens"
    is_causal = reads_tokens = generates_text = exports_like_base = True
    encoder_key, shape_file = "data.tokenizer", "config.json"
    weight_files = MODEL_FILES
    foreign_keys = (
        *(f"data.{name}" for name in ("frames", "height", "width", "fps", "min_frames", "buckets")),
        *("model.video.", "flow.", "generate.image", "generate.negative_prompt", "generate.steps", "generate.guidance"),
    )
    lora_defaults: Mapping[str, Any] = {"plan.auto_checkpoint": True}

    def unused_keys(self, model: Model) -> tuple[str, ...]:
        experts = [key for key in keys.key_types() if key.startswith("model.moe.") and key != "model.moe.n_experts"]
        return (*self.foreign_keys, *self.unused_attention_keys(model), *([] if model.moe.n_experts else experts))

    def unused_attention_keys(self, model: Model) -> list[str]:
        """Returns the prefixes of the keys that belong to another kind of attention than this family's."""
        return ["model.mla."]

    def check(self, config: Config) -> None:
        super().check(config)
        if config.model.moe.n_experts:
            _check_experts(config.model)
        if config.lora.rank:
            _check_targets(config)

    def check_degrees(self, config: Config) -> None:
        model, layout = config.model, config.parallelism
        sizes = {"attention heads" if model.kv_heads == model.n_heads else "key-value heads": model.kv_heads}
        if model.n_moe_layers < model.n_layers:
            sizes["feed-forward columns"] = model.ffn_dim
        if model.n_moe_layers:
            sizes["columns of an expert"] = model.moe.ffn_dim
        for what, size in sizes.items():
            if size % layout.tp:
                raise Refusal(
                    f"parallelism.tp={layout.tp} does not divide {model.name}'s {size} {what}. "
                    f"Use {one_of(divisors(math.gcd(*sizes.values())))}."
                )
        if layout.pp > model.n_layers:
            raise Refusal(
                f"parallelism.pp={layout.pp} is more than {model.name}'s {model.n_layers} layers. "
                f"Use {model.n_layers} stages or fewer."
            )

    def check_sample_splits(self, config: Config) -> None:
        # TP shards the sequence between its layers, and ring attention gives each rank two slices of it.
        multiple = config.parallelism.tp * (2 * config.parallelism.cp if config.world_size > 1 else 1)
        if config.train.seq_len % multiple:
            raise Refusal(
                f"train.seq_len={config.train.seq_len} cannot be split for this layout. Use a multiple of {multiple}."
            )

    def parameters(self, model: Model) -> int:
        tables = 1 if model.tie_embeddings else 2
        return _blocks(model, model.moe.n_experts) + model.dim + tables * model.vocab_size * model.dim

    def trained_linears(self, config: Config) -> list[tuple[int, int]]:
        model, shapes = config.model, []
        only_attention = config.lora.rank and config.lora.targets == "attention"
        for moe, layers in ((False, model.n_layers - model.n_moe_layers), (True, model.n_moe_layers)):
            weights = attention_weights(model) if only_attention else block_weights(model, moe=moe)
            shapes += [(each.rows, each.columns) for each in weights if each.role == "linear"] * layers
        return shapes

    def tokens_per_sample(self, config: Config) -> int:
        return config.train.seq_len

    def flops(self, config: Config) -> dict[str, int]:
        return {"flops_per_token": round(self._flops_per_token(config, config.train.seq_len))}

    def active_parameters(self, model: Model) -> int:
        """Returns the number of parameters that each token is multiplied by."""
        return _active(model)

    def step_metrics(self, config: RunConfig, batches: Sequence[Any]) -> dict[str, float]:
        step = getattr(batches[0], "step", None)
        if (
            not step and getattr(batches[0], "positions", None) is not None
        ):  # this rank's documents stand for the step's
            span = sum(2 * float(batch.positions.mean()) + 1 for batch in batches) / len(batches)
            return {"flops_per_token": round(self._flops_per_token(config, span))}
        if not step:
            return {}
        scored = step.trained_tokens / max(step.tokens, 1) if config.train.loss == "fused" else 1
        return {
            "tokens": step.tokens_so_far,
            "step_tokens": step.tokens,
            "trained_tokens": step.trained_tokens,
            "flops_per_token": round(self._flops_per_token(config, step.attention_span, scored)),
        }

    def _flops_per_token(self, config: Config, span: float, scored: float = 1) -> float:
        """Returns the FLOPs for a token that attends to `span` tokens.

        Only the fraction `scored` of the tokens passes through the output layer, and frozen weights take no gradient.
        """
        model = config.model
        active = self.active_parameters(model) - (1 - scored) * model.vocab_size * model.dim
        frozen = active if config.lora.rank else 0
        return flops_per_token(model, span, active + active_adapter_parameters(model, lora_of(config))) - 2 * frozen

    def check_batches(self, config: RunConfig, batches: Sequence[Any]) -> None:
        """Fails the run on a token past the embedding, which on a GPU would be an unexplained crash.

        A tokenizer may have special tokens that the model has no rows for.
        """
        highest = max((int(ids.max()) for batch in batches for ids in (batch.inputs, batch.labels)), default=0)
        if highest >= config.model.vocab_size:
            raise RunFailure(
                f"the data has token {highest:,}, and {config.model.name}'s embedding has only "
                f"{config.model.vocab_size:,} rows. Remove that token from the data."
            )

    def describe_sample(self, config: Config) -> str:
        return f"{config.train.seq_len} tokens"

    def describe_training(self, config: Config, activation_checkpoint: str) -> list[str]:
        adapter = [_describe_lora(config)] if config.lora.rank else []
        return [*adapter, activation_checkpoint, f"{config.train.loss} loss"]

    def describe_sampling(self, config: Config) -> str:
        return f"up to {config.generate.max_tokens} tokens, at temperature {config.generate.temperature:g}"

    def resolve_inputs(self, config: RunConfig) -> RunConfig:
        if not config.generates:
            return config
        from primus.data.chat.prompts import longest_prompt  # with numpy

        config = updated(config, {"generate.prompts": config.generate.prompts and absolute(config.generate.prompts)})
        if config.dry_run and needs_network(config.data.tokenizer, config.data.tokenizer_revision):
            return config
        check_tokenizer(config, config.dry_run)
        longest = longest_prompt(config)
        limit = config.train.seq_len if task_of(config).reads_data else position_limit(config.model) or longest
        if longest > limit:
            or_else = ", or raise train.seq_len" if task_of(config).reads_data else ""
            raise Refusal(f"A prompt takes {longest:,} tokens, and there is room for {limit:,}. Shorten it{or_else}.")
        return updated(config, {"train.seq_len": max(longest, config.train.seq_len)})

    def small_layout(self, layout: Parallelism) -> Parallelism:
        """Caps each degree at two, and gives up replicas and then shards where that leaves too many ranks."""
        degrees = {name: min(getattr(layout, name), 2) for name in ("dp_replicate", "dp_shard", "tp", "pp", "cp")}
        for name in ("dp_replicate", "dp_shard"):
            if math.prod(degrees.values()) > MAX_REHEARSAL_RANKS:
                degrees[name] = 1
        shards_experts = 1 < layout.ep < layout.dp_shard * layout.cp and layout.tp == 1
        has_room = 2 * math.prod(degrees.values()) <= MAX_REHEARSAL_RANKS
        if shards_experts and has_room and degrees["dp_shard"] * degrees["cp"] == 2:
            degrees["dp_shard"] *= 2  # so that each expert is still sharded
        return updated(layout, degrees | {"ep": min(layout.ep, 2)})

    def miniature(self, config: RunConfig, layout: Parallelism) -> dict[str, Any]:
        """Shrinks the model to widths that are a multiple of 32 on each of two ranks, as FP8's blocks need."""
        model, moe = config.model, config.model.moe
        any_tokens = source_of(config).is_synthetic or config.data.tokenizer == "bytes"
        sizes = {
            "dim": 128,
            "n_layers": 2 * layout.pp,
            "n_heads": 4,
            "n_kv_heads": model.n_kv_heads and (4 if model.kv_heads == model.n_heads else 2),
            "head_dim": model.head_dim and 32,
            "ffn_dim": 256,
            "vocab_size": 512 if any_tokens else model.vocab_size,
            "moe.n_dense_layers": min(moe.n_dense_layers, 1) if model.n_moe_layers else 0,
        }
        if model.n_moe_layers:
            sizes |= {"moe.n_experts": 8, "moe.ffn_dim": 64, "moe.top_groups": 1, "moe.n_groups": min(moe.n_groups, 2)}
            sizes |= {"moe.top_k": min(moe.top_k, 2), "moe.n_shared": min(moe.n_shared, 1)}
        return {"model": updated(model, sizes), "train.seq_len": 64}

    def check_weights(self, config: RunConfig, source: str, given: frozenset[str]) -> dict[str, Any]:
        return check_model_folder(config, source, given)

    def check_downloaded_weights(self, config: RunConfig, source: str, folder: Path) -> None:
        check_tensors(config, source, folder)

    def checkpoint_files(self, config: RunConfig, folder: RunFolder) -> dict[str, bytes]:
        from primus.weights.description import describe_weights  # with numpy

        return describe_weights(config)

    def write_export_settings(
        self, config: RunConfig, folder: RunFolder, step: int, to: Path, dtype: str | None, warn: Callable[[str], None]
    ) -> None:
        from primus.weights.description import write_settings

        write_settings(config, folder, step, to, dtype, warn)


def flops_per_token(model: Model, seq_len: float, active: float | None = None) -> float:
    """Returns a token's FLOPs, forward and backward, by TorchTitan's convention.

    There is no discount for causality, and nothing is added for recomputation. A tied output layer counts, since its
    multiplication is done, though TorchTitan 0.2.2 leaves it out.
    """
    active = _active(model) if active is None else active
    return 6 * active + 6 * model.n_layers * model.n_heads * sum(model.head_sizes) * seq_len


def _check_targets(config: Config) -> None:
    """Refuses a LoRA that would find nothing to adapt."""
    model, targets = config.model, config.lora.targets
    if adapter_parameters(model, lora_of(config)):
        return
    lacks = {"attention": "attention layers", "experts": "routed experts", "all": "linear layers"}[targets]
    cause = f"{model.name} has no {lacks} for lora.targets={targets}"
    if targets == "experts" and model.n_moe_layers:
        cause = f"lora.targets=experts cannot be used, since {why_experts_keep_their_code(config)}"
    raise Refusal(f"{cause}. {'Leave out lora.rank' if targets == 'all' else 'Use lora.targets=all'}.")


def _describe_lora(config: Config) -> str:
    words = f"LoRA of rank {config.lora.rank}"
    if config.world_size == 1:
        return words + " on FP8 weights" * bool(config.precision.scaling)
    place = "whole on each rank" if holds_frozen_whole(config) else "sharded, and gathered for each pass"
    if config.parallelism.ep > 1 and holds_frozen_experts_whole(config):
        place = f"{place}; each expert on one of {config.parallelism.ep} ranks"
    return f"{words} ({'FP8' if config.precision.scaling else 'frozen'} weights {place})"


def _active(model: Model) -> int:
    return _blocks(model, model.moe.top_k) + model.dim + model.vocab_size * model.dim


def _blocks(model: Model, experts: int) -> int:
    """Returns the parameters of all blocks, counting that many routed experts in each block that has experts."""
    dense, sparse = (sum(weight.size for weight in block_weights(model, moe=moe)) for moe in (False, True))
    sparse += experts * expert_parameters(model)
    return (model.n_layers - model.n_moe_layers) * dense + model.n_moe_layers * sparse


def _check_experts(model: Model) -> None:
    moe = model.moe
    if moe.n_experts % moe.n_groups or (moe.n_groups > 1 and moe.n_experts < 2 * moe.n_groups):
        raise Refusal(
            f"model.moe.n_groups={moe.n_groups} must divide the {moe.n_experts} experts into groups of 2 or more."
        )
    if moe.top_groups > moe.n_groups:
        raise Refusal(f"model.moe.top_groups={moe.top_groups} must be at most n_groups, {moe.n_groups}.")
    reachable = moe.n_experts // moe.n_groups * moe.top_groups
    if moe.top_k > reachable:
        raise Refusal(f"model.moe.top_k={moe.top_k} must be at most the {reachable} experts a token can reach.")
