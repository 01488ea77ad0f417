import pytest


@pytest.fixture(scope="session")
def torchtitan():
    from primus.backends.torchtitan import cpu

    cpu.import_torchtitan()
