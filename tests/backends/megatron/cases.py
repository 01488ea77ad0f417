"""What the tests do on the ranks."""

import dataclasses
import functools
import gc
import importlib
import json
import shutil
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from primus.backends.megatron.patches import apply as import_megatron
from primus.backends.megatron.weights import as_pieces
from primus.data.batches import IGNORED
from primus.runs.folder import RunFolder
from tests.plan.tracker import StepTracker
from tests.support.configs import resolved
from tests.support.loop import run
from tests.support.training import build

import_megatron(resolved("backend=megatron"))
parallel_state = importlib.import_module("primus.backends.megatron.engine").parallel_state
# Each build asks for about 30 groups, and every gloo group has a thread that polls for as long as the process lives.
group_of = functools.cache(lambda ranks: dist.new_group(list(ranks)))
parallel_state.create_group = lambda ranks, **_: group_of(tuple(ranks))


def call(case):
    name, *arguments = case
    return globals()[name](*arguments)


def whole(named):
    """Joins all ranks' pieces. An element that no rank has stays NaN."""
    everyone = [None] * dist.get_world_size()
    mine = [(name, each.shape, at, block.clone()) for name, each in named.items() for at, block in each.regions()]
    dist.all_gather_object(everyone, mine)
    joined = {}
    for name, shape, at, block in (piece for pieces in everyone for piece in pieces):
        joined.setdefault(name, torch.full(shape, torch.nan))[at] = block
    return joined


def signature(tensor):
    """Returns two numbers that change if any element changes, or moves."""
    weights = torch.linspace(0.5, 1.5, tensor.numel()).view(tensor.shape)
    return [tensor.norm().item(), (tensor * weights).norm().item()]


def steps(line):
    config, engine, loader = build(line)
    first = {name: signature(each) for name, each in whole(engine.weights()).items()}
    done = [engine.step(loader.next_step())]
    gradients = whole(as_pieces(engine._held({master: master.grad for master in engine._masters()})))
    eval_loss = engine.evaluate(loader.held_out())
    done += [engine.step(loader.next_step()) for _ in range(config.train.steps - 1)]
    return {
        "loss": [step.loss for step in done],
        "grad_norm": [step.grad_norm for step in done],
        "first_weights": first,
        "gradients": {name: signature(each) for name, each in gradients.items()},
        "eval_loss": eval_loss,
        "biases": {name: each.tolist() for name, each in whole(engine.weights()).items() if "bias" in name},
        "dtypes": sorted({str(each.dtype) for each in (engine.weights() | engine.optimizer_state()).values()}),
        "facts": engine.facts,
    }


def steps_with_fused_functions(line):
    """Runs the functions that would be compiled as they are written. Compiling them for a CPU takes half a minute."""
    with torch._dynamo.config.patch(disable=True):
        return steps(line)


def step_with_uneven_labels(line):
    """Takes a step in which samples lose different numbers of labels, so that ranks and microbatches differ."""
    _, engine, loader = build(line)
    batches = [dataclasses.replace(batch, labels=batch.labels.copy()) for batch in loader.next_step()]
    for batch in batches:
        for row in batch.labels:
            row[: row.sum() % len(row)] = IGNORED
    result = engine.step(batches)
    return [result.loss, result.grad_norm]


def loop(line, path):
    ended = run(line, path)
    assert ended["failure"] is None
    return ended["metrics"]


def resume_copy(line, source, path, from_step):
    """Goes on from an earlier checkpoint of a finished run, as if it had been killed after it."""
    if dist.get_rank() == 0:
        shutil.copytree(source, path)
        for saved in Path(path, "checkpoints").iterdir():
            if saved.name != f"step-{from_step}":
                shutil.rmtree(saved)
    dist.barrier()
    return loop(line, path)


def export(path):
    from primus.weights.export_options import ExportOptions
    from primus.weights.hf_config import hf_config
    from primus.worker.checkpoint.export import export_weights

    if dist.get_rank() == 0:
        folder, out = RunFolder(Path(path)), Path(f"{path}-export")
        out.mkdir()
        (out / "config.json").write_text(json.dumps(hf_config(folder.read_config())))
        export_weights(folder, folder.saved_steps()[-1], out, ExportOptions())
    dist.barrier()


def logits(line, path, tokens):
    """Returns the logits of a run's last checkpoint, as Megatron's own model computes them."""
    import torch.distributed.checkpoint as dcp

    _, engine, _ = build(f"{line} train.loss=plain")
    saved = {f"model.{name}": each for name, each in engine.weights().items()}
    dcp.load(saved, checkpoint_id=Path(path, "checkpoints", "step-5"))
    engine.resume_at(0)
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        return engine._wrapper.model(torch.tensor(tokens), None, None).tolist()


def tracked(line):
    """Returns the fullest rank's peak of live tensors in a step, and the elements that it sent."""
    _, engine, loader = build(line)
    engine.step(loader.next_step())
    wrapper, tracker = engine._wrapper, StepTracker()
    wrapper.optimizer.zero_grad()
    held = [each for master, state in engine._states().items() for each in (master, *state.values())]
    held += [each.main_grad for each in engine._stage.parameters() if hasattr(each, "main_grad")]
    tracker.track_external(engine._stage, *(each.to_local() if isinstance(each, DTensor) else each for each in held))
    gc.collect()
    with tracker:
        engine.step(loader.next_step())
    sent = Counter()
    for op, _, elements in tracker.messages:
        sent[op] += elements
    everyone = [None] * dist.get_world_size()
    peak = tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]
    dist.all_gather_object(everyone, {"peak": peak, "sent": sent})
    return max(everyone, key=lambda each: each["peak"])


def config_fields():
    from megatron.core.distributed import DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig
    from megatron.core.transformer.transformer_config import MLATransformerConfig

    kinds = (MLATransformerConfig, DistributedDataParallelConfig, OptimizerConfig)
    return {field.name: str(field.type) for kind in kinds for field in dataclasses.fields(kind)}
