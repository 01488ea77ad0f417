"""Reads the configs of a diffusers pipeline, here or on the Hub, and checks them against the run's model."""

import json
from pathlib import Path

from primus.config.convert import format_value, updated
from primus.config.schema import RunConfig
from primus.data.video.family import diffusion_family
from primus.errors import Refusal
from primus.io.hub import hub_file
from primus.weights.architectures import Settings
from primus.weights.shards import stem_of_part, tensor_files

ENCODERS = "model.video.encoders"
INDEX, TRANSFORMER_CONFIG, VAE_CONFIG = "model_index.json", "transformer/config.json", "vae/config.json"


def commit_of(key: str, source: str, offline: bool, revision: str | None) -> str | None:
    """Returns the commit of a pipeline on the Hub, or `revision` for a folder or if only the network could tell."""
    file = None if Path(source).is_absolute() else hub_file(key, source, INDEX, offline, revision)
    return file.parent.name if file else revision  # the cache keeps each commit in a folder of that name


def with_encoders_commit(config: RunConfig) -> RunConfig:
    """Returns the config with `model.video.revision` set to the commit that the run takes its encoders from."""
    video, start = config.model.video, config.checkpoint
    if video.revision and Path(video.encoders or "/").is_absolute():
        raise Refusal(f"model.video.revision is for a name on the Hub, and {ENCODERS} is none. Leave it out.")
    wanted = video.revision or (start.revision if video.encoders == start.init_from else None)
    commit = video.encoders and commit_of(ENCODERS, video.encoders, config.dry_run, wanted)
    return updated(config, {"model.video.revision": commit})


def read_configs(key: str, source: str, offline: bool, revision: str | None) -> tuple[Settings, Settings] | None:
    """Returns a pipeline's index and its transformer's config, or None if only the network could tell."""
    index, transformer = (_read(key, source, name, offline, revision) for name in (INDEX, TRANSFORMER_CONFIG))
    return None if index is None or transformer is None else (index, transformer)


def check_transformers(config: RunConfig, key: str, source: str) -> None:
    """Refuses a pipeline whose transformers are not those of the run's model, or have no weights."""
    if not (configs := read_configs(key, source, config.dry_run, config.checkpoint.revision)):
        return
    family = diffusion_family(config)
    ours, theirs = family.compared_settings(config.model, *configs)
    if changed := [name for name in ours if ours[name] != theirs.get(name)]:
        listed = "; ".join(
            f"{name} is {format_value(ours[name])} here and {format_value(theirs.get(name))} there" for name in changed
        )
        raise Refusal(f"{key}={source} is not {config.model.name}: {listed}. Choose the matching model=.")
    for name in family.weight_folders(config.model) if Path(source).is_absolute() else ():
        if not tensor_files(Path(source, name), stem_of_part(name)):
            raise Refusal(f"{key}={source} has no .safetensors files in {name}/. Save it with save_pretrained.")


def check_encoders(config: RunConfig) -> None:
    """Refuses encoders whose sizes do not suit the run's model, or whose files are incomplete."""
    family = diffusion_family(config)
    if not (files := family.encoder_files(config)):
        return
    names = (INDEX, VAE_CONFIG, "text_encoder/config.json")
    _, vae, text = (_read(files.key, files.source, name, config.dry_run, files.revision) for name in names)
    if vae is None or text is None:
        return
    for name, theirs in family.encoder_sizes(vae, text).items():
        if theirs != (ours := getattr(config.model.video, name)):
            raise Refusal(
                f"{files} has a {name} of {theirs}, and {config.model.name} {ours}. "
                f"Choose the matching model=, or set model.video.{name}."
            )
    for part in () if files.is_on_the_hub else files.parts:
        if not Path(files.source, part).is_dir():
            raise Refusal(f"{files} has no {part}/. Give a whole diffusers pipeline.")
        tensor_files(Path(files.source, part), stem_of_part(part))  # it refuses a file that is missing or cut short


def _read(key: str, source: str, name: str, offline: bool, revision: str | None) -> Settings | None:
    if (file := hub_file(key, source, name, offline, revision)) is None:
        return None
    try:
        return dict(json.loads(file.read_bytes()))
    except FileNotFoundError:
        raise Refusal(
            f"{key}={source} has no {name}. Give a diffusers pipeline, such as Wan-AI/Wan2.1-T2V-1.3B-Diffusers."
        ) from None
    except (OSError, ValueError, TypeError) as error:
        raise Refusal(f"Cannot read {file} as a pipeline's config: {error}.") from None
