"""What the ranks run for each cell of the manual's table of models: the real loop, beside plain transformers.

A cell returns its relative errors by name. One that must be exact is named so. Cells leave their figures in the row's
folder, where later ones find them, so a row's packed chats come first.
"""

import contextlib
import json
import re
import traceback
from pathlib import Path
from types import SimpleNamespace

import peft
import torch
import torch.distributed as dist

from primus import api
from primus.backends.transformers import engine as transformers_engine
from primus.data.batches import IGNORED
from primus.training.patching import replaced
from primus.training.tensors import is_adapter
from primus.worker import loop
from tests.support import plain_transformers as plain
from tests.support.chats import write_chats
from tests.support.families import FAMILIES, OTHERS, load_in_own_class, write_family
from tests.support.loop import carry_out, resume_copy
from tests.support.published_models import tensors_in
from tests.weights.exporting import export

SHARED = "hw=cpu train.seq_len=160 train.global_batch_size=2 train.steps=2 checkpoint.every=1 optimizer.lr=1e-3"
SHARED += " train.local_batch_size=2"
_ROUTED = re.compile(r"\.experts\.|moe\.input_linear")  # the second is Granite's name in transformers 5.10


def run_cell(case):
    """Returns the cell's `errors`, or the launch's `refusal`, or the `failure` of a run that the launch let through."""
    column, folder, family, backend = case
    row = Row(Path(folder), family, backend)
    try:
        return {"errors": getattr(row, column)()}
    except Refused as refused:
        return {"refusal": str(refused)}
    except Exception:
        return {"failure": traceback.format_exc(limit=-6)}


class Refused(Exception):
    """Raised for a refusal of the launch alone. One on the ranks is a failure."""


