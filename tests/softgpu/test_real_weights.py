"""The main job with real values: SmolLM2 on a real text, on two software GPUs, compiled and in FP8."""

import signal

import pytest

from tests.support.command import losses, metrics, processes_of, result, start, succeed, wait_until, write_prose
from tests.support.softgpu.machine import Machine

pytestmark = [pytest.mark.softgpu, pytest.mark.slow, pytest.mark.network]
MODEL, STEPS = "HuggingFaceTB/SmolLM2-135M", 4


@pytest.mark.parametrize("layers", [2, pytest.param(30, marks=pytest.mark.exhaustive)])
def test_smollm2_is_killed_resumed_and_exported_with_the_losses_of_the_cpu(use_machine, tmp_path, layers):
    """The CPU emulates FP8 in float32, with another FP8 type than this card's, and compiles nothing.

    CI takes the model's first two layers.
    """
    import transformers

    start_from = tmp_path / "base"
    transformers.AutoModelForCausalLM.from_pretrained(MODEL, num_hidden_layers=layers).save_pretrained(start_from)
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(start_from)
    book, folder = write_prose(tmp_path / "book.txt", 40_000), tmp_path / "run"
    line = f"model={start_from} data=text data.path={book} precision=fp8 train.seq_len=256 train.steps={STEPS}"
    succeed(f"{line} hw=cpu gpus_per_node=1 train.local_batch_size=2 checkpoint.every=0 run.dir={tmp_path / 'cpu'}")

    use_machine(Machine("mi300x", gpus=2))
    launcher = start(f"{line} kernels.fused=triton train.local_batch_size=1 checkpoint.every=2 run.dir={folder}")
    saved = folder / "checkpoints/step-2"
    wait_until(lambda: launcher.poll() is not None or (len(metrics(folder)) >= 2 and saved.exists()), 800)
    launcher.kill()
    assert (said := launcher.communicate()[0]) and launcher.returncode == -signal.SIGKILL, said
    wait_until(lambda: not processes_of(folder))
    assert len(metrics(folder)) < STEPS

    succeed(f"resume {folder}")
    steps, final = metrics(folder), result(folder)
    assert (final["status"], [each["step"] for each in steps]) == ("completed", [1, 2, 3, 4])
    assert steps[1]["attempt"] != steps[2]["attempt"]
    assert (final["hardware"]["name"], final["trials"]["compiled"]) == ("mi300x", True)
    assert (final["engine"]["fp8_layers"], final["engine"]["fp8_emulated"]) == (layers * 4, False)
    assert final["kernels"]["fused"]["chosen"] == "triton"
    print(losses(folder), losses(tmp_path / "cpu"))
    assert losses(folder) == pytest.approx(losses(tmp_path / "cpu"), rel=0.02)

    succeed(f"export {folder} --to {tmp_path / 'tuned'}")
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "tuned")(
        book.read_text(), return_tensors="pt"
    ).input_ids
    ids, load = ids[0, : 16 * 64].view(16, 64), transformers.AutoModelForCausalLM.from_pretrained
    base, tuned = (load(tmp_path / name, dtype="float32")(ids, labels=ids).loss.item() for name in ("base", "tuned"))
    assert tuned < base, "it has learnt some of this book"
    assert base < 5 or layers < 30, "the whole model knows English"
