import pytest
import torch

from nacre_kernels.opg import Pooling, backward_op, forward_op, opg_loss, reference
from tests.numerics import DTYPES, assert_close, exact, random

pytestmark = pytest.mark.kernels

EVERY_TERM = Pooling(0.5, 2.0, 0.25, 3.0)


def stack_and_sum(drifts, weights):
    stack = torch.stack(drifts, dim=1)  # [batch, block, token, width]
    pooled = (stack.sum(1), stack.sum(3), stack.sum(2), stack)
    return sum(weight * part.square().flatten(1).sum(1) for weight, part in zip(weights, pooled, strict=True))


def check(dtype, blocks, shape, weights):
    drifts = [random(*shape, dtype=dtype, grad=True) for _ in range(blocks)]
    exacts = [exact(drift) for drift in drifts]
    loss, expected = opg_loss(drifts, weights), stack_and_sum(exacts, weights)
    assert_close(loss, expected, torch.float32)
    assert_close(reference(drifts, weights), expected, torch.float32)
    grad = random(shape[0])
    loss.backward(grad)
    expected.backward(grad.double())
    for drift, wanted in zip(drifts, exacts, strict=True):
        assert_close(drift.grad, wanted.grad, dtype)


@pytest.mark.parametrize("term", Pooling._fields)
def test_each_term_alone(term):
    check(torch.float32, 3, (2, 7, 48), Pooling(**{term: 1.5}))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("blocks", "shape"), [(1, (1, 1, 32)), (12, (1, 5, 768)), (2, (3, 11, 192))])
def test_every_term_together(dtype, blocks, shape):
    check(dtype, blocks, shape, EVERY_TERM)


@pytest.mark.parametrize("weights", [Pooling(1.0, 1.0), EVERY_TERM])
def test_opcheck(weights):
    drifts = [random(2, 3, 32, grad=True) for _ in range(2)]
    torch.library.opcheck(forward_op, (drifts, list(weights)))
    drifts = [drift.detach() for drift in drifts]
    _, *sums = forward_op(drifts, list(weights))
    torch.library.opcheck(backward_op, (random(2), drifts, *sums, list(weights), torch.float32))
