"""What the tests and the benchmarks share."""

import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def real_data() -> Path:
    if "NACRE_TEST_DATA" not in os.environ:
        pytest.skip("NACRE_TEST_DATA is not set")
    return Path(os.environ["NACRE_TEST_DATA"])
