import pytest
import torch
import torch.nn.functional as F

from nacre_kernels.add_norm import start_stream
from nacre_kernels.language import triton
from nacre_kernels.low_rank import LowRank
from nacre_kernels.mlp import MlpWeights, backward_op, forward_op, mlp, reference
from nacre_kernels.pair import Pair
from tests.numerics import DEVICE, DTYPES, assert_close, exact, random

pytestmark = pytest.mark.kernels


@pytest.fixture(autouse=True, params=["as this GPU does", "by pointers"])
def loads(request, monkeypatch):
    """Later GPUs can run the kernels that are meant for those before Hopper, given memory for the descriptors."""
    if request.param == "by pointers":
        monkeypatch.setattr("nacre_kernels.mlp.architecture", lambda: 80)
        triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device=DEVICE))
    with torch.autograd.set_multithreading_enabled(False):  # the allocator is this thread's alone
        yield


def make(width, hidden, dtype):
    up, down = random(hidden, width, dtype=dtype) * 2 / width**0.5, random(hidden, width, dtype=dtype) / hidden**0.5
    return MlpWeights(up, random(hidden, dtype=dtype), down, random(width, dtype=dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "hidden"),
    [
        ((1, 1, 32), 128),
        ((2, 37, 48), 200),
        ((3, 101, 192), 256),
        ((3, 173, 32), 136),
        pytest.param((70, 197, 64), 1024, marks=pytest.mark.gpu),
    ],
)
def test_matches_the_reference(dtype, shape, hidden):
    weights = make(shape[2], hidden, dtype)
    x = Pair(random(*shape, dtype=dtype, grad=True), random(*shape, dtype=dtype))
    exact_weights, exact_x = MlpWeights(*map(exact, weights)), exact(x.new)
    actual, expected = mlp(x, weights), reference(exact_x, exact_weights)
    assert_close(actual.new, expected, dtype)
    assert_close(actual.old, reference(exact(x.old), exact_weights), dtype)
    grad = random(*shape, dtype=dtype)
    actual.new.backward(grad)
    expected.backward(grad.double())
    assert_close(x.new.grad, exact_x.grad, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_low_rank_changes_get_the_gradients_of_their_whole_weights(dtype):
    weights, x, grad = make(48, 200, dtype), *(random(2, 37, 48, dtype=dtype) for _ in range(2))
    changes = tuple(LowRank(random(4, a, grad=True), random(b, 4, grad=True)) for a, b in ((48, 200), (200, 48)))
    mlp(Pair(x), weights, changes=changes).new.backward(grad)
    up, up_bias, down, down_bias = (tensor.double().requires_grad_() for tensor in weights[:4])
    (F.gelu(x.double() @ up.T + up_bias) @ down + down_bias).backward(grad.double())
    for change, whole in zip(changes, (up.grad, down.grad.T), strict=True):
        assert_close(change.down.grad, change.up.double().T @ whole, dtype)
        assert_close(change.up.grad, whole @ change.down.double().T, dtype)


def test_gelu_is_accurate_over_the_whole_range():
    values = torch.cat([torch.linspace(-9, 9, 2044), torch.tensor([-6e4, -300, 300, 6e4])])
    x = values.to(DEVICE, torch.float16).view(1, 64, 32)
    hidden, slope = forward_op([x], torch.eye(32).to(x), torch.zeros(32).to(x), [], None, True)
    exact_x = x.double().requires_grad_()
    expected = F.gelu(exact_x)
    expected.sum().backward()
    torch.testing.assert_close(hidden.double(), expected, rtol=1e-3, atol=1e-4)  # the usual tanh form is off by 5e-4
    torch.testing.assert_close(slope.double(), exact_x.grad, rtol=1e-3, atol=3e-4)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("tokens", "hidden"), [(9, 128), (70, 384), (300, 256), pytest.param(14_000, 1024, marks=pytest.mark.gpu)]
)
def test_an_adapter_rides_along(dtype, tokens, hidden):
    weights, stream = make(32, hidden + 64, dtype), random(2, tokens, 32) * 3 + 1
    state = start_stream(stream, None, 1e-6, dtype)
    actual = mlp(state.normed, weights._replace(adapter_sums=weights.up[hidden:].float().sum(1)), state.moments)
    up, up_bias, down, down_bias, _ = map(exact, weights)
    plain = F.gelu(F.linear(F.layer_norm(stream.double(), [32], eps=1e-6), up[:hidden], up_bias[:hidden]))
    adapter = F.relu(F.linear(stream.double(), up[hidden:], up_bias[hidden:]))
    assert_close(actual.new, torch.cat([plain, adapter], -1) @ down + down_bias, dtype)


def test_opcheck():
    weights, x = make(32, 64, torch.float32), random(2, 5, 32)
    torch.library.opcheck(forward_op, ([x, -x], weights.up, weights.up_bias, [], None, True))
    torch.library.opcheck(backward_op, (x, weights.down, random(2, 5, 64)))
