"""Each cell of the manual's table of models says what running it shows. `table.py` rewrites the table."""

import os
import subprocess

import pytest

from tests.backends.transformers import table
from tests.support.containers import require
from tests.support.ranks import ROOT

pytestmark = pytest.mark.slow
IN_CI = {
    "text": ("phi3", "llama4"),
    "packed": tuple(table.ROWS),
    "export": tuple(table.ROWS),
    "lora": ("qwen3_5_moe", "gpt_oss", "nemotron_h", "mistral3", "deepseek_v3-torchtitan"),
    "dpo": ("qwen3_5", "lfm2", "gemma4", "jamba"),
    "ep": ("granitemoehybrid", "gpt_oss", "llama4", "kimi_k2"),
    "cp": ("qwen3_next", "nemotron_h", "gemma3", "llama-torchtitan"),
}
"""The rows that CI runs in each column. It also runs every refusal, which costs nothing."""
DOCUMENTED = table.documented()


def marks_of(row, column):
    if row in IN_CI[column] or DOCUMENTED.get(f"{row} {column}") in ("refused", "no experts"):
        return []
    return [pytest.mark.exhaustive]


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    """Runs the cells that were selected, all on the same ranks."""
    selected = (each for each in request.session.items if getattr(each, "module", None) is request.module)
    cells = [each.callspec.params for each in selected if "outcomes" in each.fixturenames]
    return table.run_cells([(each["row"], each["column"]) for each in cells], tmp_path_factory.mktemp("table"))


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("row", "column"),
    [pytest.param(row, column, marks=marks_of(row, column)) for row in table.ROWS for column in table.COLUMNS],
)
def test_a_cell_says_what_running_it_shows(outcomes, row, column):
    assert table.verdict(outcomes[f"{row} {column}"]) == DOCUMENTED[f"{row} {column}"]


@pytest.mark.parametrize("errors", [{"loss": 0, "gradient": 2e-4}, {"loss": float("nan")}, {"exact: resume": 1}])
def test_a_cell_that_is_off_matches_none_in_the_manual(errors):
    assert table.verdict({"errors": errors}) not in DOCUMENTED.values()


@pytest.mark.image
@pytest.mark.thorough
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    "arguments",
    [
        "--rows nemotron_h,qwen3_5_moe,gpt_oss --columns packed,export,ep",
        pytest.param("", marks=pytest.mark.exhaustive),
    ],
)
def test_the_table_holds_with_the_transformers_of_amds_image(arguments):
    require((ROOT / ".image/.installed").exists(), "needs `make .image/.installed`")
    command = [ROOT / ".image/bin/python", "-m", table.__name__, *arguments.split()]
    variables = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
