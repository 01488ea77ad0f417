"""What an objective refuses before a run starts."""

import subprocess
import sys

import pytest

from primus.config.convert import updated
from primus.errors import Refusal
from primus.objectives.flow_matching import FlowMatching
from primus.objectives.next_token import NextToken
from primus.plugins import objective_of
from tests.objectives.z_loss import ZLoss
from tests.support.command import ROOT
from tests.support.configs import resolved


class Doubled(NextToken):
    name = "doubled"

    def losses(self, config, model, batch):
        return {"loss": 2 * model.cross_entropy(batch)}


class Sampler(NextToken):
    name, needs_sampling = "sampler", True


def changed(model, changes):
    return updated(resolved(f"model={model} train.steps=1"), changes)


@pytest.mark.parametrize(("model", "kind"), [("llama3_tiny", NextToken), ("wan2.1_tiny", FlowMatching)])
def test_a_family_has_its_own_objective_by_default(model, kind):
    assert type(objective_of(changed(model, {}))) is kind


@pytest.mark.parametrize(
    ("objective", "model", "changes"),
    [
        (NextToken, "llama3_tiny", {"backend.name": "megatron", "parallelism.pp": 2, "parallelism.cp": 2}),
        (FlowMatching, "wan2.1_tiny", {"parallelism.cp": 2}),
        (ZLoss, "llama3_tiny", {"train.loss": "plain", "parallelism.tp": 2}),
        (Doubled, "llama3_tiny", {"train.loss": "fused", "parallelism.cp": 2}),
    ],
)
def test_a_run_that_can_compute_the_objective_is_accepted(objective, model, changes):
    objective().check(changed(model, changes))


@pytest.mark.parametrize(
    ("objective", "model", "changes", "way_out"),
    [
        (ZLoss, "llama3_tiny", {"train.loss": "fused"}, "Use train.loss=plain"),
        (ZLoss, "llama3_tiny", {"train.loss": "compiled"}, "Use train.loss=plain"),
        (ZLoss, "llama3_tiny", {"train.loss": "plain", "parallelism.cp": 2}, "Use parallelism.cp=1"),
        (ZLoss, "llama3_tiny", {"train.loss": "plain", "parallelism.pp": 2}, "Use parallelism.pp=1"),
        (Doubled, "llama3_tiny", {"parallelism.pp": 2}, "Use parallelism.pp=1"),
        (Doubled, "llama3_tiny", {"backend.name": "megatron"}, "Use backend=torchtitan"),
        (Sampler, "llama3_tiny", {"backend.name": "megatron"}, "samples from the model.* Use backend=torchtitan"),
        (Sampler, "llama3_tiny", {"parallelism.tp": 2}, "under parallelism.tp. Use parallelism=fsdp"),
        (NextToken, "wan2.1_tiny", {}, "for language models.* Leave objective out"),
        (FlowMatching, "llama3_tiny", {}, "for video models.* Leave objective out"),
    ],
)
def test_a_run_that_cannot_compute_the_objective_is_refused(objective, model, changes, way_out):
    with pytest.raises(Refusal, match=way_out):
        objective().check(changed(model, changes))


def test_the_built_in_objectives_load_without_torch_numpy_or_a_backend():
    code = (
        "import sys, primus.objectives.next_token, primus.objectives.flow_matching;"
        "assert not {'torch', 'numpy', 'primus.backends'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
