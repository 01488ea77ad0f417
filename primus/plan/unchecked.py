"""What a dry run could not check, since it asks no network; and the files that the run would leave out."""

from pathlib import Path

from primus.config.schema import RunConfig
from primus.data.files import eval_source, training_sources
from primus.data.hub import dataset
from primus.data.hub_access import hub_file
from primus.data.tokenizer import needs_network
from primus.plan.continuation import has_checkpoint
from primus.weights.source import is_placeholder


def unchecked_notes(config: RunConfig) -> list[str]:
    data, source, encoders = config.data, config.checkpoint.init_from, config.model.video.encoders
    unchecked, notes = [], []
    if data.kind == "hub" and not dataset.is_local(data):
        unchecked.append(f"the dataset {dataset.dataset_name(data)}")
    if data.kind in ("text", "hub") and needs_network(data.tokenizer):
        unchecked.append(f"data.tokenizer={data.tokenizer}")
    if source and not has_checkpoint(config):
        shape = "transformer/config.json" if config.model.is_video else "config.json"
        if hub_file("checkpoint.init_from", source, shape, offline=True) is None:
            unchecked.append(f"checkpoint.init_from={source}")
        elif Path(source).is_absolute() and is_placeholder(source):
            notes.append(f"The weights file in {source} is empty, so only its config was checked. A run needs both.")
    if config.needs_encoders and encoders and not hub_file("model.video.encoders", encoders, "vae/config.json", True):
        unchecked.append(f"model.video.encoders={encoders}")
    if unchecked:
        notes.append(f"A dry run asks no network, so it could not check {', nor '.join(unchecked)}.")
    sources = [*training_sources(data), eval_source(data)] if data.kind == "text" else []
    return notes + [note for each in filter(None, sources) for note in each.notes()]
