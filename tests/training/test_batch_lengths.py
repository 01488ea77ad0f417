import torch

from primus.config.convert import updated
from primus.training.batch_lengths import compile_for_each_length
from tests.support.configs import resolved


@torch._dynamo.config.patch(automatic_dynamic_shapes=True, recompile_limit=8)  # torch's defaults
def test_each_length_gets_a_graph_of_its_own_in_training_and_in_evaluation():
    compile_for_each_length(updated(resolved(), {"data.group_by_length": True}))
    lengths, compiled_for = range(2, 10), []
    block = torch.compile(lambda x: x + 1, backend=lambda graph, inputs: compiled_for.append(len(inputs[-1])) or graph)
    for is_training in (True, False, True):
        with torch.set_grad_enabled(is_training):
            for length in lengths:
                block(torch.ones(length))
    assert compiled_for == [*lengths, *lengths]
