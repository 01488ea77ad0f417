import pytest


@pytest.fixture(scope="session")
def torchtitan():
    from primus.backends.torchtitan import patches

    patches.import_torchtitan()