class Row:
    def __init__(self, folder, family, backend):
        self.folder, self.base, self.backend = folder, folder / "base", backend
        self.has_experts = (FAMILIES | OTHERS)[family].has_experts
        if not self.base.exists():  # the first cell has one rank
            write_family(self.base, family)
            write_chats(folder / "chat.jsonl", 12)
            write_chats(folder / "preference.jsonl", 4, pairs=True)

    def text(self):
        run = self._train("text", "data=mock train.seq_len=48")
        return plain.errors(run.first, plain.of_library(load_in_own_class(self.base), run.batch))

    def packed(self):
        run = self._train("packed", self._data("chat"))
        assert not run.config.data.pack or len(list(plain.documents(run.batch))) > len(run.batch.inputs)
        library = plain.of_library(load_in_own_class(self.base), run.batch)
        kept = {"library": library, "curve": run.curve, "trained": self._log_probabilities(run)}
        torch.save(kept | {"batch": run.batch}, self.folder / "packed.pt")
        errors = plain.errors(run.first, library) | self._resumed(run)
        return errors if run.config.data.pack else errors | {"unpacked": 0}

    def export(self):
        packed, folder = self._of_packed(), export(self.folder / "packed", self.folder / "export")
        shapes = [{name: each.shape for name, each in tensors_in(one).items()} for one in (folder, self.base)]
        assert shapes[0] == shapes[1]
        assert _settings(folder) == _settings(self.base)
        assert _error_of(self.base, packed["batch"], packed["trained"]) > 1e-3, "the base would pass for the export"
        return {"logits": _error_of(folder, packed["batch"], packed["trained"])}

    def lora(self):
        run = self._train("lora", f"{self._data('chat')} lora.rank=2 optimizer.lr=1e-2")
        adapters = {name: each for name, each in run.engine.weights().items() if is_adapter(name)}
        assert [name for name, each in adapters.items() if not each.any()] == []
        assert any(map(_ROUTED.search, adapters)) == self.has_experts
        adapter, merged = (
            export(run.config.folder, self.folder / f"lora-{each}", merge=each) for each in (False, True)
        )
        adapted = peft.PeftModel.from_pretrained(load_in_own_class(self.base), adapter, is_trainable=True).eval()
        errors = plain.errors(plain.of_engine(run.engine, [run.batch]), plain.of_library(adapted, run.batch))
        return errors | {"merged": _error_of(merged, run.batch, self._log_probabilities(run))}

    def dpo(self):
        run = self._train("dpo", self._data("preference"))
        return plain.errors(run.first, plain.of_library(load_in_own_class(self.base), run.batch, run.config.dpo.beta))

    def ep(self):
        return self._on_two_ranks("ep")

    def cp(self):
        return self._on_two_ranks("cp")

    def _on_two_ranks(self, degree):
        batch = f"train.local_batch_size={1 if degree == 'ep' else 2}"
        run, alone = self._train(degree, f"{self._data('chat')} parallelism.{degree}=2 {batch}"), self._of_packed()
        assert run.engine.facts.get("context_split") != "loss_only", "each rank runs the whole of every sample"
        followed = max(map(plain.relative_error, run.curve, alone["curve"]))
        return plain.errors(run.first, alone["library"]) | {"one rank's steps": followed} | self._resumed(run)

    def _data(self, kind):
        return f"data={kind} data.path={self.folder}/{kind}.jsonl data.cache_dir={self.folder}/cache"

    def _of_packed(self):
        return torch.load(self.folder / "packed.pt", weights_only=False)

    def _train(self, name, line):
        """Trains two steps. Before the first, it takes that step's loss and gradient."""
        place = f"model={self.base} backend={self.backend} gpus_per_node={dist.get_world_size()}"
        words = {each.partition("=")[0]: each for each in f"{SHARED} {place} {line}".split()}
        try:
            planned = api.check(api.compose([*words.values(), f"run.dir={self.folder / name}"]))
        except api.Refusal as refusal:
            raise Refused(refusal) from None
        with _watched(run := SimpleNamespace(config=planned.config, setup=None)):
            run.curve = _curve(carry_out(planned))
        check = run.engine.facts.get("self_check")
        assert not check or check["passed"], check
        return run

    def _resumed(self, run):
        """Takes the second step again from the first one's checkpoint, and compares the step and the weights."""
        with _watched(again := SimpleNamespace(setup=run.setup, first=None)):
            curve = _curve(resume_copy(run.config.folder, f"{run.config.folder}-resumed", 1))
        ours, theirs = (
            {name: plain.whole(each) for name, each in one.engine.weights().items()} for one in (run, again)
        )
        differing = sum(not torch.equal(ours[name], theirs[name]) for name in ours)
        return {"exact: resume": differing + (curve != run.curve)}

    def _log_probabilities(self, run):
        found = run.engine.infer(lambda model, batch: model.log_probabilities(batch), run.batch)
        return found[torch.from_numpy(run.batch.labels != IGNORED)].tolist()


@contextlib.contextmanager
def _watched(run):
    """Gives `run` the loop's engine, its self-check's outcome and its first step, unless `run` has them already."""
    start_engine, checked_setup = loop.start_engine, transformers_engine._checked_setup

    def check_once(*arguments):
        run.setup = run.setup or checked_setup(*arguments)
        return run.setup

    def start(rank):
        run.engine, *_ = started = start_engine(rank)
        if not hasattr(run, "first"):
            run.engine.step = first_step
        return started

    def first_step(batches):
        del run.engine.step
        (run.batch,), run.first = batches, plain.of_engine(run.engine, batches)
        return run.engine.step(batches)

    with replaced(loop, start_engine=start), replaced(transformers_engine, _checked_setup=check_once):
        yield


def _curve(outcome):
    assert outcome["failure"] is None, outcome["failure"]
    return [step[name] for step in outcome["metrics"] for name in ("loss", "grad_norm")]


def _settings(folder):
    return json.loads((folder / "config.json").read_text())


@torch.no_grad()
def _error_of(folder, batch, ours):
    return plain.relative_error(ours, torch.cat(plain.log_probabilities(load_in_own_class(folder), batch)).tolist())
