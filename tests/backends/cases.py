"""What the ranks run to test a step's update on every backend. Only they import this, once, before they fork."""

import hashlib
import math
import re
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from primus import api
from primus.backends.megatron.weights import Pieces, as_pieces
from primus.backends.torchtitan.projections import separated
from primus.data.batches import IGNORED, Batch
from primus.training.optim import muon
from primus.training.patching import replaced
from primus.training.tensors import local_shard
from tests.backends.megatron import cases as megatron
from tests.support import training
from tests.support.command import metrics
from tests.support.loop import carry_out
from tests.support.training import build, merged

UNDECAYED = {
    "norms": r"norm\w*\.(weight|bias)$|\.ln_\w+\.|norm_[qk]\.",
    "biases": r"bias$",
    "embeddings": r"tok_embeddings|embed_tokens|\.wte\.|\.wpe\.",
}
IN_BLOCKS, NOT_MUONS = r"(layers|blocks|\.h)\.\d+\.", r"norm|bias$|\.gate\.weight|router|scale_shift_table"


def call(case):
    name, *arguments = case
    return globals()[name](*arguments)


def whole(named):
    if any(isinstance(each, Pieces) for each in named.values()):
        return megatron.whole(named)
    return merged({name: training.whole(each).clone() for name, each in named.items()})


def gradients_of(engine):
    if hasattr(engine, "_masters"):
        return whole(as_pieces(engine._held({master: master.grad for master in engine._masters()})))
    own = {name: each.grad for name, each in engine.trained_parameters().items() if each.grad is not None}
    return whole(separated(own, getattr(engine, "_fused", {})))


def state_of(engine):
    return {f"model.{name}": each for name, each in engine.weights().items()} | engine.optimizer_state()


def digests(engine):
    """Returns each rank's digest of its shards of the weights and the optimizer's state."""
    digest = hashlib.sha256()
    for _, tensor in sorted(state_of(engine).items()):
        for block in tensor.blocks.values() if isinstance(tensor, Pieces) else [local_shard(tensor)]:
            digest.update(block.float().numpy().tobytes())
    return list(merged({dist.get_rank(): digest.hexdigest()}).values())


def matrices_in(name, tensor):
    """Returns a weight's matrices as a model's files have them: by expert, with gate and up projections apart."""
    halves = tensor.chunk(2, dim=1) if name.endswith("gate_up_proj") else [tensor]
    return [matrix for half in halves for matrix in (half.unbind() if half.ndim == 3 else [half])]


class PlainOptimizers:
    """PyTorch's own optimizers over whole copies of the weights. A weight's name decides which one takes it."""

    def __init__(self, config, weights):
        self.weights, self.own, self.built = weights, config.optimizer, {}

    def step(self, gradients, lr, norm):
        for name, gradient in gradients.items():
            optimizer = self.built[name] = self.built.get(name) or self.build(name)
            (group,), clipped = optimizer.param_groups, gradient * min(1, self.own.max_grad_norm / (norm + 1e-6))
            parts = matrices_in(name, clipped) if isinstance(optimizer, torch.optim.Muon) else [clipped]
            for weight, part in zip(group["params"], parts, strict=True):
                weight.grad = part
            group["lr"] = lr
            optimizer.step()

    def build(self, name):
        own, weight = self.own, self.weights[name]
        is_matrix = weight.ndim > 1 and re.search(IN_BLOCKS, name) and not re.search(NOT_MUONS, name)
        if own.algorithm == "muon" and is_matrix:
            options = {"weight_decay": own.weight_decay, "momentum": own.momentum, "adjust_lr_fn": "match_rms_adamw"}
            return torch.optim.Muon(matrices_in(name, weight), **options)
        decay = 0 if any(re.search(UNDECAYED[kind], name) for kind in own.undecayed) else own.weight_decay
        return torch.optim.AdamW([weight], betas=(own.beta1, own.beta2), eps=own.eps, weight_decay=decay)


def against_pytorch(line, round_elements=muon.ROUND_ELEMENTS):
    """Takes three steps, and gives PyTorch the same gradients. An error is a fraction of how far a weight moved."""
    with replaced(muon, ROUND_ELEMENTS=round_elements):
        config, engine, loader = build(line)
    first, gradients, elements, stock = whole(engine.weights()), {}, [], muon.orthogonalise
    plain = PlainOptimizers(config, {name: each.clone() for name, each in first.items()})
    engine.accepts = lambda *_: gradients.update(now=gradients_of(engine)) or True
    losses = []
    with replaced(muon, orthogonalise=lambda stack: elements.append(stack.numel()) or stock(stack)):
        for _ in range(3):
            result = engine.step(loader.next_step())
            plain.step(gradients["now"], result.lr, result.grad_norm)
            losses.append(result.loss)
    last, state = whole(engine.weights()), engine.optimizer_state()
    errors = {
        name: ((last[name] - plain.weights[name]).norm() / (first[name] - plain.weights[name]).norm()).item()
        for name in plain.built
    }
    assert all(map(math.isfinite, errors.values())), errors
    of_muon = [name for name, each in plain.built.items() if isinstance(each, torch.optim.Muon)]
    squares = [local_shard(each.grad).square().sum() for each in engine.trained_parameters().values()]
    return {
        "loss": losses,
        "norm_after_step": sum(squares).sqrt().item(),
        "adamw": {name: error for name, error in errors.items() if name not in of_muon},
        "muon": {name: errors[name] for name in of_muon},
        "muon_elements": 3 * sum(first[name].numel() for name in of_muon),
        "orthogonalised": list(merged({dist.get_rank(): sum(elements)}).values()),
        "moments": sorted({str(each.dtype) for each in state.values() if each.ndim}),
        "weights": sorted({str(each.dtype) for each in last.values()}),
        "digests": digests(engine),
    }


