"""What only a video run needs settled: its clips' shape, its encoders, its cache and its prompts."""

from pathlib import Path

from primus.config.convert import updated
from primus.config.places import absolute, is_writable, latents_cache, name_or_absolute
from primus.config.schema import RunConfig
from primus.data.video.manifest import prompts_of
from primus.data.video.shapes import FRAME_STRIDE, PATCH, clip_shape, latent_shape
from primus.errors import Refusal
from primus.weights.pipeline import check_encoders

MAX_POSITIONS = 1024
"""Along each axis: the length of the transformer's rotary tables."""
_SOURCE = "checkpoint.init_from"


def check_video_shape(config: RunConfig) -> None:
    model, data = config.model, config.data
    if not model.is_video:
        if data.kind == "video" or config.task == "generate":
            wanted = "data=video" if data.kind == "video" else "task=generate"
            raise Refusal(f"{wanted} is for video models, and {model.name} is a language model. Try model=wan2.1_tiny.")
        return
    if data.kind not in ("mock", "video"):
        raise Refusal(f"{model.name} is a video model, and data={data.name} is text. Use data=video or data=mock.")
    for key, frames in (("frames", data.frames), ("min_frames", data.min_frames or 1)):
        if extra := (frames - 1) % FRAME_STRIDE:
            raise Refusal(
                f"data.{key}={frames} is not one more than a multiple of {FRAME_STRIDE}, as the VAE needs. "
                f"Use {frames - extra} or {frames - extra + FRAME_STRIDE}."
            )
    unit = model.video.vae_stride * PATCH
    for key, pixels in (("height", data.height), ("width", data.width)):
        if pixels % unit:
            raise Refusal(
                f"data.{key}={pixels} is not a multiple of {model.name}'s {unit} pixels to a token. "
                f"Use {max(1, round(pixels / unit)) * unit}."
            )
    frames, height, width = latent_shape(model, clip_shape(config))
    if max(frames, height // PATCH, width // PATCH) > MAX_POSITIONS:
        raise Refusal(f"{clip_shape(config)} is past Wan's {MAX_POSITIONS} positions along an axis. Use less.")
    if config.lora.alpha and not config.lora.rank:
        raise Refusal("lora.alpha has no effect without an adapter. Add lora.rank.")


def resolve_video_inputs(config: RunConfig) -> RunConfig:
    generate, encoders = config.generate, config.model.video.encoders
    if config.task == "generate" and not config.checkpoint.init_from:
        raise Refusal(f"task=generate needs weights. Give {_SOURCE}: a run's folder, or a pipeline's name or folder.")
    if config.lora.rank and config.data.kind == "video" and config.task == "train" and not config.checkpoint.init_from:
        raise Refusal(f"lora.rank={config.lora.rank} would adapt random weights. Give trained ones as {_SOURCE}.")
    paths = {
        "model.video.encoders": encoders and name_or_absolute(encoders),
        "generate.prompts": generate.prompts and absolute(generate.prompts),
        "generate.image": generate.image and absolute(generate.image),
    }
    config = updated(config, paths)
    prompts_of(config)
    if config.generate.image:
        _check_image(Path(config.generate.image))
    if config.needs_encoders:
        check_encoders(config, offline=config.dry_run)
        if config.launcher.name == "local" and not is_writable(latents_cache(config)):
            raise Refusal(
                f"The latents cannot be cached in {latents_cache(config)}. Set data.cache_dir to a writable folder."
            )
    return config


def _check_image(path: Path) -> None:
    from PIL import Image

    try:
        Image.open(path).close()
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise Refusal(
            f"generate.image={path} cannot be read: {getattr(error, 'strerror', None) or 'not an image'}."
        ) from None
