"""How results are compared, and where the kernels run."""

import pytest
import torch

from nacre_kernels.language import INTERPRETED
from nacre_kernels.measure import TOLERANCE, error

DEVICE = "cuda" if torch.cuda.is_available() and not INTERPRETED else "cpu"
DTYPES = [
    pytest.param(torch.float32, id="fp32"),
    pytest.param(torch.float16, id="fp16"),
    pytest.param(torch.bfloat16, id="bf16", marks=pytest.mark.gpu),
]


def assert_close(actual, expected, dtype):
    assert error(actual, expected) < TOLERANCE[dtype]


def random(*shape, dtype=torch.float32, grad=False):
    return torch.randn(*shape).to(DEVICE, dtype).requires_grad_(grad)


def exact(tensor):
    """The same values as a new fp64 leaf."""
    return None if tensor is None else tensor.detach().double().requires_grad_(tensor.requires_grad)
