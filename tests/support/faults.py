"""A compiler and an FP8 product that are wrong on purpose."""

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

_ACTIVATION_GRADIENTS = (torch.ops.aten.silu_backward.default, torch.ops.aten.gelu_backward.default)
_IN_FUSED_SWIGLU = torch.ops.aten.sigmoid.default


def stand_in_for_inductor(miscompiles):
    """torch.compile traces as ever, and the graphs then run as they are, which saves a minute of C++.

    While `miscompiles()` holds, a backward graph loses one store in eight of its activation's gradient.
    """

    def backward(graph, _):
        for node in graph.graph.nodes if miscompiles() else ():
            if node.target in _ACTIVATION_GRADIENTS:
                node.target = _losing_stores(node.target)
        graph.recompile()
        return make_boxed_func(graph)

    def forward(graph, _):
        # Megatron writes its backward pass by hand, and compiles it as a function of its own.
        for node in graph.graph.nodes if miscompiles() and not torch.is_grad_enabled() else ():
            if node.target == _IN_FUSED_SWIGLU:
                node.target = _losing_stores(node.target)
        graph.recompile()
        return make_boxed_func(graph)

    compiler = aot_autograd(fw_compiler=forward, bw_compiler=backward, keep_inference_input_mutations=True)
    torch._TorchCompileInductorWrapper.__call__ = lambda self, graph, inputs, **_: compiler(graph, inputs)


def _losing_stores(operator):
    def lossy(*arguments, **options):
        out = operator(*arguments, **options)
        out[..., ::8] = 0
        return out

    return lossy


def scale_fp8_products(factor):
    """Returns what undoes it."""
    from torchao.float8.float8_ops import FLOAT8_OPS_TABLE

    stock = FLOAT8_OPS_TABLE[torch.ops.aten.mm.default]
    FLOAT8_OPS_TABLE[torch.ops.aten.mm.default] = lambda *arguments: stock(*arguments) * factor
    return lambda: FLOAT8_OPS_TABLE.update({torch.ops.aten.mm.default: stock})
