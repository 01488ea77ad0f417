"""The private parts of torch that Primus uses."""

import ast

import pytest
import torch

from primus.errors import RunFailure
from primus.worker.startup.torch_api import PRIVATE_API, exists, require_private_api
from tests.support.command import ROOT
from tests.support.configs import resolved

LISTED = [name for names in PRIVATE_API.values() for name in names]
# Older releases lack these, and the mirror uses them only where it finds the first.
IF_PRESENT = {
    f"torch.distributed.pipelining.stage.{name}"
    for name in ("PipelineStage._recv_meta", "_StageBackwardMeta", "_derive_grad_metas")
}


def test_this_torch_has_them_all():
    assert [name for name in LISTED if not exists(name)] == []


def private_names(source):
    """Returns the whole dotted names in torch that the source imports or uses, and that have a private part."""
    tree, full_names = ast.parse(source), {}

    def full_name(node):
        if isinstance(node, ast.Attribute):
            return (owner := full_name(node.value)) and f"{owner}.{node.attr}"
        return full_names.get(node.id) if isinstance(node, ast.Name) else None

    found = set()
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            module = getattr(node, "module", None)
            found.add(name := f"{module}.{alias.name}" if module else alias.name)
            if module or alias.asname:
                full_names[alias.asname or alias.name] = name
    full_names["torch"] = "torch"
    for node in ast.walk(tree):  # such as `_aten = torch.ops.aten`
        target = node.targets[0] if isinstance(node, ast.Assign) else getattr(node, "target", None)
        if isinstance(target, ast.Name) and (name := full_name(getattr(node, "value", None))):
            full_names[target.id] = name
    found |= set(filter(None, map(full_name, ast.walk(tree))))

    def is_private(name):
        return any(part.startswith("_") and not part.endswith("__") for part in name.split("."))

    return {name for name in found if name.startswith("torch.") and is_private(name)}


def unlisted(names):
    """Returns the names that are neither listed, nor a module or class on the way to a listed name."""
    listed = [name.replace(":", ".") + "." for name in LISTED]
    return {name for name in names if not any(each.startswith(f"{name}.") for each in listed)}


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("torch._inductor.config.mark_dynamic", "torch._inductor.config.mark_dynamic"),  # each part is listed
        ("torch._foreach_mul", "torch._foreach_mul"),
        ("import torch.distributed as dist; dist._new()", "torch.distributed._new"),
        ("from torch.utils._pytree import tree_new", "torch.utils._pytree.tree_new"),
        ("from torch._inductor import config as inductor; inductor.new = 1", "torch._inductor.config.new"),
        ("ops = torch.ops.aten; ops._new()", "torch.ops.aten._new"),
    ],
)
def test_an_unlisted_name_is_found_however_it_is_reached(source, name):
    assert unlisted(private_names(source)) == {name}


def test_every_private_name_in_the_source_is_listed():
    used = {name for path in (ROOT / "primus").rglob("*.py") for name in private_names(path.read_text())}
    assert len(used) > 30
    assert unlisted(used) == IF_PRESENT


def test_a_name_that_has_gone_fails_only_the_runs_that_need_it_and_says_so(monkeypatch):
    monkeypatch.delattr(torch._C._autograd, "_get_current_graph_task_keep_graph")
    require_private_api(resolved("train.loss=plain"))
    with pytest.raises(RunFailure, match=r"has no torch\S+keep_graph, which Primus needs for train.loss=fused"):
        require_private_api(resolved("train.loss=fused"))
