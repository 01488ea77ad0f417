"""For each architecture, whole, merged and as an adapter, an export loads in its base's own class with our logits."""

import functools
import json
from pathlib import Path

import pytest
import torch

from tests.support import hybrid_models, tiny_models
from tests.support.chats import template
from tests.support.published_models import WITH_TOWERS, tensors_in
from tests.support.ranks import on_ranks
from tests.weights.exporting import train_and_export

pytestmark = pytest.mark.slow
ON_TORCHTITAN = ("llama", "qwen3", "deepseek_v3")
COMMON = (*(f"torchtitan {kind}" for kind in ON_TORCHTITAN), "qwen3_5", "gemma3", "glm4_moe", "gpt2", "qwen3_vl_moe")
KINDS = (*tiny_models.FIELDS, *hybrid_models.FIELDS, *WITH_TOWERS, "torchtitan qwen3_moe")
OTHERS = tuple(kind for kind in KINDS if kind not in COMMON)
"""CI exports most of these for the table of models, in `tests/backends/transformers/test_table.py`."""
EVERY = [*COMMON, *(pytest.param(kind, marks=pytest.mark.exhaustive) for kind in OTHERS)]
UNTRAINED = ("vision", "visual", "projector", "mtp.", "model.layers.2.")


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    @functools.cache
    def of_group(group):
        cases = {kind: [kind, str(tmp_path_factory.mktemp("export"))] for kind in group}
        return cases, on_ranks(1, train_and_export, cases, preload="torchtitan transformers peft")

    def of(kind):
        cases, errors = of_group(COMMON if kind in COMMON else OTHERS)
        return Path(cases[kind][1]), errors[kind]

    return of


@pytest.mark.parametrize("kind", EVERY)
def test_each_form_of_export_gives_our_logits_in_the_bases_class(outcome, kind):
    errors = outcome(kind)[1]
    assert max(errors[form] for form in ("whole", "merged", "adapter")) < 2e-5, errors
    assert errors["untrained"] > 1e-2


@pytest.mark.parametrize("kind", EVERY)
def test_an_export_has_the_bases_tensors_config_and_files(outcome, kind):
    root, _ = outcome(kind)
    base, files = tensors_in(root / "moved"), {file.name: file.read_bytes() for file in (root / "moved").iterdir()}
    for form in ("whole", "merged"):
        ours = tensors_in(root / form)
        assert {name: each.shape for name, each in ours.items()} == {name: each.shape for name, each in base.items()}
        assert all(torch.equal(ours[name], base[name]) for name in base if any(part in name for part in UNTRAINED))
        assert json.loads((root / form / "config.json").read_text()) == json.loads(files["config.json"])
    for form in ("whole", "merged", "adapter"):
        kept = files.keys() & {"LICENSE", "preprocessor_config.json", "tokenizer.json"}
        assert {name: (root / form / name).read_bytes() for name in kept} == {name: files[name] for name in kept}
        assert (root / form / "chat_template.jinja").read_text() == template("llama3")
        assert not (root / form / "notes.txt").exists()
