"""Configs as the command line would make them."""

import shlex

from primus.config.compose import compose
from primus.config.groups import Catalog
from primus.config.overrides import expand
from primus.plan.resolve import resolve

SMALL = "model.dim=64 model.n_layers=2 model.ffn_dim=96 train.seq_len=32 train.steps=5"
TOY = f"{SMALL} backend=toy"
"""For a test of what surrounds the engine. Its ranks start in half the time."""


def request(line=""):
    """Composes a request from a string of overrides, or from a list of them."""
    (overrides,) = expand(shlex.split(line) if isinstance(line, str) else line, Catalog(), multirun=False)
    return compose(overrides, Catalog(), lambda: "cpu")


def plan(line=""):
    return resolve(request(line))


def resolved(line=""):
    return plan(line).config
