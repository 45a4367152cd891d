"""The pass, the losses and the step that every stock method shares."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from bench.stock.attention import attend
from engine.methods.retention import LossSettings, retention_terms
from engine.methods.schedule import FAST_PATCHES, Schedule
from engine.settings import Settings

Masks = Callable[[int, int], Tensor]  # (block, tokens) to dropout's mask


def block_forward(
    block: Any,
    x: Tensor,
    prefix: Tensor | None,
    adapter: Any,
    dropout: Tensor | bool,
    prompts: Tensor | None,
    kept: int,
) -> Tensor:
    if prompts is not None:
        x = torch.cat([x[:, :kept], prompts.expand(x.shape[0], -1, -1)], dim=1)
    if prefix is None and adapter is None:
        return block(x)
    attention = block.attn
    x = x + block.ls1(attention.proj(attend(attention.qkv(block.norm1(x)), prefix, attention.num_heads)))
    out = x + block.ls2(block.mlp(block.norm2(x)))
    if adapter is not None:
        hidden = F.relu(adapter[0](x))
        hidden = F.dropout(hidden, 0.1, dropout) if isinstance(dropout, bool) else hidden * dropout / 0.9
        out = out + 0.1 * adapter[1](hidden)
    return out


def opg(differences: Sequence[Tensor], terms: Mapping[str, float]) -> Tensor:
    """Summed over the batch."""
    stack = torch.stack(list(differences)).float()  # [block, image, token, width]
    axes = {"opg-block": 0, "opg-patch": 2, "opg-dim": 3}
    total = stack.new_zeros(())
    for term, weight in terms.items():
        if term in axes:
            total = total + weight * stack.sum(axes[term]).square().sum()
        elif term == "opg-point":
            total = total + weight * stack.square().sum()
    return total


def cos(x: Tensor, rows: Tensor) -> Tensor:
    return F.linear(F.normalize(x), F.normalize(rows))


def kl(new: Tensor, old: Tensor) -> Tensor:
    return (old.softmax(1) * (old.log_softmax(1) - new.log_softmax(1))).sum(1).mean()


def sinusoids(places: Sequence[int], width: int) -> Tensor:
    waves = math.sin, math.cos
    return torch.tensor(
        [[wave(p / 10000 ** (i / width)) for i in range(0, width, 2) for wave in waves] for p in places]
    )


class Stock(nn.Module):
    """The backbone, and a step on the given task. `state` is the engine's `method.state_dict()` as that task begins."""

    default_terms: tuple[str, ...] = ()

    def __init__(
        self, vit: Any, settings: Settings, state: Mapping[str, Tensor], task: int, dtype: torch.dtype, tuned: bool
    ) -> None:
        super().__init__()
        self.vit, self.settings, self.task, self.dtype, self.tuned = copy.deepcopy(vit), settings, task, dtype, tuned
        self.state = {name: tensor.detach().cpu().clone() for name, tensor in state.items()}
        self.trained: dict[str, nn.Parameter] = {}  # by the engine's names
        self.adapters: nn.ModuleList | None = None
        self.masks: Masks | None = None  # replaces F.dropout, to compare a first task exactly
        self.patches: Tensor | None = None  # [batch, count]: the only ones that a step sees, to compare with --fast
        self.shares_trunk = False  # whether the blocks that the two passes have in common run once
        terms, self.weights = retention_terms(settings, self.default_terms), settings.group("loss", LossSettings)
        self.terms = {term: getattr(self.weights, term.replace("-", "_")) for term in terms}
        self.pooled = any(term not in ("ipg", "opg-logit") for term in terms)
        self.block, self.embed = self.compiled(block_forward), self.compiled(self._embed)
        self.build()
        for layer in self.modules() if tuned else ():  # autocast would otherwise round them again on every pass
            if isinstance(layer, nn.Linear | nn.Conv2d) and not layer.weight.requires_grad:
                layer.to(dtype)

    def build(self) -> None:
        """Takes what the method needs from `state`."""

    def compiled(self, function: Any) -> Any:
        if self.tuned:
            torch._dynamo.config.recompile_limit = 256
        return torch.compile(function, fullgraph=True, dynamic=False) if self.tuned else function

    def parameter(self, name: str) -> nn.Parameter:
        self.trained[name] = nn.Parameter(self.state[name])
        return self.trained[name]

    def loaded(self, module: nn.Module, prefix: str, trains: bool = True) -> Any:
        module.load_state_dict({name: self.state[prefix + name] for name in module.state_dict()})
        if trains:
            self.trained |= {prefix + name: parameter for name, parameter in module.named_parameters()}
        return module.requires_grad_(trains)

    def load_adapters(self, prefix: str, trains: bool) -> None:
        width = self.vit.embed_dim
        self.adapters = nn.ModuleList(
            nn.ModuleList(
                self.loaded(nn.Linear(*shape), f"{prefix}{name}.{n}.", trains)
                for name, shape in (("down", (width, 64)), ("up", (64, width)))
            )
            for n in range(len(self.vit.blocks))
        )

    def load_encoder(self, prefix: str, depth: int) -> nn.ModuleList:
        width = self.vit.embed_dim
        blocks = [self.loaded(Block(width, 2, mlp_ratio=1, qkv_bias=True), f"{prefix}{i}.") for i in range(depth)]
        for block in blocks:
            block.attn.fused_attn = False  # faster than SDPA for heads this wide
        return nn.ModuleList(blocks)

    def autocast(self) -> torch.autocast:
        device = self.vit.pos_embed.device.type
        return torch.autocast(device, self.dtype, enabled=self.dtype != torch.float32, cache_enabled=False)

    def _embed(self, images: Tensor, whole: bool = False) -> Tensor:
        x, leading = self.vit._pos_embed(self.vit.patch_embed(images)), self.vit.num_prefix_tokens
        if whole or self.patches is None:
            return x
        return torch.cat([x[:, :leading], x[:, leading:].take_along_dim(self.patches[..., None], dim=1)], dim=1)

    def trunk(self, images: Tensor, depth: int, whole: bool = False) -> Tensor:
        """The input of block `depth`, with no prompt below it."""
        with self.autocast():
            x = self.embed(images, whole)
            for n, block in enumerate(self.vit.blocks[:depth]):
                x = self.block(block, x, None, self.adapters[n] if self.adapters else None, False, None, x.shape[1])
        return x

    def forward(
        self,
        images: Tensor,
        prefixes: Mapping[int, Tensor] | None = None,
        prompts: Tensor | None = None,
        dropout: bool = False,
        keep_from: int | None = None,
        start: int = 0,
    ) -> tuple[Tensor, list[Tensor]]:
        """The feature, and the whole outputs of the blocks from `keep_from` on. With `start`, `images` is a `trunk`."""
        outputs = []
        with self.autocast():
            x = images if start else self.embed(images)
            tokens, rows = x.shape[1], {} if prompts is None else dict(enumerate(prompts.unbind()))
            for n, block in enumerate(self.vit.blocks[start:], start):
                mask = self.masks(n, x.shape[1]) if dropout and self.masks else dropout
                adapter = self.adapters[n] if self.adapters else None
                x = self.block(block, x, (prefixes or {}).get(n), adapter, mask, rows.get(n), tokens)
                if keep_from is not None and n >= keep_from:
                    outputs.append(x)
        return self.vit.norm(x[:, 0]), outputs

    def retention(self, change: Tensor, new: list[Tensor], old: list[Tensor], logits: Sequence[Tensor]) -> Tensor:
        loss = self.terms.get("ipg", 0) * change.square().mean()
        if self.pooled:
            pooled = opg([a - b for a, b in zip(new, old, strict=True)], self.terms)
            pooled = pooled if self.patches is None else pooled / FAST_PATCHES
            loss = loss + pooled / (new[0].shape[0] * len(new) * self.weights.opg_divisor)
        if "opg-logit" in self.terms:
            loss = loss + self.terms["opg-logit"] * kl(logits[0] / 2, logits[1].detach() / 2)
        return loss

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        raise NotImplementedError

    def after_update(self) -> None:
        """Feedback, if the method has any."""

    def prepare(self, schedule: Schedule, device: torch.device) -> None:
        self.to(device)
        parameters, fused = list(self.trained.values()), self.tuned or None
        self.optimizer: torch.optim.Optimizer
        if schedule.optimizer == "sgd":
            self.optimizer = torch.optim.SGD(
                parameters, schedule.lr, 0.9, weight_decay=schedule.weight_decay, fused=fused
            )
        else:
            graphed = self.tuned and device.type == "cuda"
            self.optimizer = torch.optim.Adam(
                parameters, schedule.lr, weight_decay=schedule.weight_decay, fused=fused, capturable=graphed
            )
        self.scaler = torch.amp.GradScaler(device.type, schedule.loss_scale, enabled=self.dtype == torch.float16)

    def step(self, images: Tensor, labels: Tensor) -> Tensor:
        self.optimizer.zero_grad()
        loss = self.loss(images, labels)
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        with torch.no_grad():
            self.after_update()
        return loss.detach()
