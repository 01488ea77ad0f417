"""The prompts that videos are generated from."""

from pathlib import Path

from primus.config.schema import RunConfig
from primus.data.video.manifest import read_lines, training_clips
from primus.errors import Refusal

SAMPLES_IN_TRAINING = 2


def prompts_of(config: RunConfig) -> list[str]:
    """Empty for a run that generates nothing."""
    generate = config.generate
    if config.task != "generate" and not generate.every:
        return []
    prompts = [generate.prompt] if isinstance(generate.prompt, str) else list(generate.prompt or ())
    if generate.prompts:
        prompts += filter(None, read_lines(Path(generate.prompts)))
    elif not prompts and config.data.kind == "video":
        prompts = list(dict.fromkeys(clip.caption for clip in training_clips(config.data) if clip.caption))
        prompts = prompts[:SAMPLES_IN_TRAINING]
    if not prompts:
        raise Refusal('There is no prompt to generate from. Give generate.prompt="...", or a file as generate.prompts.')
    return prompts
