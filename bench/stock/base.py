"""Each method written plainly on timm's own modules: two full passes, stacked features, no custom kernel.

In eager fp32 this is the reference that the engine is tested against. With `tuned=True` it is *stock*, the baseline of
every ratio: autocast, SDPA, `torch.compile` on each block and on the losses, a fused optimiser, and the whole step in
one CUDA graph. It takes only its starting values from the engine.
"""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from engine.methods.schedule import Schedule
from engine.settings import Settings

Masks = Callable[[int, int], Tensor]  # (block, tokens) to dropout's mask


def attend(qkv: Tensor, prefix: Tensor | None, heads: int) -> Tensor:
    batch, tokens, _ = qkv.shape
    q, k, v = qkv.view(batch, tokens, 3, heads, -1).permute(2, 0, 3, 1, 4)
    if prefix is not None:
        extra = prefix.to(k.dtype).view(prefix.shape[0], prefix.shape[1], 2, heads, -1).permute(2, 0, 3, 1, 4)
        extra_k, extra_v = extra.expand(-1, batch, -1, -1, -1)
        k, v = torch.cat([extra_k, k], dim=2), torch.cat([extra_v, v], dim=2)
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(batch, tokens, -1)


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
        terms = settings.retention_terms(self.default_terms)
        self.terms = {term: getattr(settings.loss, term.replace("-", "_")) for term in terms}
        self.pooled = any(term not in ("ipg", "opg-logit") for term in terms)
        self.block, self.embed = self.compiled(block_forward), self.compiled(self._embed)
        self.build()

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

    def autocast(self) -> torch.autocast:
        device = self.vit.pos_embed.device.type
        return torch.autocast(device, self.dtype, enabled=self.dtype != torch.float32, cache_enabled=False)

    def _embed(self, images: Tensor) -> Tensor:
        return self.vit._pos_embed(self.vit.patch_embed(images))

    def forward(
        self,
        images: Tensor,
        prefixes: Mapping[int, Tensor] | None = None,
        prompts: Tensor | None = None,
        dropout: bool = False,
        keep_from: int | None = None,
    ) -> tuple[Tensor, list[Tensor]]:
        """The feature, and the whole outputs of the blocks from `keep_from` on."""
        outputs = []
        with self.autocast():
            x = self.embed(images)
            tokens, rows = x.shape[1], None if prompts is None else prompts.unbind()
            for n, block in enumerate(self.vit.blocks):
                mask = self.masks(n, x.shape[1]) if dropout and self.masks else dropout
                adapter = self.adapters[n] if self.adapters else None
                x = self.block(block, x, (prefixes or {}).get(n), adapter, mask, rows and rows[n], tokens)
                if keep_from is not None and n >= keep_from:
                    outputs.append(x)
        return self.vit.norm(x[:, 0]), outputs

    def retention(self, change: Tensor, new: list[Tensor], old: list[Tensor], logits: Sequence[Tensor]) -> Tensor:
        loss = self.terms.get("ipg", 0) * change.square().mean()
        if self.pooled:
            pooled = opg([a - b for a, b in zip(new, old, strict=True)], self.terms)
            loss = loss + pooled / (new[0].shape[0] * len(new) * self.settings.loss.opg_divisor)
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
            self.optimizer = torch.optim.Adam(
                parameters, schedule.lr, weight_decay=schedule.weight_decay, fused=fused, capturable=self.tuned
            )
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.dtype == torch.float16)

    def step(self, images: Tensor, labels: Tensor) -> Tensor:
        self.optimizer.zero_grad()
        loss = self.loss(images, labels)
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        with torch.no_grad():
            self.after_update()
        return loss.detach()


class StockAdapter(Stock):
    """RanPAC's first task."""

    def build(self) -> None:
        if self.settings.adapter != "none":
            self.load_adapters("adapters.", trains=self.task == 0)
        self.scale, self.rows = self.parameter("head.scale"), self.parameter("head.rows")

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.scale * cos(self(images, dropout=True)[0], self.rows), labels)


