"""Types of model that the manual does not name: those that are packed by default are right, and so are the others."""

import pytest

from primus.backends.transformers.packable import PACKABLE
from tests.backends.transformers import sweep
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.slow
PACKED, UNPACKED = ("falcon", "dory", "minimax_m2", "bloom"), ("recurrent_gemma",)
IN_CI = (*PACKED, *UNPACKED)
OTHERS = [kind for kind in sweep.TYPES if kind in PACKABLE and kind not in IN_CI]


def outcomes_of(kinds, tmp_path):
    return on_ranks(
        1, sweep.try_type, {kind: [kind, str(tmp_path / kind)] for kind in kinds}, 1800, "transformers peft"
    )


def test_a_type_is_packed_only_if_packing_it_is_right(tmp_path):
    outcomes = outcomes_of(IN_CI, tmp_path)
    for kind in PACKED:
        assert kind in PACKABLE and outcomes[kind]["packed"].startswith("right"), (kind, outcomes[kind])
    for kind in UNPACKED:
        assert kind not in PACKABLE and "cannot keep packed conversations apart" in outcomes[kind]["packed"]
        assert outcomes[kind]["unpacked"] == "right"


@pytest.mark.exhaustive
@pytest.mark.timeout(1800)
def test_every_type_that_is_packed_is_right(tmp_path):
    outcomes = outcomes_of(OTHERS, tmp_path)
    assert {kind: outcomes[kind] for kind in OTHERS if not outcomes[kind].get("packed", "").startswith("right")} == {}
