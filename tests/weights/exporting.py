"""What one rank runs for the tests of exports: the real loop, the real export, and the base's own class."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import peft
import torch
import transformers

from primus import api
from primus.backends.transformers.self_check import SelfCheck, Setup
from primus.launchers.lifeline import Child
from primus.runs.folder import RunFolder
from primus.training.patching import replaced
from primus.weights.export_options import ExportOptions
from primus.worker import loop
from primus.worker.checkpoint.export import export_weights
from tests.support.chats import template, write_chats
from tests.support.loop import carry_out
from tests.support.published_models import write_published

TOKENS = torch.tensor([[257, 260, 5, 261, 262, 97, 263, 98, 264, 33, 258, 7]])
"""The tokens whose logits are compared. They include the special tokens of both templates."""
SHORT = "hw=cpu gpus_per_node=1 train.steps=2 optimizer.lr=1e-2 train.activation_checkpoint=none"
_ENGINE, _UNCHECKED = "primus.backends.transformers.engine", (Setup(), SelfCheck(True))
"""A stand-in for the self-check, which takes longer than these runs and has tests of its own."""


def train(line, run, logits=True):
    """Returns the `logits` of the trained model, which Megatron does not give, and the engine's notes."""
    engines = []

    def start_engine(rank):
        engines.append(started := stock(rank))
        return started

    stock, words = loop.start_engine, {each.partition("=")[0]: each for each in shlex.split(f"{SHORT} {line}")}
    with replaced(loop, start_engine=start_engine), replaced(_ENGINE, _checked_setup=lambda *_: _UNCHECKED):
        failure = carry_out(api.check(api.compose([*words.values(), f"run.dir={run}"])))["failure"]
    assert failure is None, failure
    ((engine, _),) = engines
    if not logits:
        return None, engine.notes
    with torch.no_grad():
        if hasattr(engine, "_root"):
            return engine._model(input_ids=TOKENS, use_cache=False).logits.float(), engine.notes
        return engine._parts[0](TOKENS).float(), engine.notes


def export(run, to, meanwhile=lambda draft: None, **options):
    """Exports as the command does, but in this process. `meanwhile` gets the draft just before it is compared."""

    def in_this_process(command, log, env):
        *_, folder, step, draft, chosen = command
        export_weights(RunFolder(Path(folder)), int(step), Path(draft), ExportOptions(**json.loads(chosen)))
        meanwhile(Path(draft))
        return Child(["true"])

    with replaced("primus.jobs.export", Child=in_this_process):
        api.open_run(run).export(to, **options)
    return Path(to)


def in_its_class(folder, like=None):
    """Loads a model in the class that the config of `like` names, and sees that no weight is missing."""
    (name,) = json.loads(Path(like or folder, "config.json").read_text())["architectures"]
    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    model, report = getattr(transformers, name).from_pretrained(folder, **options)
    assert not report["missing_keys"] and not report["mismatched_keys"], report
    return model.eval()


def adapted(base, adapter):
    return peft.PeftModel.from_pretrained(in_its_class(base), adapter)


@torch.no_grad()
def error(model, ours):
    """Returns how far the model's logits are from ours, as a fraction of the largest."""
    return ((model(input_ids=TOKENS, use_cache=False).logits - ours).abs().max() / ours.abs().max()).item()


def train_and_export(case):
    """Returns the errors of a LoRA's exports, and of a whole model's export after its base was moved away.

    The chat template is not the base's, so the LoRA also trains the template's tokens.
    """
    (*backend, kind), root = case[0].split(), Path(case[1])
    base = write_published(root / "base", kind)
    (root / "template.jinja").write_text(template("llama3"))
    data = f"data=chat data.path={write_chats(root / 'chats.jsonl', 2)} data.chat_template={root}/template.jinja"
    line = f"model={base} backend={backend[0] if backend else 'transformers'} {data} data.pack=false train.seq_len=80"
    line += " train.local_batch_size=1"
    of_lora, _ = train(f"{line} lora.rank=2", root / "lora")
    found = {
        "merged": error(in_its_class(export(root / "lora", root / "merged", merge=True), like=base), of_lora),
        "adapter": error(adapted(base, export(root / "lora", root / "adapter")), of_lora),
        "untrained": error(in_its_class(base), of_lora),
    }
    ours, _ = train(line, root / "run")
    base = shutil.move(base, root / "moved")
    return found | {"whole": error(in_its_class(export(root / "run", root / "whole"), like=base), ours)}


if __name__ == "__main__":  # for an environment that has no pytest
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    errors = {kind: train_and_export([kind, Path(f"exports-{kind}").absolute()]) for kind in sys.argv[1:]}
    Path("export-errors.json").write_text(json.dumps(errors))
