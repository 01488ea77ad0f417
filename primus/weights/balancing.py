"""Says how each model's experts were balanced when it was published, which is how a new run balances them."""

from typing import Any

from primus.config.schema import Config
from primus.plugins import backend_of, source_of
from primus.weights.architectures import HUGGING_FACE, stored_settings, text_section
from primus.weights.hf_config import has_expert_bias

AUX_WEIGHT = "router_aux_loss_coef"
"""The field of a `config.json` that weighs the auxiliary loss of transformers."""
USUAL_AUX_WEIGHT = 1e-3
"""The auxiliary loss's weight in the configs of Qwen3 and DeepSeek V2, and by default in most transformers classes."""
LARGE_AUX_WEIGHT = 0.1
_BIAS_RATE = 1e-3
"""The routing bias's step size in DeepSeek V3's report, and in TorchTitan."""
_MEGATRON_AUX_OPTION = "moe_aux_loss_coeff"


def published_balancing(config: Config) -> dict[str, Any]:
    """Returns the defaults of the keys that balance the experts."""
    if not config.model.n_moe_layers:
        return {}
    bias_rate, weight, scope = _published(config)
    if _MEGATRON_AUX_OPTION in config.backend.overrides:
        weight = 0.0
    return {"model.moe.bias_rate": bias_rate, "model.moe.aux_loss": weight, "model.moe.aux_scope": scope}


def _published(config: Config) -> tuple[float, float | None, str]:
    """Returns the routing bias's rate, and the auxiliary loss's weight and scope.

    A weight of None leaves the choice to the model's class, which only the ranks can see.
    """
    model, fields = config.model, text_section(stored_settings(config.model))
    is_deepseek_v2 = model.has_latent_attention or fields.get("model_type") == "deepseek_v2"
    if is_deepseek_v2:
        weight, scope = fields.get("aux_loss_alpha"), "sample" if fields.get("seq_aux", True) else "layer"
    else:
        # One loss for all layers keeps trained routers even. New routers could each favour other experts under it.
        is_pooled = model.family == HUGGING_FACE or config.checkpoint.init_from
        weight, scope = fields.get(AUX_WEIGHT), "model" if is_pooled else "layer"
    if fields.get("model_type") == "gpt_oss" and (weight or 0) > LARGE_AUX_WEIGHT:
        weight = USUAL_AUX_WEIGHT  # its configs say 0.9, under which the auxiliary loss outweighs the cross-entropy
    if model.family == HUGGING_FACE:  # a run that has a scope already may have begun with its class's weight
        return _BIAS_RATE, None if model.moe.aux_scope else weight, scope
    if has_expert_bias(model) or model.moe.bias_rate or (model.moe.bias_rate is None and _is_benchmark(config)):
        return _BIAS_RATE, 0.0, scope
    return 0.0, USUAL_AUX_WEIGHT if weight is None else weight, scope


def _is_benchmark(config: Config) -> bool:
    """Returns whether the run is on mock data and leaves nothing to export.

    Such a run keeps the setting of AMD's recipes, which give every router a bias.
    """
    checkpoint = config.checkpoint
    has_weights = checkpoint.init_from or checkpoint.every or checkpoint.keep_every or config.model.hf.source
    can_have_bias = not backend_of(config).uses_model_classes and not config.model.moe.aux_loss
    return source_of(config).is_synthetic and can_have_bias and not has_weights
