"""What a video run is refused for, and what it is never shown."""

import pytest

from tests.support.command import primus, succeed


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("model=wan2.1_tiny train.seq_len=64", "train.seq_len has no meaning for wan2.1_tiny"),
        ("model=wan2.1_tiny generate.image=a.png", "generate.image has no meaning"),
        ("generate.guidance=4", "generate.guidance has no meaning for llama3_tiny"),
        ("model=wan2.1_tiny data.frames=80", "Use 77 or 81"),
        ("model=wan2.2_ti2v_5b hw=mi300x data.height=720", "32 pixels to a token"),
        (
            "model=wan2.1_t2v_1.3b hw=mi300x parallelism.cp=8",
            "12 heads, which Ulysses splits among the ranks. Use 1, 2, 3, 4, 6 or 12",
        ),
        ("model=wan2.1_tiny gpus_per_node=2 parallelism=fsdp_tp", "has no parallelism.tp"),
        ("model=wan2.1_tiny backend=torchtitan", "has no wan models"),
        ("backend=diffusion", "has only diffusion models"),
        ("model=wan2.1_tiny data=text", "is a video model"),
        ("data=video", "is for video models"),
        ("model=wan2.1_tiny data=video", "needs data.path"),
        ("model=wan2.1_tiny task=generate generate.prompt=x", "needs weights"),
        ("model=wan2.1_tiny generate.every=5", "no prompt"),
        ("model=wan2.1_tiny kernels.attention=aiter", "kernels.attention=aiter needs a GPU"),
    ],
)
def test_an_impossible_video_run_is_refused(line, message):
    done = primus(f"hw=cpu {line}")
    assert done.status == 2
    assert message in done.stderr


@pytest.mark.parametrize("how", ["--cfg job", "task=plan", "dry_run=true", "dry_run=true format=json"])
def test_a_video_model_shows_nothing_of_a_language_model(how):
    shown = succeed(f"model=wan2.2_ti2v_5b hw=mi355x {how}").text
    assert "480" in shown
    assert not [word for word in ("seq_len", "vocab", "tokenizer", "fused", "tokens/s", "logits") if word in shown]


def test_auto_finds_a_layout_for_a_video_model_that_does_not_fit_without_ulysses():
    line = "model=wan2.1_t2v_14b hw=h100 data.height=720 data.width=1280 data.frames=121 task=plan format=json"
    assert not succeed(line).json["fits"]
    picked = succeed(f"{line} parallelism=auto").json
    assert picked["fits"]
    assert picked["parallelism"]["cp"] > 1
