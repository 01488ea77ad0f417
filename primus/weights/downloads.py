"""Lists what a run needs from the Hugging Face Hub, and downloads it from the machine that launches the run."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from primus.config.places import absolute
from primus.config.schema import RunConfig
from primus.config.schema.data import Data
from primus.data.tokenizer import find_files
from primus.data.tokenizer.resolve import uses_tokenizer
from primus.errors import Refusal
from primus.io.hub import using_cache
from primus.io.hub_failures import Unreachable
from primus.plugins import family_of, task_of
from primus.runs.checkpoints import checkpoint_dir
from primus.runs.folder import RunFolder
from primus.weights.adapter import read_adapter
from primus.weights.base import base_of, base_of_run
from primus.weights.snapshots import Files
from primus.weights.source import code_files, pretrained_files

_CACHE_VARIABLES = {"HF_HUB_CACHE": "", "HF_HOME": "hub", "XDG_CACHE_HOME": "huggingface/hub"}
"""The variables that place the Hub's cache, strongest first. Each has the cache's path within the folder it names."""


def needed_from_the_hub(config: RunConfig) -> list[Files]:
    """Returns the weights, code and encoders that the run will load by name, whether or not they are cached."""
    if not task_of(config).builds_model:
        return []
    code = code_files(config) if config.model.trust_remote_code else None
    encoders = family_of(config).encoder_files(config) if config.needs_encoders else None
    return [each for each in (*_weights(config), code, encoders) if each and each.is_on_the_hub]


def _weights(config: RunConfig) -> Iterator[Files]:
    """Yields the weights that the run will load.

    A run that goes on from a checkpoint needs no starting weights, unless they are the base of its LoRA.
    """
    source, base = config.checkpoint.init_from, None
    if config.run.dir and RunFolder(config.folder).saved_steps():
        base = base_of_run(str(config.folder))
    elif config.branch.parent:
        base = base_of(checkpoint_dir(RunFolder(Path(config.branch.parent)), config.branch.step))
    elif source and RunFolder(Path(source)).holds_run():
        base = base_of_run(source)
    elif source:
        yield from _with_bases(pretrained_files(config))
    if base and not base.step:
        yield from _with_bases(base.files(config))


def _with_bases(files: Files) -> Iterator[Files]:
    """Yields those files and, if they are an adapter, the files of the models below it."""
    yield files
    if adapter := read_adapter(files.source):
        yield from _with_bases(adapter.base_files())


class Downloads:
    """Fills the ranks' cache before any GPU is held. The runs of a sweep share one, so that nothing is tried twice."""

    def __init__(self, say: Callable[[str], None], warn: Callable[[str], None]) -> None:
        self._say, self._warn = say, warn
        self._outcomes: dict[tuple[Path, Files], Refusal | None] = {}

    def fetch(self, config: RunConfig) -> None:
        """Downloads what the run needs, or refuses the run.

        If this machine cannot reach the Hub and the job's nodes may, the download is left to them.
        """
        needed, tokenizers = needed_from_the_hub(config), _named_tokenizers(config)
        if not (needed or tokenizers) or not (cache := _cache_of_the_ranks(config)):
            return
        with using_cache(cache):
            for files in needed:
                if (cache, files) not in self._outcomes:
                    self._outcomes[cache, files] = self._try(config, files, cache)
                if refusal := self._outcomes[cache, files]:
                    raise refusal
            try:
                for (
                    name
                ) in tokenizers:  # the checks have put them in the launcher's cache, and the ranks may use another
                    find_files(name, config.data.tokenizer_revision if name == config.data.tokenizer else None)
            except Refusal as refusal:
                if uses_tokenizer(config) and not _is_left_to_the_nodes(config, refusal):
                    raise

    def _try(self, config: RunConfig, files: Files, cache: Path) -> Refusal | None:
        """Downloads the files unless they are cached. Returns the refusal, if the run cannot get them."""
        if found := files.cached():
            if _is_new(config):  # a checkpoint has a copy of the small files
                files.add_model_files(found)
            return None
        self._say(f"Downloading {files} into {cache}.")
        try:
            folder = files.folder()
            if _is_new(config) and files == pretrained_files(config):
                family_of(config).check_downloaded_weights(config, files.source, folder)
        except Refusal as refusal:
            if not _is_left_to_the_nodes(config, refusal):
                return refusal
            self._warn(f"This machine cannot reach the Hugging Face Hub, so the job's nodes will download {files}.")
        return None


def _is_new(config: RunConfig) -> bool:
    """Returns whether the run is neither a branch nor a resume."""
    return not (config.branch.parent or (config.run.dir and RunFolder(config.folder).saved_steps()))


def _named_tokenizers(config: RunConfig) -> list[str]:
    """Returns the names on the Hub of the run's tokenizer, and of the one that lends its chat template.

    `task=preprocess` takes them whatever its data is, since the run that it prepares for may have other data.
    """
    task, data = task_of(config), config.data
    if not (task.builds_model and (task.only_prepares or uses_tokenizer(config))):
        return []
    names = [data.tokenizer] if data.tokenizer != Data.tokenizer else []
    names += [data.chat_template] if data.chat_template and "/" in data.chat_template else []
    return [name for name in names if not Path(name).is_absolute()]


def _cache_of_the_ranks(config: RunConfig) -> Path | None:
    """Returns the Hub cache that the ranks will use.

    It returns None if that is on the nodes' local disks, or if only a shell there can tell where it is.
    """
    from huggingface_hub import constants

    for name, below in _CACHE_VARIABLES.items():
        if name not in config.env and _is_set_on_the_nodes(config, name):
            return None
        if value := config.env.get(name) or (name not in os.environ and config.hw.env.get(name)):
            folder = Path(absolute(value))
            return folder / below if config.uses_this_python or os.path.isdir(folder) else None  # noqa: PTH112
        if name in os.environ:
            break
    return Path(constants.HF_HUB_CACHE)


def _is_set_on_the_nodes(config: RunConfig, name: str) -> bool:
    return not config.runs_here and any(re.search(rf"\b{name}=", line) for line in config.launcher.setup_lines)


def _is_left_to_the_nodes(config: RunConfig, refusal: Refusal) -> bool:
    """Returns whether the nodes should try a download that failed here. They may reach a Hub that this one cannot."""
    offline = (os.environ | config.env).get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE")
    may_ask = not offline or _is_set_on_the_nodes(config, "HF_HUB_OFFLINE")
    return isinstance(refusal, Unreachable) and not config.runs_here and may_ask
