import functools

import pytest
import torch

from nacre_kernels.linear import SMALL, dense
from tests.numerics import assert_close, exact


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("tokens", [1, SMALL // 64, SMALL // 64 + 1])
def test_it_is_a_linear_layer_and_a_large_one_reaches_onednn(threads, tokens, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    x, weight, bias = torch.randn(1, tokens, 64, requires_grad=True), torch.randn(48, 64), torch.randn(48)
    with torch.profiler.profile() as profile:
        actual = dense(x, weight, bias)
    assert any("mkldnn" in event.name for event in profile.events()) == (x.numel() > SMALL)
    expected = (leaf := exact(x)) @ weight.double().T + bias
    assert_close(actual, expected, torch.float32)
    grads = [torch.autograd.grad(y.sin().sum(), source)[0] for y, source in [(actual, x), (expected, leaf)]]
    assert_close(*grads, torch.float32)
