"""Counts what a GPU would do in a training step, by running the step on a CPU without its arithmetic.

Large tensors are allocated and never touched, so a real-size block takes no memory. Indices and small tensors are
computed, since routing needs them. Compiled regions go through Inductor as far as its fusion, by the rules for Triton.
"""

import contextlib
import copy
import functools
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch._inductor.compile_fx as inductor
import torch._inductor.config
from torch import Tensor, nn
from torch._inductor.dependencies import StarDep
from torch._inductor.scheduler import BaseSchedulerNode, NopKernelSchedulerNode
from torch._inductor.virtualized import V
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from primus.backends.patching import replace

_COMPUTED_FLOATS, _COMPUTED_INTEGERS = 2**14, 2**24
_GEMMS = {"mm": 0, "bmm": 0, "_scaled_mm": 0, "_grouped_mm": 0, "addmm": 1, "addmm_": 1}
"""With the place of the left operand."""
_NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "resize_", "set_", "_record_function", "_assert", "sym_")
_WRITE_ONLY = ("zeros", "new_zeros", "ones", "new_ones", "full", "new_full", "fill_", "zero_", "copy_")
_AS_ON_A_GPU = [
    ("torch._inductor.ir", "is_cpu", False),
    (BaseSchedulerNode, "is_cpu", False),
    ("torch._inductor.fx_passes.post_grad", "prepare_softmax_extra_check", True),
    ("torch._functorch.partitioners", "has_recomputable_rng_ops", False),  # attention has no dropout here
]
"""Inductor's questions that decide what it fuses."""


@dataclass
class Counts:
    gemm_flops: float = 0
    attention_flops: float = 0
    other_bytes: float = 0
    """Read and written outside GEMMs, attention and collectives."""
    launches: int = 0
    host_waits: int = 0
    kept_bytes: float = 0
    """Allocated in the forward pass and alive at its end."""


class Counter(TorchDispatchMode):
    """There is one for a process, since it patches torch. FSDP's copies and collectives are left out."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: dict[str | None, Counts] = defaultdict(Counts)
        self._part: str | None = None
        self._is_fused = self._has_waited = False
        self._allocated: dict[int, int] = {}
        compile_fx: Any = inductor.compile_fx
        torch._inductor.config.cpu_backend = "triton"
        for owner, name, answer in _AS_ON_A_GPU:
            replace(owner, name, lambda *_, answer=answer: answer)
        torch.compiler.config.force_disable_caches = True
        replace(inductor, "compile_fx", functools.partial(compile_fx, inner_compile=self._compile))
        for name in ("unshard", "wait_for_unshard", "reshard", "post_backward"):
            replace(FSDPParamGroup, name, self.uncounted(getattr(FSDPParamGroup, name)))

        def read(tensor: Tensor) -> Any:
            self._wait()
            return tolist(tensor)

        tolist = replace(Tensor, "tolist", read)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def watch(self, module: nn.Module, part: str, *, to_the_end: bool = False) -> None:
        """Counts a module's passes as `part`; `to_the_end` adds what follows it in the forward pass."""

        def enter(_: nn.Module, inputs: Sequence[Tensor]) -> None:
            self._part, self._allocated = part, {}
            stream = inputs[0].requires_grad_()  # as it does in any block but the first of a frozen model
            stream.register_hook(lambda _: setattr(self, "_part", None if self._part == part else self._part))

        def leave(_: nn.Module, __: object, output: Tensor) -> None:
            self.counts[part].kept_bytes = sum(self._allocated.values())
            self._part = part if to_the_end else None
            output.register_hook(lambda _: setattr(self, "_part", part))

        module.register_forward_pre_hook(enter)
        module.register_forward_hook(leave)

    def uncounted(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with self._with("_part", None):
                return function(*args, **kwargs)

        return call

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func._opname
        inputs = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        if torch._guards.active_fake_mode():  # DTensor is finding out a shape
            return func(*args, **kwargs)
        if any(type(each) not in (Tensor, nn.Parameter) for each in inputs):
            return NotImplemented
        if name == "_local_scalar_dense":
            self._wait()
        result = _without_arithmetic(func, args, kwargs, inputs)
        outputs = [each for each in tree_leaves(result) if isinstance(each, Tensor)]
        if self._part is None or func.is_view:
            return result
        self._note_allocations(outputs, inputs)
        counts = self.counts[self._part]
        if name in _GEMMS:
            counts.gemm_flops += _gemm_flops(*args[_GEMMS[name] :][:2])
        elif "scaled_dot_product" in name:
            counts.attention_flops += _attention_flops(func, args, kwargs)
        elif self._is_fused or not outputs or name.startswith(_NO_KERNEL) or "c10d" in func.namespace:
            return result
        else:
            counts.other_bytes += _bytes_moved(name, inputs, outputs, has_out="out" in kwargs)
        counts.launches, self._has_waited = counts.launches + 1, False
        return result

    def _wait(self) -> None:
        """Reading a second result, with no kernel launched since the first, waits for nothing."""
        self.counts[self._part].host_waits += not self._has_waited
        self._has_waited = True

    def _note_allocations(self, outputs: list[Tensor], inputs: list[Tensor]) -> None:
        allocated, known = self._allocated, {id(each.untyped_storage()) for each in inputs}
        for storage in (each.untyped_storage() for each in outputs):
            if id(storage) not in known:
                allocated[id(storage)] = storage.nbytes()
                weakref.finalize(storage, allocated.pop, id(storage), None)

    def _compile(self, graph: torch.fx.GraphModule, inputs: Sequence[Any], **options: Any) -> Callable[..., Any]:
        interpreter = torch.fx.Interpreter(copy.deepcopy(graph))
        kernels = _fused_kernels(graph, inputs, options)

        def run(arguments: list[Any]) -> Any:
            self.counts[self._part].other_bytes += sum(kernels)
            self.counts[self._part].launches += len(kernels)
            self._has_waited = False
            with self._with("_is_fused", True):
                outputs = interpreter.boxed_run(arguments)
            interpreter.env.clear()
            return outputs

        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    @contextlib.contextmanager
    def _with(self, name: str, value: object) -> Iterator[None]:
        before = replace(self, name, value)
        yield
        setattr(self, name, before)


def _fused_kernels(graph: torch.fx.GraphModule, inputs: Sequence[Any], options: dict[str, Any]) -> list[int]:
    """The bytes of each kernel that is no GEMM, attention or collective."""
    found: list[list[int]] = []

    def is_counted(node: Any) -> bool:
        if node.is_extern():
            operator = getattr(node.node.op_overload, "_opname", "")
            return bool(operator) and operator not in _GEMMS and "scaled_dot_product" not in operator
        return not isinstance(node, NopKernelSchedulerNode)

    def stop_after_fusion(nodes: list[Any]) -> None:
        found.append([_kernel_bytes(node) for node in nodes if is_counted(node)])
        raise InterruptedError

    try:
        with torch._inductor.config.patch(_post_fusion_custom_pass=stop_after_fusion):
            inductor.compile_fx_inner(graph, inputs, **options)
    except Exception:
        if not found:
            raise
    return found[0] if found else []


def _kernel_bytes(node: Any) -> int:
    """Each buffer that it reads, and that it writes for another kernel, once. Inductor's own sum stops at 1e9."""
    inside = node.get_operation_names()
    needed = {
        buffer.get_name()
        for buffer in node.get_outputs()
        if buffer.get_mutations() or any(user.node.get_name() not in inside for user in buffer.users)
    }
    total = 0
    for accesses in (node.read_writes.reads, [each for each in node.read_writes.writes if each.name in needed]):
        touched: dict[str, int] = defaultdict(int)
        for each in accesses:
            touched[each.name] += (
                _gathered_bytes(each) if getattr(each, "is_indirect", bool)() else each.numbytes_hint()
            )
        total += sum(min(size, StarDep(name).numbytes_hint()) for name, size in touched.items() if size)
    return total


def _gathered_bytes(access: Any) -> int:
    """Inductor takes a gather to read its whole buffer."""
    return V.graph.sizevars.optimization_hint(math.prod(access.size)) * V.graph.get_dtype(access.name).itemsize


def _without_arithmetic(func: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]) -> Any:
    is_small = not any(map(_is_large, inputs))
    if func.is_view or any(each.is_meta for each in inputs) or func._opname.startswith(_NO_KERNEL):
        return func(*args, **kwargs)
    if "c10d" in func.namespace and not is_small:
        return _collective(func, args)
    if is_small and not func._opname.startswith(_WRITE_ONLY):
        return func(*args, **kwargs)
    originals: dict[int, Tensor] = {}

    def on_meta(tensor: Tensor) -> Tensor:
        twin = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        originals[id(twin)] = tensor
        return twin

    def on_cpu(twin: Tensor) -> Tensor:
        if id(twin) in originals:
            return originals[id(twin)]
        tensor = torch.empty_strided(twin.shape, twin.stride(), dtype=twin.dtype)
        return tensor if _is_large(twin) else tensor.zero_()

    twins, options = tree_map_only(Tensor, on_meta, (args, kwargs | ({"device": "meta"} if "device" in kwargs else {})))
    result = func(*twins, **options)
    return func(*args, **kwargs) if is_small and not _is_large(result) else tree_map_only(Tensor, on_cpu, result)


