"""The frozen ViT. A method embeds images, enters the blocks, runs a range of them and reads the feature."""

import copy
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.backbone.adapter import Adapters, AdapterWeights
from engine.backbone.block import BlockWeights, run_block
from engine.backbone.changes import BlockChanges, Changes
from engine.backbone.load import Pretrained
from engine.backbone.patches import Pixels, SomePatches, whole
from engine.runtime.device import Runtime
from nacre_kernels.add_norm import Stream, start_stream
from nacre_kernels.mlp import ALIGNMENT
from nacre_kernels.opg import Drift, Pooling
from nacre_kernels.pair import Pair, needs_grad


class State(NamedTuple):
    """The input of block `depth`."""

    stored: Stream
    depth: int = 0
    drift: Drift = Drift()  # if asked for

    @property
    def stream(self) -> Pair:
        """[batch, tokens, width], fp32"""
        return self.stored.values()


def _embed(pixels: Pixels, weight: Tensor, leading: Tensor, positions: Tensor, patch: int, spare: int) -> Tensor:
    images = whole(pixels)
    patches = images.unflatten(3, (-1, patch)).unflatten(2, (-1, patch)).permute(0, 2, 4, 1, 3, 5)
    if isinstance(pixels, SomePatches):
        chosen, across = pixels.chosen(positions.shape[1]), patches.shape[2]
        image = torch.arange(images.shape[0], device=images.device)[:, None]
        patches, positions = patches[image, chosen // across, chosen % across].flatten(2), positions[0, chosen]
    else:
        patches = patches.flatten(3).flatten(1, 2)
    tokens = F.linear(patches.to(weight.dtype), weight) + positions
    room = tokens.new_zeros(images.shape[0], spare, tokens.shape[2])
    return torch.cat([leading.expand(images.shape[0], -1, -1), tokens, room], dim=1)


class FrozenViT:
    def __init__(self, pretrained: Pretrained, runtime: Runtime) -> None:
        model, device = pretrained.model, runtime.device
        self.runtime, self.name, self.pretrained = runtime, pretrained.name, pretrained
        self.width: int = model.embed_dim
        self.image_size: int = model.patch_embed.img_size[0]
        self.patch: int = model.patch_embed.patch_size[0]
        self.mean, self.std = (list(model.pretrained_cfg[key]) for key in ("mean", "std"))
        self.blocks = [BlockWeights.fold(block, device, runtime.dtype, runtime.kernels) for block in model.blocks]
        self.depth = len(self.blocks)

        # What timm adds to a blank image is the class and register tokens, the patch bias and the positions.
        blank = model.pos_embed.new_zeros(1, 3, self.image_size, self.image_size)
        blank = model._pos_embed(model.patch_embed(blank)).to(device)
        self.leading, self.positions = (t.clone() for t in blank.tensor_split([model.num_prefix_tokens], dim=1))
        position = model.pos_embed.detach()[:, :1].to(device)
        self.class_position = torch.zeros_like(position) if model.no_embed_class else position
        self.patch_weight = model.patch_embed.proj.weight.detach().flatten(1).to(device, runtime.dtype)
        self.norm = tuple(t.detach().to(device) for t in (model.norm.weight, model.norm.bias))
        self.eps: float = model.norm.eps

        self.adapters: list[AdapterWeights] | None = None
        self.merged: list[BlockWeights] | None = None
        self.changes: list[BlockChanges] | None = None
        self._embed, self._block = runtime.compile(_embed), runtime.compile(run_block)

    def adapted(self, adapters: Adapters, frozen: bool, merge: bool = True) -> "FrozenViT":
        """This ViT with adapters in every block. Frozen ones are read now.

        With `merge` they also join the MLP kernel, which is faster but takes a copy of every MLP's weights.
        """
        vit = copy.copy(self)
        vit.adapters = adapters.weights()
        if frozen:
            vit.adapters = [AdapterWeights(*(t.detach().to(self.runtime.dtype) for t in a)) for a in vit.adapters]
            kernels = self.runtime.kernels
            if merge and kernels.mlp and kernels.add_norm and len(self.blocks[0].mlp.up) % ALIGNMENT == 0:
                pairs = zip(self.blocks, vit.adapters, strict=True)
                vit.merged = [block._replace(mlp=adapter.merged_into(block.mlp)) for block, adapter in pairs]
        return vit

    def changed(self, changes: Changes, frozen: bool) -> "FrozenViT":
        """This ViT with low-rank changes. Frozen ones are merged into a copy of the weights, and then cost nothing."""
        vit = copy.copy(self)
        if frozen:
            vit.blocks = list(map(BlockWeights.changed, self.blocks, changes.by_block()))
        else:
            vit.changes = changes.by_block()
        return vit

    def embed(self, images: Pixels, spare: int = 0) -> Tensor:
        """[batch, 3, size, size] to the fp32 stream: the class token first, `spare` tokens for prompts last."""
        return self._embed(images, self.patch_weight, self.leading, self.positions, self.patch, spare)

    def enter(self, stream: Tensor, prompts: Pair | None = None, depth: int = 0) -> State:
        """Starts at block `depth`. `prompts` [1, count, width] fill every image's spare tokens."""
        runtime = self.runtime
        return State(start_stream(stream, prompts, self.blocks[0].eps, runtime.dtype, runtime.kernels.add_norm), depth)

    def run(
        self,
        state: State,
        stop: int | None = None,
        *,
        prefixes: Mapping[int, Pair] | None = None,
        prompts: Sequence[Pair] = (),
        keys: Tensor | None = None,
        pooling: Pooling = Pooling(),
        outputs: int | None = 1,
    ) -> State:
        """Runs the blocks from `state.depth` up to `stop`, by default to the end.

        prefixes  by block: extra keys and values [1 or batch, length, 2 * width]
        prompts   by block: what replaces the spare tokens at its input (`enter` takes block 0's)
        keys      one integer per image, which turns the adapters' dropout on
        pooling   the OPG terms for which to collect h_new - h_old
        outputs   how many leading tokens of the last block are read; None, or any OPG term, computes all
        """
        stream, start, drift = state
        stop, opg = self.depth if stop is None else stop, any(pooling)
        for n in range(start, stop):
            prefix = prefixes.get(n) if prefixes else None
            weights, adapter = self._weights(n, needs_grad(stream.normed.new, None if prefix is None else prefix.new))
            stream, sums = self._block(
                stream,
                weights,
                prefix=prefix,
                adapter=adapter,
                keys=None if keys is None or adapter is None else keys * self.depth + n,  # other masks in each block
                next_prompts=prompts[n + 1] if n + 1 < len(prompts) else None,
                queries=outputs if n == self.depth - 1 and not opg else None,
                drift=opg,
                pooled=drift.carried(pooling),
                changes=self.changes[n] if self.changes else None,
            )
            if sums:  # there are none below the block at which the two passes part
                drift = drift.extended(pooling, *sums)
        return State(stream, stop, drift)

    def _weights(self, block: int, differentiated: bool) -> tuple[BlockWeights, AdapterWeights | None]:
        """A block and the adapter to run beside it. An MLP with its adapter merged in has no backward pass."""
        if self.merged and not differentiated:
            return self.merged[block], None
        return self.blocks[block], self.adapters[block] if self.adapters else None

    def final_norm(self, tokens: Tensor) -> Tensor:
        return F.layer_norm(tokens, (self.width,), self.norm[0], self.norm[1], self.eps)

    def feature(self, state: State) -> Pair:
        """The class token after the final LayerNorm: [batch, width], fp32."""
        return state.stored.first(1).values().map(lambda half: self.final_norm(half[:, 0]))

    def __call__(self, images: Tensor) -> Tensor:
        return self.feature(self.run(self.enter(self.embed(images)))).new
