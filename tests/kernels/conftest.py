import pytest
import torch


@pytest.fixture(autouse=True)
def seeded_and_poisoned():
    """In deterministic mode PyTorch fills new tensors with NaN, which exposes any output that a kernel misses."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
