"""The prompts that a diffusion model generates samples from."""

from primus.config.schema import RunConfig
from primus.data.conversations.prompts import as_text, given_prompts
from primus.data.video.clips import training_clips
from primus.errors import Refusal
from primus.plugins import source_of, task_of

SAMPLES_IN_TRAINING = 2


def prompts_of(config: RunConfig) -> list[str]:
    """Returns the user's prompts, or else the first captions of the data. A run that generates nothing has none."""
    generate = config.generate
    if task_of(config).reads_data and not generate.every:
        return []
    prompts = list(map(as_text, given_prompts(config)))
    if not (prompts or generate.prompts) and not source_of(config).is_synthetic:
        prompts = list(dict.fromkeys(clip.caption for clip in training_clips(config.data) if clip.caption))
        prompts = prompts[:SAMPLES_IN_TRAINING]
    if not prompts:
        raise Refusal('There is no prompt to generate from. Give generate.prompt="...", or a file as generate.prompts.')
    return prompts
