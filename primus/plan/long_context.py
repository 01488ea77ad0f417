"""Compares the length of a run's documents with the context that its starting weights have learnt."""

import contextlib
import math
from pathlib import Path
from typing import Any, NamedTuple

from primus.config.convert import updated
from primus.config.places import name_or_absolute
from primus.config.schema import Config, RunConfig
from primus.data.chat import Chat
from primus.errors import Refusal
from primus.io.files import read_json
from primus.io.hub import hub_file
from primus.plan.branch import is_new_branch
from primus.plan.continuation import has_checkpoint, is_done
from primus.plugins import family_of, source_of, task_of
from primus.runs.checkpoints import trained_config
from primus.runs.folder import RunFolder
from primus.terminal import Output, tokenising
from primus.weights.architectures import HUGGING_FACE, Settings, language_fields, position_limit, stored_settings
from primus.weights.context import QWEN3_CONTEXT, rope_of, stated_context, takes_yarn, unscaled_context
from primus.weights.hf_config import hf_config
from primus.weights.source import INIT_FROM

SCALING, ORIGINAL, CONTEXT = "model.rope_scaling", "model.rope_original_len", "model.context_len"
_MAX_ANCESTORS = 20


class _Start(NamedTuple):
    """The weights that a run starts from."""

    settings: Settings
    context: int | None
    is_published: bool
    """Whether they go back to a `config.json`, and not to one of Primus's runs from scratch."""


def length_to_scale(config: Config, given: frozenset[str]) -> dict[str, Any]:
    """Returns the `model.rope_original_len` that a given `model.rope_scaling` extends, unless that is given too."""
    model, is_qwen = config.model, config.model.architecture == "qwen3"
    if SCALING not in given or ORIGINAL in given or model.rope_scaling == 1 or model.has_latent_attention:
        return {}
    if (config.checkpoint.init_from or config.branch.parent) and _resumes(config):  # it keeps its first length
        return {}
    start = _start_of(config)
    if model.architecture == "llama3" and not (start and start.is_published):
        return {}
    settings = start.settings if start else stored_settings(model)
    length = (settings and unscaled_context(settings)) or (is_qwen and QWEN3_CONTEXT)
    return {ORIGINAL: length} if length else {}


def context_of(config: Config) -> int | None:
    """Returns the longest document that the run's model is meant for, or None if nothing states that."""
    if (start := _start_of(config)) and start.is_published:
        return _context_after(config, start)
    stated = stated_context(stored_settings(config.model))
    return stated and max(stated, config.model.context_len or 0, _scaled_length(config))


def check_context(config: RunConfig) -> tuple[RunConfig, list[str]]:
    """Refuses to train published weights on documents past their context.

    In any other such run it returns a note, and the config with the context that the run's export must state.
    """
    task, source, model = task_of(config), source_of(config), config.model
    if not (family_of(config).reads_tokens and task.builds_model and task.reads_data) or task.mirrors:
        return config, []
    if model.context_len and (limit := position_limit(model)):
        raise Refusal(
            f"{model.name} has learnt a table of {limit:,} positions, which {CONTEXT} cannot extend. Leave it out."
        )
    if _resumes(config) or is_done(config):
        return config, []
    start, trains = _start_of(config), task.trains or not task.starts
    context = _context_after(config, start) if start else context_of(config)
    notes = _rotary_notes(config, start) if start and start.is_published else []
    if not context or config.train.seq_len <= context:
        return config, notes
    if (longest := _longest_document(config)) is None:
        unchecked = f"A conversation past {model.name}'s context of {context:,} tokens would be refused at the launch."
        return config, [*notes, *([unchecked] if start and start.is_published else [])]
    if longest <= context:
        return config, notes
    what = "a conversation has" if source.packs else "train.seq_len is"
    problem = f"{model.name} has a context of {context:,} tokens, and {what} {longest:,}."
    if start and start.is_published and trains and not source.is_synthetic:
        raise Refusal(f"{problem} {_ways_out(config, start, context, longest)}")
    if start:
        notes.append(f"{problem} Its weights have not learnt the later positions.")
    return (updated(config, {CONTEXT: longest}) if trains else config), notes


