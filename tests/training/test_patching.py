import math
from types import SimpleNamespace

import pytest

from primus.errors import RunFailure
from primus.training.patching import replace, replaced


def test_a_patch_replaces_its_target_and_returns_the_old_one():
    library = SimpleNamespace(kernel="theirs")
    assert (replace(library, "kernel", "ours"), library.kernel) == ("theirs", "ours")


def test_a_patch_whose_target_has_gone_fails_and_names_it():
    with pytest.raises(RunFailure, match="math has no renamed_since, which Primus patches"):
        replace("math", "renamed_since", 1)
    assert not hasattr(math, "renamed_since")


def test_temporary_patches_are_undone_even_after_an_error():
    library = SimpleNamespace(first=1, second=2)
    with pytest.raises(KeyError), replaced(library, first=None, second=None):
        assert vars(library) == {"first": None, "second": None}
        raise KeyError
    with pytest.raises(RunFailure), replaced(library, first=None, missing=None):
        pass
    assert vars(library) == {"first": 1, "second": 2}
