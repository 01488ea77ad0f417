"""Checks the form in which a run's starting weights are stored, for a plan as for a launch, and says what follows."""

from primus.config.places import name_or_absolute
from primus.config.schema import RunConfig
from primus.io.files import read_json
from primus.io.hub import hub_file
from primus.plan.continuation import has_checkpoint
from primus.plugins import family_of, task_of
from primus.weights.adapter import underlying_model
from primus.weights.base_copy import DTYPES
from primus.weights.model_check import is_placeholder
from primus.weights.quantisation import quantisation_of
from primus.weights.quantised_tensors import plain_tensors
from primus.weights.snapshots import weight_files
from primus.weights.source import INIT_FROM


def check_stored_weights(config: RunConfig) -> list[str]:
    """Refuses quantised weights that cannot be loaded, and returns a note on those that can. It asks no network."""
    source, task = config.checkpoint.init_from, task_of(config)
    loads = task.builds_model and not task.mirrors and not has_checkpoint(config)
    if not (source and loads and family_of(config).exports_like_base):
        return []
    source = name_or_absolute(source)
    source, revision = underlying_model(source) or (source, config.checkpoint.revision)
    file = hub_file(INIT_FROM, source, "config.json", True, revision)
    quantisation = quantisation_of(source, (file and read_json(file)) or {})
    folder = weight_files(config, INIT_FROM, source, revision).cached() if file and not task.starts else None
    if folder and any(folder.glob("*.safetensors")) and not is_placeholder(str(folder)):
        plain_tensors(folder, source)  # this refuses tensors that do not add up, as a launch has done already
    if not quantisation:
        return []
    note = f"The weights of {source} are quantised ({quantisation.method}), and are dequantised as they load."
    if task.only_infers:
        return [note]
    dtype = "float32" if config.precision.dtype == "float32" else DTYPES[quantisation.dtype]
    export = "will be an adapter in float32, or with --merge a model" if config.lora.rank else "will be"
    return [f"{note} An export {export} in {dtype}, not quantised."]
