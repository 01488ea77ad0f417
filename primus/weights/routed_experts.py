"""Tells, without torch, what Primus can do with the routed experts of a model's class in `transformers`."""

from primus.config.schema import Config
from primus.weights.architectures import HUGGING_FACE, stored_settings, text_section
from primus.weights.library_source import model_source

_ADAPTED = ("llama4", "granitemoe", "granitemoehybrid", "granitemoeshared")
"""The types whose layers Primus computes, even in a release where they lack the library's experts interface."""
_WITHOUT_THE_INTERFACE = ("aria", "dbrx", "doge", "jetmoe", "longcat_flash")
"""The other types that lack it in transformers 5.10. They stand in for a library whose source cannot be read."""
_PLAIN_SWIGLU = (
    *("afmoe", "deepseek_v2", "deepseek_v3", "deepseek_v32", "dots1", "ernie4_5_moe", "glm4_moe", "glm4_moe_lite"),
    *("glm_moe_dsa", "granitemoe", "granitemoehybrid", "granitemoeshared", "kimi_k2", "lfm2_moe", "minimax_m2"),
    *("mixtral", "olmoe", "qwen2_moe", "qwen3_5_moe", "qwen3_moe", "qwen3_next"),
)


def why_experts_keep_their_code(config: Config) -> str | None:
    """Returns why `backend=transformers` leaves the model's routed experts to its class, or None if it computes them.

    Only the experts that it computes can be spread by `parallelism.ep`, and use Primus's kernels.
    """
    model = config.model
    if model.family != HUGGING_FACE:
        return None
    if model.trust_remote_code:
        return f"{model.name}'s experts are in its own code, by model.trust_remote_code"
    if (kind := _model_type(config)) in _ADAPTED:
        return None
    source = model_source(kind, f"modeling_{kind}") if config.uses_this_python else ""
    has_interface = "@use_experts_implementation" in source if source else kind not in _WITHOUT_THE_INTERFACE
    return None if has_interface else f"{model.name}'s class does not use the experts interface of transformers"


def has_plain_swiglu_experts(config: Config) -> bool:
    """Returns whether the experts are known to be SwiGLU networks without biases or clamps, as DeepEP's kernels are."""
    if config.model.family != HUGGING_FACE:
        return True
    activation = text_section(stored_settings(config.model)).get("hidden_act", "silu")
    return _model_type(config) in _PLAIN_SWIGLU and activation == "silu" and not config.model.trust_remote_code


def _model_type(config: Config) -> str:
    """Returns the language model's type, as the library names its folder."""
    settings = stored_settings(config.model)
    kind = text_section(settings).get("model_type") or settings.get("model_type", "")
    return kind.removesuffix("_text").replace("-", "_")
