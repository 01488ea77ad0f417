"""The private parts of torch that Primus uses."""

import re

import pytest
import torch

from primus.errors import RunFailure
from primus.worker.startup.torch_api import PRIVATE_API, exists, require_private_api
from tests.support.command import ROOT
from tests.support.configs import resolved

LISTED = [name for names in PRIVATE_API.values() for name in names]


def test_this_torch_has_them_all():
    assert [name for name in LISTED if not exists(name)] == []


def test_every_private_name_in_the_source_is_listed():
    source = "".join(path.read_text() for path in (ROOT / "primus").rglob("*.py"))
    used = set(re.findall(r"\b(?:torch|dist)(?:\.\w+)*\._[a-zA-Z]\w*(?:\.\w+)*", source))
    known = {part for name in LISTED for part in re.split("[.:]", name)}
    assert len(used) > 10
    assert {name for name in used if not known >= set(name.split(".")[1:])} == set()


def test_one_that_has_gone_fails_only_the_runs_that_need_it_and_says_so(monkeypatch):
    monkeypatch.delattr(torch._C._autograd, "_get_current_graph_task_keep_graph")
    require_private_api(resolved("train.loss=plain"))
    with pytest.raises(RunFailure, match=r"has no torch\S+keep_graph, which Primus needs for train.loss=fused"):
        require_private_api(resolved("train.loss=fused"))