def moved(saved_by, loaded_by, folder):
    """Saves after two steps, and takes two more both in the same engine and in a new one that loads the checkpoint."""
    _, engine, loader = build(saved_by)
    for _ in range(2):
        engine.step(loader.next_step())
    dcp.save(state_of(engine), checkpoint_id=folder)
    saved = whole(state_of(engine))
    unbroken = [engine.step(loader.next_step()).loss for _ in range(2)], digests(engine)

    _, engine, loader = build(loaded_by)
    dcp.load(state_of(engine), checkpoint_id=folder)
    engine.resume_at(2)
    loaded, batches = whole(state_of(engine)), [loader.next_step() for _ in range(4)]
    return {
        "names": sorted(saved),
        "same": saved.keys() == loaded.keys() and all(torch.equal(saved[name], loaded[name]) for name in saved),
        "unbroken": unbroken,
        "resumed": ([engine.step(each).loss for each in batches[2:]], digests(engine)),
    }


def modules_of(engine):
    parts = [engine._stage] if hasattr(engine, "_stage") else engine._parts
    return [each for part in parts for each in part.named_modules()]


def with_rejections(line, folder):
    """Takes steps 2 and 3 plainly, and again after a rollback, with rejected steps in between."""
    _, engine, loader = build(line)
    first, second, third, other = (loader.next_step() for _ in range(4))
    engine.step(first)
    dcp.save(state_of(engine), checkpoint_id=folder)
    unbroken = [vars(engine.step(each)) for each in (second, third)], digests(engine)

    def step(batches, *, accepted):
        engine.accepts = lambda *figures: asked.append(figures) or accepted
        results.append(engine.step(batches))
        return vars(results[-1])

    asked, results = [], []
    step(other, accepted=False)
    dcp.load(state_of(engine), checkpoint_id=folder)
    engine.resume_at(1)
    again = [step(second, accepted=True)]
    step(other, accepted=False)
    norms = [module for _, module in modules_of(engine) if type(module).__name__.endswith("Norm")]
    hooks = [module.register_forward_hook(lambda _, __, out: out * torch.nan) for module in norms]
    step(other, accepted=False)
    for hook in hooks:
        hook.remove()
    again.append(step(third, accepted=True))
    return {
        "unbroken": unbroken,
        "again": (again, digests(engine)),
        "asked": list(merged({dist.get_rank(): repr(asked)}).values()),
        "returned": repr([(each.loss, each.grad_norm) for each in results]),
    }


def expert_load(line, is_watched=False):
    """Returns each rank's metrics of two steps around an evaluation, and the routers' own choices if watched."""
    config, engine, loader = build(line)
    experts, top_k, counts = config.model.moe.n_experts, config.model.moe.top_k, defaultdict(int)

    def watch(name, module):
        def note(chosen):
            counts[name] += torch.bincount(chosen.flatten(), minlength=experts)

        if name.endswith("moe.router"):  # TorchTitan
            module.register_forward_hook(lambda _, __, out: note(out[1]))
        elif name.endswith("mlp.router"):  # Megatron
            module.register_forward_hook(lambda _, __, out: note(out[0].topk(top_k).indices))
        elif name.endswith(("mlp.gate", "router.layer", "moe.gate", "feed_forward.router")):  # transformers
            module.register_forward_hook(lambda layer, x, _: note((x[0] @ layer.weight.T).topk(top_k).indices))

    for name, module in modules_of(engine) if is_watched else ():
        watch(name, module)
    figures, counted = [], []
    for _ in range(2):
        counts.clear()
        figures.append(engine.step(loader.next_step()).metrics)
        for each in counts.values():
            dist.all_reduce(each)
        counted.append([each.tolist() for each in counts.values()])
        engine.evaluate(loader.held_out())
    return {"metrics": list(merged({dist.get_rank(): figures}).values()), "counted": counted}


def padded_step(line, tokens, lengths):
    """Takes one step on these samples, and returns its figures and how far it moved the routing biases."""
    config, engine, _ = build(line)
    engine.resume_at(0)  # as the loop does, once the weights are loaded
    tokens, size = np.array(tokens), config.train.local_batch_size
    labels = np.where(np.arange(tokens.shape[1] - 1) < np.array(lengths)[:, None], tokens[:, 1:], IGNORED)
    labels[:, 0] = IGNORED  # a prompt, which is not padding
    own = np.arange(len(tokens)).reshape(config.parallelism.dp, -1, size)[engine.data_rank]
    before = routing_biases(engine)
    step = engine.step([Batch(tokens[rows, :-1], labels[rows]) for rows in own])
    moves = [(after - first).tolist() for first, after in zip(before, routing_biases(engine), strict=True)]
    return {"loss": step.loss, "grad_norm": step.grad_norm, "moves": moves} | step.metrics


def routing_biases(engine):
    named = whole(
        {name: each for name, each in engine.weights().items() if re.search("(expert|correction)_bias", name)}
    )
    return [named[name].clone() for name in sorted(named)]


def preferences(line, folder):
    """Returns each step's loss and reward margin, in a whole run of DPO."""
    words = f"{line} hw=cpu gpus_per_node={dist.get_world_size()} run.dir={folder}".split()
    assert carry_out(api.check(api.compose(words)))["failure"] is None
    return [[each["loss"], each["reward_margin"]] for each in metrics(Path(folder)) if "loss" in each]
