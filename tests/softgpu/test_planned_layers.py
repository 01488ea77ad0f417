"""The planner's memory for each kind of layer, against a compiled step at its real width on the hollow device."""

import json

import pytest

from benchmarks.whole_steps import planned_bytes
from primus import api
from primus.families.hugging_face import shortened
from primus.weights.architectures import resized_settings
from tests.softgpu.test_full_size import step_of
from tests.support.full_size import write_config

pytestmark = [pytest.mark.softgpu, pytest.mark.slow]
JOB = "hw=mi355x tune=false checkpoint.init_from=null train.keep_gathered=false"
POLICY = "train.activation_checkpoint"
OTHERS = [
    ("qwen3.5-35b-a3b", ""),
    ("granite-4.0-h-small", f"{POLICY}=gemms train.lighter_layers=1"),
    ("nemotron-3-nano", f"{POLICY}=attention"),
    ("lfm2-8b-a1b", ""),
    ("gemma-4-e2b", ""),
    ("gemma-4-26b-a4b", f"{POLICY}=projections lora.rank=16 parallelism.cp=2"),
    ("gpt-oss-20b", f"{POLICY}=full"),
    ("glm-5", "train.seq_len=8192 train.local_batch_size=2"),  # its indexer also has large weights that get no gradient
]


@pytest.mark.parametrize(
    ("name", "line"),
    [("lfm2-1.2b", ""), *(pytest.param(*each, marks=pytest.mark.exhaustive) for each in OTHERS)],
)
def test_one_layer_of_each_kind_takes_within_a_tenth_of_its_planned_memory(tmp_path, name, line):
    """The vocabulary is small, so that the peak is in the layers and not at the loss."""
    whole = api.compose([f"model={write_config(tmp_path, name)}", "hw=mi355x"]).config.model
    (tmp_path / "config.json").write_text(json.dumps(resized_settings(shortened(whole, 8192))))
    line = f"model={tmp_path} {JOB} {line} " + (
        "" if "seq_len" in line else "train.seq_len=4096 train.local_batch_size=8"
    )
    assert planned_bytes(line) == pytest.approx(step_of(line).counts.peak_bytes, rel=0.1)
