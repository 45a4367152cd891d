import pytest
import torch

from nacre_kernels.add_norm import add_norm, backward_op, forward_op, reference
from nacre_kernels.pair import Pair
from tests.numerics import DTYPES, assert_close, exact, random

pytestmark = pytest.mark.kernels


def make(halves, *shape, dtype=torch.float32):
    if not halves:
        return None
    return Pair(random(*shape, dtype=dtype, grad=True), random(*shape, dtype=dtype) if halves == 2 else None)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("halves", "width"),
    [((1, 1, 0), 768), ((1, 0, 0), 32), ((1, 2, 0), 192), ((2, 2, 2), 48), ((1, 0, 2), 48), ((1, 1, 1), 1024)],
)
def test_matches_the_reference(dtype, halves, width):
    inputs = make(halves[0], 2, 7, width), make(halves[1], 2, 7, width, dtype=dtype), make(halves[2], 1, 3, width)
    exacts = [pair and Pair(exact(pair.new), exact(pair.old)) for pair in inputs]
    drift = halves[1] == 2
    actual = add_norm(inputs[0], inputs[1], 1e-6, dtype, inputs[2], drift)
    expected = reference(*exacts, 1e-6, torch.float64, drift)
    assert_close(actual.stream.rows(), expected.stream.rows(), torch.float32)
    assert_close(actual.normed.rows(), expected.normed.rows(), dtype)

    outputs = [[result.stream.new, result.normed.new, *[result.drift] * drift] for result in (actual, expected)]
    assert_close(outputs[0][-1], outputs[1][-1], dtype)
    grads = [random(*output.shape, dtype=output.dtype) for output in outputs[0]]
    torch.autograd.backward(outputs[0], grads)
    torch.autograd.backward(outputs[1], [grad.double() for grad in grads])
    for pair, wanted in zip(inputs, exacts, strict=True):
        if pair is not None:
            assert_close(pair.new.grad, wanted.new.grad, dtype)


@pytest.mark.parametrize("halves", [(1, 1), (1, 2), (2, 2)])
def test_a_deferred_sum_changes_no_bit(halves):
    stream = make(halves[0], 2, 7, 48)
    first, second = (make(halves[1], 2, 7, 48, dtype=torch.float16) for _ in range(2))
    results = []
    for defer in (False, True):
        middle = add_norm(stream, first, 1e-6, torch.float16, defer=defer)
        end = add_norm(middle.stream, second, 1e-6, torch.float16, pending=middle.pending)
        loss = sum(pair.new.float().sin().sum() for pair in (middle.normed, end.normed, end.stream))
        grads = torch.autograd.grad(loss, [pair.new for pair in (stream, first, second)])
        results.append([middle.normed.rows(), end.stream.rows(), end.normed.rows(), *grads])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_opcheck():
    stream, branch = random(4, 5, 32), random(4, 5, 32)
    torch.library.opcheck(
        forward_op, (stream, None, branch, random(2, 2, 32), 2, 2, 1e-6, torch.float32, False, True, True)
    )
    torch.library.opcheck(backward_op, (stream, branch, None, random(4, 5, 32), random(20, 2), 2, True))
