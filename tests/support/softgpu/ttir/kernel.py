"""Runs a kernel's programs: their loops, branches and reductions."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tests.support.softgpu.ttir.arithmetic import Array, Compute, elementwise
from tests.support.softgpu.ttir.blocks import as_promised, reshaping, spread
from tests.support.softgpu.ttir.memory import Pointers, atomic_kind
from tests.support.softgpu.ttir.parse import Block, Operation, Region, parse, types_in, values_in

_ELEMENTS_AT_ONCE = 1 << 16
"""As many programs run together as keep a value within the CPU's cache."""
_BRANCHES = ("scf.if", "scf.condition", "cf.cond_br")
_WITHOUT_EFFECT = ("gpu.barrier", "ttg.barrier", "llvm.intr.assume")

Scope = dict[str, Any]
"""The values by name, with the programs' places in the grid and its size under `ids` and `grid`."""
Step = Callable[..., Any]
"""It takes the scope and then an operation's operands, or a region's arguments."""


class Kernel:
    def __init__(self, ttir: str) -> None:
        function = parse(ttir)
        self._parameters = types_in(re.sub(r"\{[^}]*\}|%[\w.]+|@\w+", "", function.text))
        self._body = _region(function.regions[0])
        largest = max(math.prod(each.shape) for each in types_in(" ".join(re.findall(r"tensor<\S+", ttir)) + " i1"))
        self._together = 1 if _programs_part_ways(function) else max(1, _ELEMENTS_AT_ONCE // largest)

    def launch(self, grid: tuple[int, int, int], arguments: Sequence[Any], first: int = 0) -> None:
        """Runs a grid's programs from `first` on. A pointer argument is an array of the bytes that it may reach."""
        values = [
            Pointers.at_start(each, kind.dtype) if isinstance(each, np.ndarray) else np.array([each]).astype(kind.dtype)
            for each, kind in zip(arguments, self._parameters, strict=True)
        ]
        programs = math.prod(grid)
        with np.errstate(all="ignore"):
            for start in range(first, programs, self._together):
                ids = np.unravel_index(np.arange(start, min(start + self._together, programs)), grid, order="F")
                self._body({"ids": ids, "grid": grid}, *values)


def _programs_part_ways(function: Operation) -> bool:
    """Says whether a branch or a loop's length may depend on a program's id, or a program on another's atomics."""
    operations, varying, known = list(function.walk())[1:], set[str](), -1
    while len(varying) > known:
        known = len(varying)
        for operation in operations:
            within = list(operation.walk())
            if operation.name == "tt.get_program_id" or any(varying.intersection(each.operands) for each in within):
                arguments = [name for region in operation.regions for block in region for name in block.arguments]
                varying.update(operation.results, arguments[operation.name == "scf.for" :])
    used = {name for operation in operations for name in operation.operands}
    return any(
        (each.name == "scf.for" and varying.intersection(each.operands[:3]))
        or (each.name in _BRANCHES and (each.operands[0] in varying or each.name == "cf.cond_br"))
        or (each.name == "tt.atomic_rmw" and used.intersection(each.results))
        for each in operations
    )


def _region(blocks: Region) -> Step:
    """Returns a function of the region's arguments that gives the operands of its last operation."""
    steps = {block.label: _block(block, frees=len(blocks) == 1) for block in blocks}
    jumps = {block.label: _jumps(block) for block in blocks}

    def run(scope: Scope, *values: Any) -> list[Any]:
        label, returned = blocks[0].label, steps[blocks[0].label](scope, *values)
        while targets := jumps[label]:
            label, names = targets[0 if len(targets) == 1 or returned[0].item() else 1]
            returned = steps[label](scope, *(scope[name] for name in names))
        return returned

    return run


def _jumps(block: Block) -> list[tuple[str, list[str]]]:
    """Returns the blocks that may follow, each with the values that it is given."""
    if not block.operations or not block.operations[-1].name.startswith("cf."):
        return []
    targets = re.findall(r"(\^\w+)(\([^)]*\))?", block.operations[-1].text)
    return [(label, values_in(given)) for label, given in targets]


def _block(block: Block, *, frees: bool) -> Step:
    """Compiles a block.

    With `frees`, it drops each value after its last use, which keeps the rest in the CPU's cache.
    """
    has_end = bool(block.operations) and re.search(r"yield|return|condition|^cf\.", block.operations[-1].name)
    body, returned = (block.operations[:-1], block.operations[-1].operands) if has_end else (block.operations, [])
    unused = {name for each in body for name in each.results}.difference(returned) if frees else set()
    steps: list[tuple[Step, list[str], list[str], set[str]]] = []
    for operation in reversed(body):
        last_used = unused & {name for each in operation.walk() for name in each.operands}
        unused -= last_used
        steps.insert(0, (_step(operation), operation.operands, operation.results, last_used))

    def run(scope: Scope, *values: Any) -> list[Any]:
        scope.update(zip(block.arguments, values, strict=True))
        for step, operands, results, last_used in steps:
            found = step(scope, *[scope[name] for name in operands])
            if isinstance(found, list | tuple):
                scope.update(zip(results, found, strict=True))
            elif results:
                scope[results[0]] = found
            for name in last_used:
                scope.pop(name, None)
        return [scope[name] for name in returned]

    return run


def _step(operation: Operation) -> Step:
    if compute := elementwise(operation) or reshaping(operation) or _access(operation):
        if operation.attribute("tt.contiguity") or operation.attribute("tt.divisibility"):
            return lambda scope, *operands: as_promised(operation, compute(*operands))
        return lambda scope, *operands: compute(*operands)
    regions = [_region(each) for each in operation.regions]
    match operation.name:
        case "tt.get_program_id":
            axis = "xyz".index(operation.text.split()[0])
            return lambda scope: scope["ids"][axis].astype(np.int32)
        case "tt.get_num_programs":
            axis = "xyz".index(operation.text.split()[0])
            return lambda scope: np.array([scope["grid"][axis]], np.int32)
        case "scf.for":
            return _for_loop(*regions)
        case "scf.while":
            return _while_loop(*regions)
        case "scf.if":
            then, otherwise = regions[0], regions[1] if len(regions) > 1 else lambda scope: []
            return lambda scope, condition: (then if condition.item() else otherwise)(scope)
        case "tt.reduce":
            return _reduction(operation, *regions)
        case "tt.scan":
            return _scan(operation, *regions)
    raise NotImplementedError(f"The software GPU has no {operation.name}. Add it to tests/support/softgpu/ttir.")


def _access(operation: Operation) -> Compute | None:
    match operation.name:
        case "tt.addptr":
            return Pointers.moved
        case "tt.load":
            return Pointers.load
        case "tt.store":
            return Pointers.store
        case "tt.atomic_rmw":
            kind = atomic_kind(operation)

            def update(pointers: Pointers, values: Array, mask: Array | None = None) -> Array:
                before = pointers.load(mask)
                pointers.update(kind, values, mask)
                return before

            return update
        case "tt.assert":
            return lambda holds: np.testing.assert_(holds.all(), f"device-side assert:{operation.text}")
    return (lambda *_: None) if operation.name in _WITHOUT_EFFECT else None


def _for_loop(body: Step) -> Step:
    def run(scope: Scope, start: Array, stop: Array, stride: Array, *carried: Any) -> Sequence[Any]:
        for index in np.arange(start.item(), stop.item(), stride.item(), dtype=start.dtype)[:, None]:
            carried = body(scope, index, *carried)
        return carried

    return run


def _while_loop(test: Step, body: Step) -> Step:
    def run(scope: Scope, *carried: Any) -> Sequence[Any]:
        while (tested := test(scope, *carried))[0].item():
            carried = body(scope, *tested[1:])
        return tested[1:]

    return run


def _along_last_axis(operation: Operation, operands: Sequence[Array]) -> list[Array]:
    """Returns the operands at their full size, with the operation's axis moved to the end."""
    whole = np.broadcast_arrays(*(spread(each, operation.types[0].shape) for each in operands))
    return [np.moveaxis(each, operation.integer("axis") + 1, -1) for each in whole]


def _reduction(operation: Operation, combine: Step) -> Step:
    """Compiles a reduction that combines halves, as a GPU's threads do. A block's sizes are powers of two."""

    def run(scope: Scope, *operands: Array) -> list[Array]:
        values = _along_last_axis(operation, operands)
        while half := values[0].shape[-1] // 2:
            values = combine(scope, *(each[..., :half] for each in values), *(each[..., half:] for each in values))
        return [each[..., 0] for each in values]

    return run


def _scan(operation: Operation, combine: Step) -> Step:
    order = -1 if operation.attribute("reverse") == "true" else 1

    def run(scope: Scope, *operands: Array) -> list[Array]:
        values = [each[..., ::order].copy() for each in _along_last_axis(operation, operands)]
        for reach in (1 << power for power in range(values[0].shape[-1].bit_length() - 1)):
            found = combine(scope, *(each[..., :-reach] for each in values), *(each[..., reach:] for each in values))
            for each, combined in zip(values, [np.array(each) for each in found], strict=True):
                each[..., reach:] = combined
        return [np.moveaxis(each[..., ::order], -1, operation.integer("axis") + 1) for each in values]

    return run