class StockPearl(StockAdapter):
    def build(self) -> None:
        super().build()
        options, width = self.settings.pearl, self.vit.embed_dim
        self.tokens, self.slice = self.parameter("encoder.tokens"), self.parameter("encoder.slice")
        self.encoder = nn.ModuleList(
            self.loaded(Block(width, 2, mlp_ratio=1, qkv_bias=True), f"encoder.blocks.{i}.")
            for i in range(options.depth)
        )
        for block in self.encoder:
            block.attn.fused_attn = False  # faster than SDPA for heads this wide
        self.to_prefix = self.loaded(nn.Linear(width, 2 * width), "encoder.to_prefix.")
        held = {"pool": "encoder.earlier", "memory": "memory", "R": "classifier.projection", "W": "classifier.rows"}
        for name, source in held.items():
            self.register_buffer(name, self.state[source])
        self.register_buffer("alpha", torch.tensor(options.alpha))
        places = [0] * options.tokens + [j + 1 for j in range(self.task + 1) for _ in self.slice]
        if options.positions == "continual":
            places = list(range(len(places)))
        table = [
            [wave(p / 10000 ** (i / width)) for i in range(0, width, 2) for wave in (math.sin, math.cos)]
            for p in places
        ]
        self.register_buffer("positions", torch.tensor(table))
        self.encode, self.judge = self.compiled(self._encode), self.compiled(self._judge)

    def _encode(self) -> Tensor:
        x, prefixes = (torch.cat([self.tokens, self.pool, self.slice]) + self.positions)[None], []
        for block in self.encoder:
            x = block(x)
            prefixes.append(self.to_prefix(x[0, : self.tokens.shape[0]]))
        return torch.stack(prefixes).float()

    def by_block(self, prefixes: Tensor) -> dict[int, Tensor]:
        return dict(enumerate(prefixes.split(1), len(self.vit.blocks) - len(prefixes)))

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        with self.autocast():
            encoded = self.encode()
        if self.task == 0:
            feature, _ = self(images, self.by_block(encoded), dropout=True)
            return F.cross_entropy(self.scale * cos(feature, self.rows), labels)
        mixed = self.alpha * self.memory + (1 - self.alpha) * encoded
        keep_from = len(self.vit.blocks) - len(mixed) if self.pooled else None
        with torch.no_grad():
            old = self(images, self.by_block(self.memory), keep_from=keep_from)
        loss, self.mae = self.judge(*self(images, self.by_block(mixed), keep_from=keep_from), *old, mixed, labels)
        return loss

    def _judge(
        self, new: Tensor, news: list[Tensor], old: Tensor, olds: list[Tensor], mixed: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        h_new, h_old = F.relu(new @ self.R), F.relu(old @ self.R)
        a, b = self.scale * cos(h_new, self.W), self.scale * cos(h_old, self.W)
        name = self.settings.pearl.divergence
        if name == "cosine":
            divergence = 1 - (F.normalize(a) * F.normalize(b)).sum(1).mean()
        else:
            divergence = kl(a, b) if name == "kl" else F.l1_loss(a, b) if name == "mae" else F.mse_loss(a, b)
        loss = F.cross_entropy(self.scale * cos(h_new, self.rows), labels)
        loss = loss + self.retention(mixed - self.memory, news, olds, (a, b))
        return loss, self.settings.pearl.gain * divergence.detach()

    def after_update(self) -> None:
        o = self.settings.pearl
        if self.task > 0 and o.momentum == "nka":
            level = torch.sigmoid(self.mae if o.sigmoid == "plain" else 10 * (self.mae - 0.5))
            self.alpha.copy_(o.gamma * self.alpha + (1 - o.gamma) * (o.alpha_min + (o.alpha_max - o.alpha_min) * level))


class StockPectp(Stock):
    default_terms = ("ipg", "opg-block", "opg-dim")

    def build(self) -> None:
        self.prompts, self.scale, self.rows = map(self.parameter, ("prompts", "head.scale", "head.rows"))
        self.register_buffer("old_prompts", self.state["old_prompts"])
        self.register_buffer("earlier", self.state["earlier_rows"])
        self.judge = self.compiled(self._judge)

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        if self.task == 0:
            return F.cross_entropy(self.scale * cos(self(images, prompts=self.prompts)[0], self.rows), labels)
        with torch.no_grad():
            old = self(images, prompts=self.old_prompts, keep_from=0)
        return self.judge(*self(images, prompts=self.prompts, keep_from=0), *old, labels)

    def _judge(self, new: Tensor, news: list[Tensor], old: Tensor, olds: list[Tensor], labels: Tensor) -> Tensor:
        logits = [self.scale * cos(feature, self.earlier) for feature in (new, old)]
        loss = F.cross_entropy(self.scale * cos(new, self.rows), labels)
        return loss + self.retention(self.prompts - self.old_prompts, news, olds, logits)


STOCK: dict[str, type[Stock]] = {"pearl": StockPearl, "pectp": StockPectp, "ranpac": StockAdapter}
