"""Each kernel against the compiled library ops that it replaces. On a CPU those ops are the engine's path too."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

from bench import stock
from bench.checks import check
from bench.conftest import Measure
from bench.machine import DEVICE, REHEARSAL, dtype_of
from engine.data.preprocess import Preprocess
from nacre_kernels import crop
from nacre_kernels.add_norm import add_in_block, end_block, start_stream
from nacre_kernels.measure import graphed, seconds
from nacre_kernels.mlp import MlpWeights, mlp
from nacre_kernels.opg import Drift, Pooling, opg_loss
from nacre_kernels.pair import Pair
from nacre_kernels.prefix_attention import prefix_attention

pytestmark = [pytest.mark.gpu, pytest.mark.kernels]

Op = Callable[..., Sequence[Tensor]]
WIDTH, HEADS, EPS = 768, 12, 1e-6
STREAM = 48, 202, WIDTH  # PECTP's
whole = functools.partial(torch.compile, fullgraph=True, dynamic=False)
directions = pytest.mark.parametrize("backward", [False, True], ids=["forward", "forward+backward"], scope="module")


def compare(
    row: str, contender: str, measure: Measure, ours: Op, plain: Op, inputs: Sequence[Tensor], backward: bool,
    flops: float = 0, compiled: Op | None = None,
) -> None:  # fmt: skip
    """Inputs in bf16 stand for activations, which eager takes in fp32. Stock is `compiled`, or else `plain` whole."""

    def prepared(op: Op, dtype: torch.dtype) -> Callable[[], Sequence[Tensor]]:
        leaves = [x.to(torch.promote_types(x.dtype, dtype)).detach().requires_grad_(backward) for x in inputs]
        generator = torch.Generator(DEVICE).manual_seed(0)
        grads = [torch.randn(y.shape, device=DEVICE, generator=generator).to(y.dtype) for y in op(*leaves)]

        def call() -> Sequence[Tensor]:
            outputs = op(*leaves)
            results = torch.autograd.grad(outputs, leaves, grads) if backward else ()
            return [*(y.detach() for y in outputs), *results]

        return call

    dtype = dtype_of(contender, torch.bfloat16)
    op = {"nacre": ours, "stock": compiled or whole(plain), "eager": plain}[contender]
    call = prepared(op, dtype)
    check(call(), prepared(plain, torch.float32)(), torch.float16)
    name = f"Kernel: {row}, {'forward + backward' if backward else 'forward'}"
    measure(name, contender, call if contender == "eager" else graphed(call, DEVICE), flops=flops)


def activations(*shape: int) -> Tensor:
    return torch.randn(shape, device=DEVICE).to(dtype_of("nacre", torch.bfloat16))


@directions
@pytest.mark.parametrize(
    "shape",
    [pytest.param((32, 197, 4), marks=pytest.mark.headline), (256, 197, 4), (20, 257, 20)],
    ids=str,
    scope="module",
)
def test_prefix_attention(shape: tuple[int, int, int], backward: bool, contender: str, measure: Measure) -> None:
    batch, tokens, length = shape
    qkv = activations(*((1, 5) if REHEARSAL else (batch, tokens)), 3 * WIDTH)
    with stock.best_backend((*qkv.shape[:2], WIDTH), HEADS, qkv.dtype, DEVICE, backward):
        compare(
            f"prefix attention, batch {batch}, {tokens} + {length} keys", contender, measure,
            lambda qkv, prefix: [prefix_attention(Pair(qkv), Pair(prefix), HEADS).new],
            lambda qkv, prefix: [stock.attend(qkv, prefix, HEADS)],
            [qkv, torch.randn(1, length, 2 * WIDTH, device=DEVICE)],
            backward, flops=(14 if backward else 4) * batch * tokens * (tokens + length) * WIDTH,
        )  # fmt: skip


@directions
def test_mlp(backward: bool, contender: str, measure: Measure) -> None:
    hidden = 4 * WIDTH
    weights = MlpWeights(
        *(activations(*shape) / 32 for shape in [(hidden, WIDTH), (hidden,), (hidden, WIDTH), (WIDTH,)])
    )
    tensors = [weights.up, weights.up_bias, weights.down.T.contiguous(), weights.down_bias]
    by_dtype = {torch.bfloat16: tensors, torch.float32: [tensor.float() for tensor in tensors]}

    def plain(x: Tensor) -> list[Tensor]:
        up, up_bias, down, down_bias = by_dtype[x.dtype]
        return [F.linear(F.gelu(F.linear(x, up, up_bias)), down, down_bias)]

    compare(
        "MLP, batch 48", contender, measure, lambda x: [mlp(Pair(x), weights).new], plain,
        [activations(*STREAM)], backward, flops=(8 if backward else 4) * 48 * 202 * WIDTH * hidden,
    )  # fmt: skip


def add_and_norm(branch: Tensor, values: Tensor, scale: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
    values = values + branch
    return F.layer_norm(values, [WIDTH], scale, shift, EPS).to(branch.dtype), values


@directions
@pytest.mark.parametrize("opg", [False, True], ids=["alone", "with OPG"], scope="module")
def test_add_norm(opg: bool, backward: bool, contender: str, measure: Measure) -> None:
    """A ViT's residual stream, with each LayerNorm's output standing in for the branch that reads it.

    PECTP's default OPG terms are taken inside these kernels, and so are timed with them, over the two passes.
    """
    affine = torch.ones(WIDTH, device=DEVICE), torch.zeros(WIDTH, device=DEVICE)
    old, weights = activations(*STREAM), Pooling(1.0, 1.0)

    def ours(branch: Tensor, values: Tensor) -> list[Tensor]:
        stream = start_stream(values, None, EPS, branch.dtype)
        added, drift = Pair(branch, old if opg else None), Drift()
        for _ in range(12):
            middle = add_in_block(stream, added, EPS)
            stream, sums = end_block(middle, middle.normed, None, EPS, opg, drift.carried(weights))
            added, drift = stream.normed, drift.extended(weights, *sums) if opg else drift
        return [added.new, opg_loss(drift, weights).sum()] if opg else [added.new]

    def pool(news: list[Tensor], olds: list[Tensor]) -> Tensor:
        return stock.opg([a - b for a, b in zip(news, olds, strict=True)], {"opg-block": 1.0, "opg-dim": 1.0})

    def chain(link: Op, branch: Tensor, values: Tensor) -> tuple[Tensor, list[Tensor]]:
        outputs = []
        for _ in range(12):
            branch, values = link(*link(branch, values, *affine), *affine)
            outputs += [values] * opg
        return branch, outputs

    def plain(link: Op, pool: Callable[..., Tensor], branch: Tensor, values: Tensor) -> list[Tensor]:
        normed, news = chain(link, branch, values)
        if not opg:
            return [normed]
        return [normed, pool(news, chain(link, old.to(branch.dtype), values.detach())[1])]

    compare(
        f"24 {'paired adds and LayerNorms with OPG' if opg else 'adds and LayerNorms'}, batch 48", contender, measure,
        ours, functools.partial(plain, add_and_norm, pool), [activations(*STREAM), activations(*STREAM).float()],
        backward, compiled=functools.partial(plain, whole(add_and_norm), whole(pool)),  # products lie between the links
    )  # fmt: skip


@directions
def test_opg(backward: bool, contender: str, measure: Measure) -> None:
    """The terms that need each block's Δh."""
    compare(
        "OPG loss with patch and point terms, batch 48, 12 blocks", contender, measure,
        lambda *parts: [opg_loss(Drift(parts), Pooling(1.0, 0.0, 1.0, 1.0)).sum()],
        lambda *parts: [stock.opg(parts, {"opg-block": 1.0, "opg-patch": 1.0, "opg-point": 1.0})],
        [activations(*STREAM) for _ in range(12)], backward,
    )  # fmt: skip


