"""Faults that no CPU run shows, each planted in a real job. The software GPU must catch every one."""

import os
import textwrap

import pytest

from tests.softgpu.steps import DEEPSEEK, LLAMA, check_step
from tests.support.command import primus

pytestmark = [pytest.mark.gpu, pytest.mark.software_only, pytest.mark.slow]


@pytest.fixture
def plant(tmp_path):
    """`plant(code)` returns the overrides with which each rank runs that code before it builds its model."""

    def write(code):
        imports = "import torch, torch.distributed as dist\nfrom primus.training.step import TorchEngine\n"
        (tmp_path / "fault.py").write_text(imports + textwrap.dedent(code))
        path = os.pathsep.join([os.environ["PYTHONPATH"], str(tmp_path)])
        return f"\"+env.PYTHONPATH='{path}'\" +backend.overrides.experimental.custom_import=fault"

    return write


def failure_of(line, tmp_path):
    done = primus(f"{line} run.dir={tmp_path / 'run'}")
    assert done.status == 1, done.text
    return " ".join(done.text.split())


def test_a_tensor_left_on_the_cpu_fails_the_run(plant, tmp_path):
    """In float32 one rank has no FSDP, which would move the model's inputs to the device by itself."""
    fault = plant("TorchEngine.tensor = lambda engine, array: torch.from_numpy(array)")
    assert "Expected all tensors to be on the same device" in failure_of(f"{LLAMA} precision=fp32 {fault}", tmp_path)


def test_an_extra_host_wait_fails_the_check_of_a_step(plant, counted):
    fault = plant("""
        clip = TorchEngine._clip
        TorchEngine._clip = lambda engine, norm: norm > 0 and clip(engine, norm)
    """)
    with pytest.raises(AssertionError, match="the host waited for the device 3 times"):
        check_step(counted(f"{LLAMA} {fault}"))


def test_a_cpu_tensor_given_to_rccl_fails_the_run(plant, tmp_path):
    fault = plant("""
        def global_count(engine, own):
            dist.all_gather_into_tensor(counts := own.new_empty(dist.get_world_size()), own.cpu()[None])
            return counts.sum()

        TorchEngine._global_count = global_count
    """)
    assert "Tensors must be CUDA and dense" in failure_of(f"{LLAMA} {fault}", tmp_path)


def test_a_cpu_tensor_that_slips_past_rccl_to_gloo_fails_the_check_of_a_step(plant, counted):
    fault = plant("""
        count = TorchEngine._own_count
        TorchEngine._own_count = lambda engine, batches: count(engine, batches).cpu()
    """)
    with pytest.raises(AssertionError, match="a step gave CPU tensors to collectives"):
        check_step(counted(f"{LLAMA} {fault}"), waits=3)


def test_a_custom_operator_whose_strides_are_not_its_fakes_fails_the_run(plant, tmp_path):
    fault = plant("""
        from primus.kernels.grouped_mm import _products

        _products.register_kernel("cuda")(lambda *inputs: _products._init_fn(*inputs).T.contiguous().T)
    """)
    said = failure_of(f"{DEEPSEEK} kernels.grouped_mm=loop {fault}", tmp_path)
    assert "primus::expert_products returned" in said
    assert "its fake tells the compiler" in said


def test_the_other_cards_fp8_type_fails_the_run(plant, tmp_path):
    fault = plant("""
        from torchao.float8.config import Float8LinearConfig, e4m3_dtype

        other = torch.float8_e4m3fn if e4m3_dtype == torch.float8_e4m3fnuz else torch.float8_e4m3fnuz
        vars(Float8LinearConfig.cast_config_input)["target_dtype"] = other
    """)
    assert "HIPBLAS_STATUS_NOT_SUPPORTED" in failure_of(f"{LLAMA} precision=fp8 {fault}", tmp_path)
