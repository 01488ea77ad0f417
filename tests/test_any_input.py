"""Whatever is typed or read gives a valid run or a clean refusal."""

import contextlib
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from primus.config import keys
from primus.config.groups import GROUPS, Catalog
from primus.errors import Refusal
from primus.hardware.detect import parse_nvidia_smi, parse_rocminfo
from primus.launchers.slurm import time_limit_seconds
from tests.support.command import primus

SEEDED = settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
NUMBERS = ["0", "1", "2", "3", "4", "5", "8", "16", "64", "-1", "0.5", "1e-30", "1e300", "65536", "16777216", "nan"]
WORDS = [
    "true",
    "false",
    "null",
    "auto",
    "",
    "[]",
    "[1,2]",
    "{a:1}",
    "${seed}",
    "${x}",
    "~nobody",
    "/",
    "é ü",
    "'",
    "a" * 300,
]
# A name that is not a folder would be asked of the Hugging Face Hub, and `/` searched for data.
KEYS = sorted(keys.key_types().keys() - {"dry_run", "format", "data.path", "data.eval_path"})


@st.composite
def fitting(draw):
    """Draws an override with a value of the right type, so that most lists of them get past the schema."""
    key = draw(st.sampled_from(KEYS))
    kinds = keys.alternatives(keys.type_of(key))
    words = [str(word) for kind in kinds for word in getattr(kind, "__args__", ()) if isinstance(word, str | int)]
    values = words + ["true", "false"] * (bool in kinds) + NUMBERS * (int in kinds or float in kinds)
    return f"{key}={draw(st.sampled_from(values or WORDS))}"


CHOICE = st.sampled_from([f"{group}={option}" for group in GROUPS for option in Catalog().options(group)])
ANYTHING = st.builds(
    "{}{}={}".format, st.sampled_from(["", "+", "~"]), st.sampled_from(KEYS), st.sampled_from(NUMBERS + WORDS)
)


@pytest.mark.slow
@pytest.mark.thorough
@settings(SEEDED, max_examples=150)
@given(st.lists(CHOICE, max_size=4), st.lists(st.one_of(fitting(), fitting(), fitting(), ANYTHING), max_size=3))
def test_any_overrides_give_a_run_or_a_refusal(choices, values):
    done = primus(["hw=mi300x", *choices, *values, "dry_run=true", "format=json"])
    if done.status == 0:
        assert json.loads(done.stdout, parse_constant=pytest.fail)
    else:
        assert (done.status, done.stdout) == (2, ""), done.text
        assert done.stderr.startswith("Refused: ")


LINES = [
    "Agent 1",
    "Agent 2",
    "  Name: gfx942",
    "  Device Type: GPU",
    "  Size: 1(0x1) KB",
    "  Size: " + "9" * 5000 + " KB",
    "H100, 9.0, 81559",
    "x, [N/A], [N/A]",
]


@SEEDED
@given(st.lists(st.one_of(st.sampled_from(LINES), st.text(max_size=20))).map("\n".join))
def test_any_output_of_the_drivers_tools_gives_usable_gpus_or_none(text):
    assert all(gpu.memory_gib > 0 and gpu.arch for gpu in parse_rocminfo(text) + parse_nvidia_smi(text))


@SEEDED
@given(st.one_of(st.text("0123456789:-", max_size=30), st.text(max_size=12)))
def test_any_time_gives_whole_minutes_or_a_refusal(text):
    with contextlib.suppress(Refusal):
        seconds = time_limit_seconds(text)
        assert seconds == float("inf") or (seconds > 0 and seconds % 60 == 0)


@pytest.mark.parametrize(
    ("line", "message"),
    [("-m seed=range(100000000)", "more than 10,000 points"), ("nodes=100000 hw=mi300x task=plan", "65536")],
)
def test_what_is_past_a_stated_limit_is_refused(line, message):
    done = primus(line)
    assert done.status == 2
    assert message in done.stderr
