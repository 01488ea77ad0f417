"""What `precision.output` needs."""

import pytest

from primus import api
from primus.errors import Refusal


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("precision=bf16", "precision=bf16 has none"),
        ("precision=fp8 train.loss=plain", "needs train.loss=fused, not plain"),
        ("precision=fp8 model=wan2.1_tiny", "objective=flow_matching does not use"),
    ],
)
def test_an_fp8_output_layer_is_refused_where_it_would_have_no_effect(line, cause):
    with pytest.raises(Refusal, match=cause):
        api.plan([*line.split(), "precision.output=true", "task=plan"])
