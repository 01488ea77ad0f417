"""Settles which tokenizer a run uses: the commit of a tokenizer on the Hub, and the spec that a checkpoint holds."""

from pathlib import Path

from primus.config.convert import updated
from primus.config.schema import Config, RunConfig
from primus.data.tokenizer import store
from primus.data.tokenizer.files import (
    BYTES,
    cached_commits,
    find_files,
    folder_of,
    in_folder,
    is_on_the_hub,
    needs_network,
    newest_commit,
)
from primus.data.tokenizer.spec import plain_fingerprint
from primus.errors import Refusal
from primus.io.hub import is_commit
from primus.plugins import family_of, source_of, task_of
from primus.runs.checkpoints import TOKENIZER, checkpoint_dir, trained_config
from primus.runs.folder import RunFolder

REVISION = "data.tokenizer_revision"


def uses_tokenizer(config: Config) -> bool:
    """Returns whether the run encodes or decodes any text."""
    return config.generates or (task_of(config).reads_data and not source_of(config).is_synthetic)


def resolve_tokenizer(config: RunConfig, given: frozenset[str]) -> RunConfig:
    """Returns the config with the tokenizer's commit recorded, if it is on the Hub and the commit can be known."""
    name, revision = config.data.tokenizer, config.data.tokenizer_revision
    pin_tokenizer(config)
    if not is_on_the_hub(name):
        if revision and REVISION in given:
            raise Refusal(f"{REVISION} is for a name on the Hub, and data.tokenizer={name} is not one. Leave it out.")
        return updated(config, {REVISION: None})
    if not revision and (copy := _trained_copy(config)):
        return updated(config, {REVISION: _commit_with(name, copy)})
    if not revision and name in (config.checkpoint.init_from, config.model.hf.source):
        of_weights = config.checkpoint.init_from in (name, None) and is_commit(config.checkpoint.revision)
        revision = config.checkpoint.revision if of_weights else None
    if uses_tokenizer(config) and not config.dry_run:
        revision = newest_commit(name, revision)
    elif not needs_network(name, revision):
        revision = folder_of(find_files(name, revision)).name
    return updated(config, {REVISION: revision})


def pin_tokenizer(config: Config) -> None:
    """Makes this process read the run's tokenizer as the run's newest checkpoint did, or else as its parent's did."""
    copy = _trained_copy(config) if config.data.tokenizer != BYTES else None
    store.run_context.trusts_code = config.data.trust_remote_code or config.model.trust_remote_code
    store.run_context.pinned = store.load(copy / store.SPEC_FILE, in_folder(copy)) if copy else None


def refuse_unasked_bytes(config: RunConfig, given: frozenset[str]) -> None:
    """Refuses to start trained weights on raw bytes only because they came without a tokenizer."""
    is_default = config.data.tokenizer == BYTES and "data.tokenizer" not in given
    encodes = config.generates or (uses_tokenizer(config) and source_of(config).knows_tokenizer(config.data))
    if not (is_default and encodes and family_of(config).reads_tokens):
        return
    weights = config.branch.parent or config.checkpoint.init_from
    if weights and not _may_know_bytes(RunFolder(Path(weights))):
        raise Refusal(
            f"{weights} has no tokenizer.json, and no other tokenizer. Give data.tokenizer the name or folder of the "
            "one that its weights were trained with, or data.tokenizer=bytes if they were trained on raw bytes."
        )


def _may_know_bytes(run: RunFolder) -> bool:
    """Returns whether the weights come from a run that was trained on bytes, or that has learnt no text at all."""
    if not run.holds_run():
        return False
    earlier = trained_config(run)
    source = source_of(earlier)
    return not earlier.checkpoint.init_from if source.is_synthetic else source.knows_tokenizer(earlier.data)


def _trained_copy(config: Config) -> Path | None:
    """Returns the copy of the tokenizer in the run's newest checkpoint, or else in the checkpoint that it branches
    from.
    """
    run = RunFolder(config.folder) if config.run.dir else None
    copies = [checkpoint_dir(run, step) for step in reversed(run.saved_steps())] if run else []
    if config.branch.parent:
        copies.append(checkpoint_dir(RunFolder(Path(config.branch.parent)), config.branch.step))
    return next((each / TOKENIZER for each in copies if (each / TOKENIZER).is_dir()), None)


def _commit_with(name: str, copy: Path) -> str | None:
    """Returns the cached commit that has the same files as a checkpoint's copy.

    It serves runs that recorded no commit.
    """
    trained = plain_fingerprint(in_folder(copy))
    return next((commit for commit, files in cached_commits(name).items() if plain_fingerprint(files) == trained), None)
