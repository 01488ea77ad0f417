"""What keeps the tests quick: if it stopped working, every other test would still pass, only slowly."""

import pytest

from tests.support.command import sabotage, start
from tests.support.configs import TOY
from tests.support.scheduling import SLURM, group_of, longest_first


@pytest.mark.slow
@pytest.mark.parametrize("is_forked", [True, False])
def test_a_commands_rank_is_forked_unless_the_test_asks_for_fresh_ones(is_forked, request, tmp_path):
    if not is_forked:
        request.getfixturevalue("fresh_ranks")
    check = f"assert ('tests.support.forked_ranks' in __import__('sys').modules) == {is_forked}"
    launcher = start(f"hw=cpu {TOY} {sabotage(tmp_path, rank=0, step=1, code=check)} run.dir={tmp_path / 'run'}")
    said = launcher.communicate()[0]
    assert launcher.returncode == 0, said


def test_files_are_handed_out_untimed_first_then_longest_first_and_slurms_as_one():
    seconds = {"tests/short.py": 1, "tests/long.py": 50, f"{SLURM}a.py": 30, f"{SLURM}b.py": 30}
    groups = {group_of(f"{file}::test_it") for file in (*seconds, "tests/new.py")}
    assert longest_first(groups, seconds) == ["tests/new.py", SLURM, "tests/long.py", "tests/short.py"]
