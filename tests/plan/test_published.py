"""The planner against runs that others have measured and published."""

import pytest

from benchmarks import planner
from primus.plan.estimate import MEDIAN_MEMORY_ERROR, MEDIAN_SPEED_ERROR, published_runs
from primus.plan.speed import Efficiency
from tests.support.command import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def compared():
    return planner.compare()


def test_the_median_errors_are_within_what_a_plan_states(compared):
    assert planner.median_error([each.memory_error for each in compared]) <= MEDIAN_MEMORY_ERROR <= 0.08
    assert planner.median_error([each.speed_error for each in compared]) <= MEDIAN_SPEED_ERROR <= 0.15


def test_the_run_that_ran_out_of_memory_is_called_so(compared):
    assert [each.memory.fits for each in compared if each.run.out_of_memory] == [False]


def test_the_shipped_efficiencies_are_the_fitted_ones():
    assert Efficiency() == pytest.approx(planner.fit(list(planner.timings(published_runs()).values())), abs=0.01)


def test_the_docs_show_todays_table(compared):
    assert planner.table(compared) in (ROOT / "docs" / "planner.md").read_text()
