"""`model.rope_scaling` gives a Qwen the YaRN that transformers computes from the config that Qwen's cards advise."""

import json
import shutil
from pathlib import Path

import pytest

from primus import api
from tests.support import plain_transformers as plain
from tests.support.families import load_in_own_class, write_family
from tests.support.loop import carry_out
from tests.support.published_models import write_published
from tests.support.ranks import on_ranks
from tests.support.training import build
from tests.weights.exporting import export

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
SHARED = "data=mock train.seq_len=96 train.steps=1 train.local_batch_size=1 model.rope_scaling=4"
CASES = {
    "dense": ("qwen3", "backend=torchtitan"),
    "dense, through transformers": ("qwen3", "backend=transformers"),
    "experts": ("qwen3_moe", "backend=torchtitan"),
    "several rotary axes": ("qwen3_5", "backend=transformers"),
}


def edited_by_hand(base):
    folder = shutil.copytree(base, base.with_name("edited"))
    settings = json.loads((folder / "config.json").read_text())
    settings.get("text_config", settings)["rope_parameters"] |= YARN
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


def errors(case):
    kind, line, folder = case[0], case[1], Path(case[2])
    base = (write_published if kind == "qwen3" else write_family)(folder / "base", kind, max_position_embeddings=32)
    _, engine, loader = build(line := f"model={base} {line} {SHARED}")
    (batch,) = loader.next_step()
    ours = plain.of_engine(engine, [batch])
    line += f" hw=cpu checkpoint.every=1 optimizer.lr=1e-12 run.dir={folder / 'run'}"
    assert carry_out(api.check(api.compose(line.split())))["failure"] is None
    exported = export(folder / "run", folder / "export")
    found = {"context": load_in_own_class(exported).config.get_text_config().max_position_embeddings}
    for name, source in {"edited": edited_by_hand(base), "exported": exported, "unscaled": base}.items():
        found[name] = plain.errors(ours, plain.of_library(load_in_own_class(source), batch))
    return found


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", ["dense", *(pytest.param(each, marks=pytest.mark.exhaustive) for each in [*CASES][1:])]
)
def test_a_factor_on_the_command_line_trains_and_exports_the_librarys_yarn(case, tmp_path):
    found = on_ranks(1, errors, {case: [*CASES[case], str(tmp_path)]}, preload="torchtitan transformers")[case]
    assert max(*found["edited"].values(), *found["exported"].values()) < 1e-4
    assert found["unscaled"]["gradient"] > 1e-2
    assert found["context"] == 4 * 32
