"""What L2P, DualPrompt and CODA-Prompt share: each image's plain feature, the query, chooses prompts from a pool."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from engine.backbone.patches import Pixels, whole
from engine.backbone.vit import FrozenViT
from engine.errors import FlagError
from engine.heads.cosine import cross_entropy
from engine.heads.linear import LinearClassifier
from engine.methods.base import Batch, Branch, Method
from engine.methods.prompt_encoder import PoolEncoder
from engine.settings import Settings, require_range
from nacre_kernels.pair import Pair

PULL = 0.1  # the weight of the term that draws the chosen keys towards the query


@dataclass(frozen=True)
class PoolSettings:
    """PEARL's encoder and momentum on the pool of L2P, DualPrompt or CODA-Prompt."""

    encoder: bool = False
    """Pass the pool through a prompt encoder before prompts are chosen from it."""
    momentum: float = 0.0
    """The share of the encoded pool that is its value after the previous task. PEARL's paper uses 0.9."""

    def __post_init__(self) -> None:
        require_range(self, "pool.", 0, 1, "momentum")
        if self.momentum and not self.encoder:
            raise FlagError("--pool.momentum mixes the encoder's output, so it needs --pool.encoder")


def uniform(*shape: int) -> Tensor:
    return torch.empty(shape).uniform_(-1, 1)


def pick(index: Tensor, entries: Tensor) -> Tensor:
    """`entries[index]` as a product, whose gradient, unlike a scatter's, is summed in a fixed order."""
    chosen = index[..., None] == torch.arange(entries.shape[0], device=index.device)
    return (chosen.to(entries.dtype) @ entries.flatten(1)).unflatten(-1, entries.shape[1:])


class Entries(nn.Module):
    """A list of tensors of one shape, in which only those appended last train."""

    earlier: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.current = nn.Parameter(torch.empty(0, *shape))
        self.register_buffer("earlier", torch.empty(0, *shape))

    def append(self, fresh: Tensor) -> None:
        self.earlier, self.current = self().detach(), nn.Parameter(fresh)

    def forward(self) -> Tensor:
        return torch.cat([self.earlier, self.current])


class Pool(nn.Module):
    """Prompts [entries, blocks, rows, width], optionally behind PEARL's encoder and a fixed momentum."""

    memory: Tensor  # the prompts as the last finished task left them: all that inference needs

    def __init__(self, vit: FrozenViT, options: PoolSettings, blocks: int, rows: int) -> None:
        super().__init__()
        self.entries = Entries(blocks, rows, vit.width)
        self.encoder = PoolEncoder(vit.width, vit.runtime.dtype) if options.encoder else None
        self.momentum = options.momentum
        self.register_buffer("memory", torch.empty(0, blocks, rows, vit.width))

    def append(self, fresh: Tensor) -> None:
        self.entries.append(fresh)
        if self.encoder:
            self.encoder.append_segment(len(fresh))

    def mixed(self, momentum: float) -> Tensor:
        """An entry that the current task has added has no earlier value to be mixed with."""
        prompts, known = self.encoder(self.entries()) if self.encoder else self.entries(), len(self.memory)
        return torch.cat([prompts[:known].lerp(self.memory, momentum), prompts[known:]]) if momentum else prompts

    def forward(self) -> Tensor:
        return self.mixed(self.momentum)

    def remember(self, trained: bool) -> None:
        self.memory = self.mixed(self.momentum if trained else 1.0).detach()


class PoolMethod(Method):
    """A subclass adds its keys, and says in `prompted` how a query turns the pool's prompts into a feature."""

    options: ClassVar[Mapping[str, type]] = {"pool": PoolSettings}

    classifier: LinearClassifier

    def __init__(self, vit: FrozenViT, settings: Settings, blocks: int, rows: int) -> None:
        super().__init__(vit, settings)
        self.pool = Pool(vit, settings.group("pool", PoolSettings), blocks, rows)
        self.classifier = LinearClassifier(vit.width)

    def begin_task(self, classes: int) -> None:
        super().begin_task(classes)
        self.head = nn.Linear(self.vit.width, classes or 1)  # a stored task may have lost all its classes

    def has_deep_trunk(self) -> bool:
        return True

    def trainable(self) -> list[nn.Parameter]:
        return list(self.parameters())

    def generator(self) -> nn.Module | None:
        return self.pool if self.pool.encoder else None

    def generate(self) -> Tensor:
        return self.pool()

    def trunk(self, images: Pixels) -> Sequence[Tensor]:
        """The query is of the whole image, as it will be at test time."""
        stream = self.vit.embed(whole(images))
        return stream if isinstance(images, Tensor) else self.vit.embed(images), self.prefixed(stream, ())

    def prefixed(self, stream: Tensor, prefixes: Iterable[Tensor]) -> Tensor:
        """The feature with a prefix in each of the first blocks. A prefix's rows are a key, its value, a key, ..."""
        pairs = {n: Pair(rows.unflatten(1, (-1, 2)).flatten(2).contiguous()) for n, rows in enumerate(prefixes)}
        return self.vit.feature(self.vit.run(self.vit.enter(stream), prefixes=pairs)).new

    def prompted(self, stream: Tensor, query: Tensor, prompts: Tensor, training: bool) -> tuple[Tensor, Tensor | None]:
        """The feature, and each image's cosine to its keys if the loss rewards that."""
        raise NotImplementedError

    def loss(self, trunk: Sequence[Tensor], batch: Batch) -> tuple[Tensor, Tensor]:
        prompts = batch.generated if self.pool.encoder else self.pool()
        feature, match = self.prompted(trunk[0], trunk[1], prompts, training=True)
        loss = cross_entropy(self.head(feature), batch.labels, batch.weights)
        return loss if match is None else loss - PULL * (batch.weights * match).sum(), loss.new_zeros(())

    def end_task(self, trained: bool) -> None:
        self.pool.remember(trained)
        if trained:
            self.classifier.append(self.head.weight, self.head.bias)

    def fit(self, batches: Iterable[tuple[Tensor, Tensor]], counts: Tensor) -> None:
        if len(self.classifier.rows) < sum(self.task_sizes):  # the task took no steps
            super().fit(batches, counts)
        else:
            self.classifier.level(batches, self.task_sizes[-1])

    def branches(self) -> list[Branch]:
        def frozen(images: Tensor) -> Tensor:
            """The query rides along as a last token, so that a test image's is computed once."""
            stream, query = self.trunk(images)
            return torch.cat([stream, query[:, None]], dim=1)

        def head(tokens: Tensor) -> Tensor:
            return self.prompted(tokens[:, :-1].contiguous(), tokens[:, -1], self.pool.memory, training=False)[0]

        return [Branch(frozen, head)]
