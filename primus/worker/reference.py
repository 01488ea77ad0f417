"""Scores every pair with the starting weights, once, so that DPO holds no second model."""

from typing import Any, cast

from primus.data.preference import Preference
from primus.io.files import write_atomically
from primus.objectives.dpo import scores
from primus.plugins import objective_of, source_of
from primus.training.engine import Engine, LanguageEngine
from primus.weights.base import REFERENCE, Base
from primus.worker.checkpoint.starting_weights import start_from_weights, starting_step, with_digests
from primus.worker.rank import Rank


def score_reference(rank: Rank, engine: Engine) -> None:
    """Before any checkpoint is loaded. A run that has one keeps its scores; any other may start from other weights."""
    config, world, source = rank.config, rank.world, source_of(rank.config)
    if not isinstance(source, Preference) or objective_of(config).name != "dpo":
        return
    has_scores = bool(rank.folder.saved_steps()) and source.read_reference(source.examples(config)) is not None
    if all(world.gather(has_scores)):
        return
    if config.checkpoint.init_from:
        _load_reference(rank, engine)
    batches, share, mine = source.every_batch(config, engine.data_rank), rank.group(), dict[int, list[float]]()
    for done, make in enumerate(batches):
        share.progress("scoring the reference", done, len(batches))
        batch: Any = make()
        mine |= zip(batch.pairs.tolist(), cast(LanguageEngine, engine).infer(scores, batch).tolist(), strict=True)
    share.progress("scoring the reference", len(batches), len(batches))
    everyone = {number: both for own in world.gather(mine) for number, both in own.items()}
    if world.rank == 0:
        source.write_reference(config, everyone)
    world.barrier()


def _load_reference(rank: Rank, engine: Engine) -> None:
    """Loads the starting weights. Once the run has a checkpoint, they must be those that it began with."""
    config, file = rank.config, rank.folder.reference_weights_file
    if began_with := rank.world.gather(Base.read(file) if rank.folder.saved_steps() else None)[0]:
        began_with.folder(config, REFERENCE)
    start_from_weights(rank, engine, quietly=True)
    if not began_with:
        settings = config.checkpoint
        weights = with_digests(rank, Base(settings.init_from or "", settings.revision, starting_step(rank), ""))
        if rank.world.rank == 0:
            file.parent.mkdir(exist_ok=True)
            write_atomically(file, weights.as_json())
