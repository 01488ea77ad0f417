"""A run's settings in a few words."""

from primus.config.schema import RunConfig
from primus.data.video.shapes import clip_shape


def describe_sample(config: RunConfig) -> str:
    return str(clip_shape(config)) if config.model.is_video else f"{config.train.seq_len} tokens"


def describe_training(config: RunConfig) -> str:
    train = config.train
    settings = {
        f"LoRA of rank {config.lora.rank}": config.lora.rank,
        f"flow shift {config.flow.shift:g}": config.model.is_video,
        f"{train.activation_checkpoint} checkpointing".replace("none", "no"): True,
        f"{train.loss} loss": not config.model.is_video,
        "compiled": train.compile,
        "layers kept gathered": train.keep_gathered,
        "routing forced even": train.even_routing,
    }
    return ", ".join(words for words, applies in settings.items() if applies)
