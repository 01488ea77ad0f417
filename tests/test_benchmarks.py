"""The scripts behind the published ratios run both sides, here at sizes too small for their figures to mean much."""

import re

import pytest

from benchmarks import against_stock, against_trl

pytestmark = [pytest.mark.slow, pytest.mark.thorough]

BRIEFLY = {"train.compile": "false", "train.steps": "3", "model.n_layers": "1"}
LLAMA = BRIEFLY | {"model.dim": "64", "model.vocab_size": "256", "train.seq_len": "32"}
WAN = BRIEFLY | {"data.frames": "1", "data.height": "32", "data.width": "32"}
FIGURES = re.compile(r"(\w+):? +Primus ([\d.]+) \(.*?\)  (.+?) ([\d.]+) \(.*?\)  ratio ([\d.]+)")


def check_ratios(printed, expected):
    """Checks that each expected figure is printed against its peer, with Primus's over the peer's as its ratio."""
    rows = FIGURES.findall(printed)
    assert {(figure, peer) for figure, _, peer, _, _ in rows} >= expected
    for _, ours, _, theirs, ratio in rows:
        assert float(ours) > 0
        assert float(ratio) == pytest.approx(float(ours) / float(theirs), rel=0.01, abs=0.001)


@pytest.mark.parametrize(
    ("shape", "sizes", "peer"),
    [("wide-vocab", LLAMA, "stock"), ("wide-vocab-transformers", LLAMA, "Trainer"), ("wan", WAN, "stock")],
    ids=["torchtitan", "transformers", "diffusers"],
)
def test_primus_and_a_stock_program_train_a_model_of_the_same_size(shape, sizes, peer, capsys):
    against_stock.compare(shape, 1, sizes, with_profile=False)  # it exits if their parameters differ in number
    check_ratios(capsys.readouterr().out, {("steps_per_second", peer), ("peak_memory_gib", peer)})


def test_primus_and_trl_train_a_lora_on_the_same_chats(capsys):
    against_trl.compare("tiny", 1, {})
    figures = ("trained_tokens_per_second", "peak_memory_gib")
    check_ratios(capsys.readouterr().out, {(figure, "TRL, defaults") for figure in figures})
