"""Refuses a model whose sizes do not go together."""

from primus.config.applicability import check_keys_apply
from primus.config.compose import Request
from primus.config.schema.model import Model
from primus.errors import Refusal
from primus.plan.video import check_video_shape


def check_shape(request: Request) -> None:
    model = request.config.model
    check_keys_apply(request.config, request.given)
    check_video_shape(request.config)
    if model.has_latent_attention:
        rotary, source = model.mla.rope_head_dim, "model.mla.rope_head_dim"
    else:
        rotary, source = model.head_size, "model.head_dim" if model.head_dim else "model.dim / model.n_heads"
        if not model.head_dim and model.dim % model.n_heads:
            raise Refusal(f"model.n_heads={model.n_heads} does not divide model.dim={model.dim}. Change one.")
        if model.n_heads % model.kv_heads:
            raise Refusal(
                f"model.n_kv_heads={model.kv_heads} does not divide model.n_heads={model.n_heads}. Change one."
            )
    if rotary % 2:
        raise Refusal(f"{source} is {rotary}, and the rotary embedding turns pairs of values. Make it even.")
    if model.moe.n_experts:
        _check_experts(model)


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
