"""Small runs of each op, forward and backward, on its kernels and on its reference in fp64.

On a GPU they have ViT-B's shapes, and so compile the tiles that real runs use.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nacre_kernels import crop
from nacre_kernels.add_norm import add_in_block, end_block, start_stream
from nacre_kernels.dispatch import options
from nacre_kernels.language import INTERPRETED, tl, triton
from nacre_kernels.measure import TOLERANCE, error, seconds
from nacre_kernels.mlp import MlpWeights, mlp
from nacre_kernels.opg import Drift, Pooling, opg_loss
from nacre_kernels.pair import Pair
from nacre_kernels.prefix_attention import prefix_attention

TILED = ("prefix_attention", "mlp")  # their speed hangs on tiles that were chosen on Hopper
TOKENS, WIDTH, HEAD = (5, 32, 16) if INTERPRETED else (197, 768, 64)
BATCH, TIMED_BATCH = (2, 2) if INTERPRETED else (3, 32)
LEEWAY = 4  # over the tests' tolerance: a wrong kernel is far further off, and a sound one must never be refused
EPS = 1e-6

type Draw = Callable[..., Tensor]


class Probe(NamedTuple):
    """`run(fused, *inputs, *constants)` gives tensors whose gradients reach `inputs`, and others that have none."""

    run: Callable[..., Sequence[Tensor | None]]
    inputs: Sequence[Tensor]
    constants: Sequence[Tensor] = ()

    def prepared(self, fused: bool, exact: bool = False) -> Callable[[], list[Tensor]]:
        """A call that gives the results, then the gradients."""
        inputs, constants = ([x.double() if exact else x for x in part] for part in (self.inputs, self.constants))
        pattern = functools.cache(_pattern)  # made by the first call, as a CUDA graph cannot

        def call() -> list[Tensor]:
            leaves = [x.detach().requires_grad_() for x in inputs]
            outputs = [y for y in self.run(fused, *leaves, *constants) if y is not None]
            roots = [y for y in outputs if y.requires_grad]
            weights = [pattern(y.shape, y.dtype, y.device) for y in roots]
            return [y.detach() for y in outputs] + list(torch.autograd.grad(roots, leaves, weights) if leaves else ())

        return call


def _pattern(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Values that every format holds exactly."""
    return (torch.randint(1, 32, shape, generator=torch.Generator().manual_seed(1)) / 16 - 17 / 32).to(device, dtype)