def _resumes(config: Config) -> bool:
    return has_checkpoint(config) and not is_new_branch(config)


def _start_of(config: Config, depth: int = 0) -> _Start | None:
    """Returns the starting weights as far as they are known without the network, or None for random ones."""
    if not (source := config.branch.parent or config.checkpoint.init_from) or depth > _MAX_ANCESTORS:
        return None
    source, settings = name_or_absolute(source), stored_settings(config.model)
    with contextlib.suppress(Refusal):  # the check of the weights says what is wrong with them
        if (run := RunFolder(Path(source))).holds_run():
            before, settings = _start_of(earlier := trained_config(run), depth + 1), hf_config(earlier)
            if before and before.is_published:
                context, source_of_run = _context_after(earlier, before), source_of(earlier)
                if context and not (source_of_run.packs or source_of_run.is_synthetic):
                    context = max(context, earlier.train.seq_len)  # earlier releases did not record a longer context
                return _Start(settings, context, True)
            return _Start(settings, stated_context(settings), False)
        if source != config.model.hf.source:
            file = hub_file(INIT_FROM, source, "config.json", True, config.checkpoint.revision)
            settings = (file and read_json(file)) or settings
    return _Start(settings, stated_context(settings), True) if "model_type" in settings else None


def _context_after(config: Config, start: _Start) -> int | None:
    """Returns the context of the starting weights, as the run's own keys extend it."""
    if not start.context:
        return None
    ours, theirs = (rope_of(language_fields(each)) for each in (_settings_of(config), start.settings))
    context = start.context
    if ours["rope_scaling"] != theirs["rope_scaling"]:
        context = _scaled_length(config) or unscaled_context(start.settings) or context
    if ours["rope_theta"] != theirs["rope_theta"]:  # another base is another way to extend the context, to any length
        context = max(context, config.train.seq_len)
    return max(context, config.model.context_len or 0)


def _settings_of(config: Config) -> Settings:
    with contextlib.suppress(Refusal):
        return hf_config(config)
    return {}


def _scaled_length(config: Config) -> int:
    model = config.model
    is_scaled = config.uses_yarn if model.has_latent_attention else model.rope_scaling != 1
    return int(model.rope_scaling * model.rope_original_len) * is_scaled


def _longest_document(config: RunConfig) -> int | None:
    """Returns the most tokens that a document may have, or None if that takes the data, which is not being read.

    Positions start again in each conversation, so a packed sample may be longer than the context.
    """
    if not isinstance(source := source_of(config), Chat):
        return config.train.seq_len
    if config.dry_run or not task_of(config).starts or (task_of(config).only_prepares and not config.uses_this_python):
        return None
    with tokenising(Output(as_json=True)) as on_progress:
        return source.examples(config, on_progress).longest_conversation()


def _ways_out(config: RunConfig, start: _Start, context: int, longest: int) -> str:
    model, ways = config.model, [f"Use train.seq_len={context} or less"]
    if model.has_latent_attention and not config.uses_yarn and model.rope_scaling != 1:
        ways.append("extend the context with model.mla.yarn=true")
    elif not model.has_latent_attention and (model.family != HUGGING_FACE or takes_yarn(start.settings)):
        original = model.rope_original_len if _scaled_length(config) else unscaled_context(start.settings) or context
        ways.append(f"extend the context with {SCALING}={math.ceil(longest / original)}")
    ways.append(f"train past it with the rotary embedding unchanged, by {CONTEXT}={longest}")
    return "; or ".join(ways) + "."


def _rotary_notes(config: RunConfig, start: _Start) -> list[str]:
    ours, theirs = (rope_of(language_fields(each)) for each in (_settings_of(config), start.settings))
    if ours == theirs or not task_of(config).trains:
        return []
    note = "The run changes the rotary embedding of its starting weights, and its export's config will say so."
    return [note + " An adapter cannot: use `export --merge`." * bool(config.lora.rank)]
