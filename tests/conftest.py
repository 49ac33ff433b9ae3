import pytest
from hypothesis import settings

from hpsearch.launchers.local import LocalLauncher

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def launcher():
    """Shared, so that torch is imported once for all the tests that start ranks."""
    with LocalLauncher() as launcher:
        yield launcher
