"""A user's objective trains as plain PyTorch would, whatever the layout."""

import dataclasses
import functools

import pytest
import torch
from torch.nn.functional import cross_entropy

from primus.data.base import open_loader
from primus.data.batches import IGNORED
from primus.errors import RunFailure
from primus.training import step
from tests.objectives.z_loss import ZLoss
from tests.support.configs import SMALL
from tests.support.ranks import on_ranks
from tests.support.training import build, whole

pytestmark = pytest.mark.slow
SHARED = f"model=llama3_tiny {SMALL} model.vocab_size=509 train.global_batch_size=12 train.local_batch_size=2"
LAYOUTS = {"fsdp": "", "ddp": "parallelism=ddp", "tp": "parallelism.tp=2"}
STEPS = 3


def with_ignored_labels(batches):
    """Samples lose different numbers of labels, by their content, so that ranks and batches differ."""
    batches = [dataclasses.replace(batch, labels=batch.labels.copy()) for batch in batches]
    for row in (row for batch in batches for row in batch.labels):
        row[: row.sum() % len(row)] = IGNORED
    return batches


def in_plain_pytorch(config, weights, rates):
    """Computes the step for the whole global batch at once, on an unsharded model."""
    from primus.backends.torchtitan.models import build_model, model_args

    model, options = build_model(config, model_args(config)), config.optimizer
    model.load_state_dict(weights)
    betas = (options.beta1, options.beta2)
    optimizer = torch.optim.AdamW(model.parameters(), betas=betas, eps=options.eps, weight_decay=options.weight_decay)
    loaders = [open_loader(config, rank) for rank in range(config.parallelism.dp)]
    for rate in rates:
        optimizer.param_groups[0]["lr"] = rate
        batches = with_ignored_labels(batch for loader in loaders for batch in loader.next_step())
        logits = model(torch.cat([torch.from_numpy(batch.inputs) for batch in batches])).flatten(0, 1)
        labels = torch.cat([torch.from_numpy(batch.labels) for batch in batches]).flatten()
        entropy, z_loss = cross_entropy(logits, labels), logits[labels >= 0].exp().sum(1).log().square().mean()
        optimizer.zero_grad()
        (loss := entropy + 0.01 * z_loss).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), options.max_grad_norm)
        optimizer.step()
        yield {"loss": loss.item(), "grad_norm": norm.item(), "cross_entropy": entropy.item(), "z_loss": z_loss.item()}


def train(line):
    step.objective_of = lambda _: ZLoss()
    config, engine, loader = build(f"{SHARED} {line}")
    weights = {name: whole(each).clone() for name, each in engine.weights().items()}
    passes = []
    engine._parts[0].register_forward_pre_hook(lambda *_: passes.append(1))
    try:
        steps = [engine.step(with_ignored_labels(loader.next_step())) for _ in range(STEPS)]
    except RunFailure as failure:
        return str(failure)
    return {
        "actual": [{"loss": each.loss, "grad_norm": each.grad_norm, **each.metrics} for each in steps],
        "expected": list(in_plain_pytorch(config, weights, [each.lr for each in steps])),
        "passes per batch": len(passes) / (STEPS * config.train.grad_accum),
    }


@functools.cache
def results():
    cases = {name: f"{line} train.loss=plain" for name, line in LAYOUTS.items()}
    return on_ranks(2, train, cases | {"fused": "train.loss=fused"})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_z_loss_matches_plain_pytorch_in_loss_gradient_norm_and_metrics(layout):
    assert results()[layout]["actual"] == [pytest.approx(each, rel=1e-5) for each in results()[layout]["expected"]]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_cross_entropy_and_the_logits_share_one_forward_pass(layout):
    assert results()[layout]["passes per batch"] == 1


def test_asking_the_fused_loss_for_logits_fails_and_names_the_way_out():
    assert "needs_logits = True" in results()["fused"]