@pytest.mark.parametrize("shape", [(32, 32), (375, 500)], ids=str, scope="module")
def test_crop(shape: tuple[int, int], contender: str, measure: Measure) -> None:
    """Stock is the faster of a compiled batched crop and a loop over the boxes, as if the boxes never changed."""
    preprocess, (height, width) = Preprocess(224, 224, [0.5] * 3, [0.5] * 3), shape
    images = torch.randint(256, (48, height, width, 3), dtype=torch.uint8)
    table = preprocess.random_crops(np.full(48, height), np.full(48, width), np.random.default_rng(0), flip=True)
    table[:, 0] = np.arange(48) * images[0].numel()
    crops = torch.from_numpy(table)
    expected = crop.reference(images.flatten(), crops, preprocess.mean, preprocess.std, 224, False, torch.float32)
    images, plan, crops = images.to(DEVICE), crop.Plan.of(crops, 224, False, DEVICE), crops.to(DEVICE)

    def ours() -> Tensor:
        return crop.launch(images.flatten(), crops, preprocess.mean, preprocess.std, 224, False, torch.float16)

    @whole
    def batched() -> Tensor:
        return (crop.resized(images.flatten(), plan, 224, False) / 127.5 - 1).half()

    def loop() -> Tensor:
        resized = []
        for image, (_, _, top, left, tall, wide, *_, flip) in zip(images, table.tolist(), strict=True):
            box = image[top : top + tall, left : left + wide].permute(2, 0, 1)[None].float()
            box = F.interpolate(box, (224, 224), mode="bilinear", antialias=True)
            resized.append(box.flip(3) if flip else box)
        return torch.cat(resized) / 127.5 - 1

    call = ours if contender == "nacre" else loop
    if contender == "stock":
        call = min(batched, loop, key=lambda way: seconds(way, DEVICE))
    check([call()], [expected], torch.float16)
    row = f"Kernel: crop, resize, flip and normalise, batch 48 of {height} × {width}"
    measure(row, contender, call if contender == "eager" else graphed(call, DEVICE), images=48)