def _is_large(tensor: Tensor) -> bool:
    return tensor.numel() > (_COMPUTED_FLOATS if tensor.is_floating_point() else _COMPUTED_INTEGERS)


def _collective(func: Any, args: Any) -> Any:
    """Of large tensors. Under even routing an all-to-all brings as many rows as it takes."""
    if func._opname == "all_to_all_single":
        return torch.empty_like(args[0])
    return func(*(tree_map_only(Tensor, lambda each: each.new_empty(0), args) if func.namespace == "c10d" else args))


def _gemm_flops(left: Tensor, right: Tensor) -> int:
    return 2 * left.numel() * right.shape[-1]


def _attention_flops(func: Any, args: Any, kwargs: dict[str, Any]) -> float:
    """The backward pass computes the scores again. A causal kernel skips half of them."""
    named = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
    query, key, value = named["query"], named["key"], named["value"]
    scores = query.shape[:-1].numel() * key.shape[-2] / (2 if named.get("is_causal") else 1)
    keys, values = (3, 2) if "backward" in func._opname else (1, 1)
    return 2 * scores * (keys * key.shape[-1] + values * value.shape[-1])


def _bytes_moved(name: str, inputs: list[Tensor], outputs: list[Tensor], *, has_out: bool) -> int:
    """Each operand once. A gather reads no more than it writes, and a scatter writes no more than it reads."""
    sizes = [min(each.nbytes, each.untyped_storage().nbytes()) for each in inputs[: -1 if has_out else None]]
    written = sum(each.nbytes for each in outputs)
    if name.startswith(_WRITE_ONLY):
        return sum(sizes[1:]) + written
    if name in ("index", "index_select", "gather"):
        return min(sizes[0], written) + sum(sizes[1:]) + written
    if name in ("index_put_", "_index_put_impl_", "scatter_", "scatter_add_"):
        return sum(sizes[1:]) + sizes[-1]
    return sum(sizes) + written
