"""Resolves the branch or tag of a dataset on the Hub to a commit, which a run records in `data.revision`."""

import contextlib
import hashlib
from pathlib import Path

from primus.config.convert import updated
from primus.config.places import user_cache
from primus.config.schema import RunConfig
from primus.config.schema.data import Data
from primus.data.readers.files import listed_paths
from primus.data.versions import rules_of
from primus.errors import Refusal
from primus.io.files import write_atomically
from primus.io.hub import TIMEOUT_SECONDS, ask_the_hub, is_commit
from primus.io.hub_failures import Busy, Unreachable
from primus.plugins import source_of

DEFAULT_DATASET = "allenai/c4"
REVISION = "data.revision"
FOLDER = "revisions"
"""The folder, in the user's cache, with the commit that each name last stood for. With it, cached data needs no Hub."""


def revision_of(data: Data, name: str) -> str | None:
    """Returns one dataset's revision. For several datasets, `data.revision` reads `owner/a@COMMIT,owner/b@COMMIT`."""
    if not data.revision or "@" not in data.revision:
        return None if Path(name).is_absolute() else data.revision
    return dict(each.partition("@")[::2] for each in data.revision.split(",")).get(name)


def resolve_revision(config: RunConfig, given: frozenset[str]) -> RunConfig:
    """Returns the config with each dataset's commit recorded, if all of them can be known."""
    data, source = config.data, source_of(config)
    paths = listed_paths(data) or ((DEFAULT_DATASET,) if source.name == "hub" else ())
    names = [path for path in paths if "subset" in source.keys and not Path(path).is_absolute()]
    if not names and data.revision and REVISION in given:
        raise Refusal(f"{REVISION} is for a dataset on the Hub, and data.path names none. Leave it out.")
    if not names or not (data.revision or rules_of(data).pins_dataset_commit):
        return updated(config, {REVISION: None})
    commits = {name: _commit(name, revision_of(data, name), offline=config.dry_run) for name in names}
    if not all(commits.values()):
        return config
    several = ",".join(f"{name}@{commit}" for name, commit in commits.items())
    return updated(config, {REVISION: several if len(commits) > 1 else commits[names[0]]})


def _commit(name: str, revision: str | None, *, offline: bool) -> str | None:
    """Returns the commit that a revision names now, or the remembered commit if the Hub cannot be asked."""
    if is_commit(revision):
        return revision
    remembered, known = user_cache() / FOLDER / hashlib.sha256(f"{name}@{revision}".encode()).hexdigest()[:32], None
    with contextlib.suppress(OSError):
        known = remembered.read_text()
    if offline:
        return known

    def request() -> str | None:
        from huggingface_hub import HfApi

        return HfApi().dataset_info(name, revision=revision, expand=["sha"], timeout=TIMEOUT_SECONDS).sha

    try:
        commit = ask_the_hub("data.path", name, request, page=f"datasets/{name}", waits=not known)
    except (Unreachable, Busy):
        if not known:
            raise
        return known
    if commit and commit != known:
        with contextlib.suppress(OSError):
            remembered.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(remembered, commit)
    return commit
