import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and (INTERPRETED or not torch.cuda.is_available()):
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        elif item.get_closest_marker("kernels") and not (INTERPRETED or torch.cuda.is_available()):
            item.add_marker(pytest.mark.skip(reason="needs a GPU or TRITON_INTERPRET=1"))


@pytest.fixture(scope="session")
def real_data():
    if "NACRE_TEST_DATA" not in os.environ:
        pytest.skip("NACRE_TEST_DATA is not set")
    return Path(os.environ["NACRE_TEST_DATA"])
