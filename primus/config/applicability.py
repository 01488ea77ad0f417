"""Which keys mean something for a model and a task. The others are refused when given, and never shown."""

from collections.abc import Sequence

from primus.config import keys
from primus.config.schema import RunConfig
from primus.errors import Refusal

_LANGUAGE_ONLY = (
    *(f"model.{name}" for name in ("n_kv_heads", "head_dim", "vocab_size", "tie_embeddings", "rope_", "moe.", "mla.")),
    *(f"data.{name}" for name in ("tokenizer", "weights", "subset", "split", "eval_split")),
    *("train.seq_len", "train.loss", "train.even_routing", "precision.experts", "kernels.grouped_mm"),
)
_VIDEO_ONLY = (
    *(f"data.{name}" for name in ("frames", "height", "width", "fps", "min_frames", "buckets")),
    *("model.video.", "flow.", "lora.", "generate."),
)
_TASKS_WITH_A_SECTION = ("collectives", "preflight")


def applicable(config: RunConfig, flat: keys.Tree) -> keys.Tree:
    """`flat` without the keys of another kind of model, or of another task."""
    foreign = _LANGUAGE_ONLY if config.model.is_video else _VIDEO_ONLY
    foreign += tuple(f"{task}." for task in _TASKS_WITH_A_SECTION if task != config.task)
    return {
        key: value for key, value in flat.items() if not key.startswith(foreign) and (key, value) != ("objective", None)
    }


def check_keys_apply(config: RunConfig, given: frozenset[str]) -> None:
    for key in sorted(given):
        if reason := why_unused(config, key):
            raise Refusal(reason)


def why_unused(config: RunConfig, key: str) -> str | None:
    section, dot, _ = key.partition(".")
    if dot and section in _TASKS_WITH_A_SECTION and section != config.task:
        return f"{key} has no effect with task={config.task}. Add task={section}, or leave it out."
    if key.startswith(_unused_by_model(config)):
        kind = "video" if config.model.is_video else "language"
        return f"{key} has no meaning for {config.model.name}, a {kind} model. Leave it out, or choose another."
    return None


def check_typed_keys_have_effect(config: RunConfig, typed: Sequence[str]) -> None:
    """A site's Slurm and container settings are there for every run; typed ones are meant for this one."""
    unused = {
        "launcher": config.launcher.name == "local" and "on this machine. Add launcher=slurm",
        "container": config.container.name == "none" and "outside a container. Add container=docker",
    }
    for key in typed:
        group, dot, _ = key.partition(".")
        if dot and unused.get(group) and group not in typed and key != "launcher.wait":
            raise Refusal(f"{key} has no effect {unused[group]}.")


def _unused_by_model(config: RunConfig) -> tuple[str, ...]:
    model = config.model
    if model.is_video:
        return _LANGUAGE_ONLY + ("flow.image_share", "generate.image") * (not model.video.takes_images)
    unused = ["model.head_dim"] if model.has_latent_attention else ["model.mla."]
    if model.has_latent_attention and model.kv_heads != model.n_heads:
        unused.append("model.n_kv_heads")
    if not model.moe.n_experts:
        unused += [key for key in keys.key_types() if key.startswith("model.moe.") and key != "model.moe.n_experts"]
    return (*_VIDEO_ONLY, *unused)
