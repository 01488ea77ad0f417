"""Lets a stand-in count as the one kernel that it stands for, and cost nothing on a hollow GPU."""

import torch


def launch(name, compute, inputs, outputs, *, flops=0, moved=None):
    """Fills `outputs` with what `compute` returns for `inputs`, and returns them.

    On a software GPU, `compute` gets the inputs on the host, so it may read counts without a wait, as a kernel does.
    The launch counts as `flops`, or else as `moved` bytes, which by default are those of all its tensors.
    """
    if not outputs[0].is_cuda:
        return _fill(outputs, compute(*inputs))
    from tests.support.softgpu import device

    device.require_one_device(*inputs, *outputs)
    moved = sum(each.nbytes for each in (*inputs, *outputs)) if moved is None else moved
    device.native.add_launch(name, 0 if flops else moved, flops)
    if not device.skips_arithmetic(*inputs, *outputs):
        with device.beneath_python(), torch.device("cpu"):
            _fill([device.on_host(each) for each in outputs], compute(*map(device.on_host, inputs)))
    return outputs


def on_host(tensor):
    """Returns a tensor's values as a kernel reads them, which is no wait for the host."""
    if not tensor.is_cuda:
        return tensor
    from tests.support.softgpu import device

    return device.on_host(tensor)


def _fill(outputs, results):
    """Writes each result to the start of its output. What a kernel would leave unwritten holds NaNs, or -1."""
    with torch.no_grad():
        for output, result in zip(outputs, results, strict=True):
            output.view(-1).view(torch.uint8).fill_(0xFF)
            (output[: len(result)] if result.ndim else output).copy_(result)
    return outputs
