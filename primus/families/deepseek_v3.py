"""DeepSeek V3: latent attention, and experts beside shared ones."""

from typing import Any

from primus.config.convert import updated
from primus.config.schema import RunConfig
from primus.config.schema.machine import Parallelism
from primus.config.schema.model import Model
from primus.families import require_even
from primus.families.decoder import Decoder


class DeepSeekV3(Decoder):
    name = architecture = "deepseek_v3"

    def unused_attention_keys(self, model: Model) -> list[str]:
        return ["model.head_dim"] if model.kv_heads == model.n_heads else ["model.head_dim", "model.n_kv_heads"]

    def check_attention(self, model: Model) -> None:
        require_even("model.mla.rope_head_dim", model.mla.rope_head_dim)

    def miniature(self, config: RunConfig, layout: Parallelism) -> dict[str, Any]:
        sizes = {"q_rank": config.model.mla.q_rank and 64, "kv_rank": 64}
        sizes |= dict.fromkeys(("nope_head_dim", "rope_head_dim", "v_head_dim"), 32)
        return super().miniature(config, layout) | {"model.mla": updated(config.model.mla, sizes)}