def _attention(draw: Draw, batch: int) -> Iterator[Probe]:
    def paired(fused: bool, qkv: Tensor, prefix: Tensor, *old: Tensor) -> Pair:
        return prefix_attention(Pair(qkv, *old[:1]), Pair(prefix, *old[1:]), WIDTH // HEAD, None, fused)

    def at_the_fork(fused: bool, prefix: Tensor, qkv: Tensor, old: Tensor) -> Pair:
        return prefix_attention(Pair(qkv), Pair(prefix, old), WIDTH // HEAD, 1, fused)

    def wide_heads(fused: bool, qkv: Tensor) -> Pair:
        return prefix_attention(Pair(qkv), None, 2, None, fused)

    qkv, prefix = (batch, TOKENS, 3 * WIDTH), (1, 4, 2 * WIDTH)
    yield Probe(paired, [draw(*qkv), draw(*prefix)], [draw(*qkv), draw(*prefix)])
    yield Probe(at_the_fork, [draw(*prefix)], [draw(*qkv), draw(*prefix)])
    yield Probe(wide_heads, [draw(1, TOKENS, 3 * 2 * 80)])


def _mlp(draw: Draw, batch: int) -> Iterator[Probe]:
    def paired(fused: bool, x: Tensor, old: Tensor, *weights: Tensor) -> Pair:
        return mlp(Pair(x, old), MlpWeights(*weights), None, fused)

    def adapted(fused: bool, x: Tensor, moments: Tensor, up: Tensor, bias: Tensor, *down: Tensor) -> Sequence[Tensor]:
        if fused:
            return mlp(Pair(x), MlpWeights(up, bias, down[0], down[1], up[-64:].float().sum(1)), Pair(moments))[:1]
        adapter = ((x * moments[..., 1:] + moments[..., :1]) @ up[-64:].T + bias[-64:]).relu() @ down[0][-64:]
        return [mlp(Pair(x), MlpWeights(up[:-64], bias[:-64], down[0][:-64], down[1]), None, False).new + adapter]

    def weights(hidden: int) -> list[Tensor]:
        return [draw(hidden, WIDTH) / WIDTH**0.5, draw(hidden), draw(hidden, WIDTH) / hidden**0.5, draw(WIDTH)]

    for tokens in (TOKENS, 1):  # large and small tiles
        yield Probe(paired, [draw(batch, tokens, WIDTH)], [draw(batch, tokens, WIDTH), *weights(4 * WIDTH)])
    yield Probe(adapted, [], [draw(batch, TOKENS, WIDTH), draw(batch, TOKENS, 2).float(), *weights(4 * WIDTH + 64)])


def _add_norm(draw: Draw, batch: int) -> Iterator[Probe]:
    def plain(fused: bool, values: Tensor, first: Tensor, second: Tensor) -> Sequence[Tensor]:
        middle = add_in_block(start_stream(values, None, EPS, first.dtype, fused), Pair(first), EPS)
        stream, _ = end_block(middle, Pair(second), None, EPS)
        return [middle.normed.new, stream.normed.new, stream.values().new]

    def paired(fused: bool, *tensors: Tensor) -> Sequence[Tensor | None]:
        values, branch, prompts, pooled, old_branch, old_prompts = tensors
        added, rows = Pair(branch, old_branch), Pair(prompts, old_prompts)
        middle = add_in_block(start_stream(values, rows, EPS, branch.dtype, fused), added, EPS)
        stream, sums = end_block(middle, added, rows, EPS, True, pooled)
        return [*middle.normed, *stream.normed, *stream.values(), *sums]

    shape, prompts = (batch, TOKENS, WIDTH), (1, 2, WIDTH)
    yield Probe(plain, [draw(*shape).float(), draw(*shape), draw(*shape)])
    inputs = [draw(*shape).float(), draw(*shape), draw(*prompts).float(), draw(*shape)]
    yield Probe(paired, inputs, [draw(*shape), draw(*prompts).float()])


def _opg(draw: Draw, batch: int) -> Iterator[Probe]:
    def run(patch: float, point: float, fused: bool, *parts: Tensor) -> Sequence[Tensor]:
        return [opg_loss(Drift(parts), Pooling(0.5, 0.0, patch, point), fused)]

    yield Probe(functools.partial(run, 0.0, 0.0), [draw(batch, TOKENS, WIDTH)])
    yield Probe(functools.partial(run, 0.25, 2.0), [draw(batch, TOKENS, WIDTH) for _ in range(2)])


def _crop(draw: Draw, batch: int) -> Iterator[Probe]:
    size, like = 8 if INTERPRETED else 224, draw(1)
    pixels = torch.randint(48, 208, (300 * 400 * 3,), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    large = (20, 30) if INTERPRETED else (290, 380)
    crops = torch.tensor([[0, 400, 3, 7, *large, size, size, 0, 0, 1], [30, 40, 1, 2, 6, 9, size, size + 4, 0, 2, 0]])

    def run(bicubic: bool, fused: bool) -> Sequence[Tensor]:
        rest = [0.1, 0.0, -0.1], [0.5, 1.0, 0.8], size, bicubic, like.dtype
        if fused:
            return [crop.launch(pixels.to(like.device), crops.to(like.device), *rest)]
        return [crop.reference(pixels, crops, *rest)]

    yield from (Probe(functools.partial(run, bicubic), []) for bicubic in (False, True))


PROBES = {"prefix_attention": _attention, "add_norm": _add_norm, "mlp": _mlp, "opg": _opg, "crop": _crop}


def _probes(op: str, device: torch.device, dtype: torch.dtype, batch: int) -> Iterator[Probe]:
    generator = torch.Generator().manual_seed(0)
    return PROBES[op](lambda *shape: torch.randn(shape, generator=generator).to(device, dtype), batch)


@torch.inference_mode(False)
@torch.enable_grad()
def fault(op: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """What is wrong with the op's results on this device, if anything."""
    limit = LEEWAY * max(TOLERANCE[dtype], TOLERANCE[torch.float16] if op == "crop" else 0)  # it rounds to bytes
    with torch.autocast(device.type, enabled=False):
        for probe in _probes(op, device, dtype, BATCH):
            for actual, expected in zip(probe.prepared(True)(), probe.prepared(False, exact=True)(), strict=True):
                if not (found := error(actual, expected)) < limit:
                    return f"wrong results here, with a relative error of {found:.2g}"
    return None


@torch.inference_mode(False)
@torch.enable_grad()
def slowness(op: str, device: torch.device, dtype: torch.dtype) -> float:
    """The time of the op's first probe on its kernels, over that on the library's ops."""
    probe = next(_probes(op, device, dtype, TIMED_BATCH))
    return seconds(probe.prepared(True), device) / seconds(probe.prepared(False), device)


@triton.jit
def _one(out):
    tl.store(out, 1.0)


def launch_anything(device: torch.device) -> None:
    """Raises if Triton cannot build or launch even this."""
    _one[(1,)](torch.empty(1, device=device), **options(1))
