"""DualPrompt (Wang et al., 2022): general prefixes that all tasks share, and above them one expert for each task."""

from torch import Tensor, nn

from engine.backbone.vit import FrozenViT
from engine.heads.cosine import cosine
from engine.methods.pool import Entries, PoolMethod, pick, uniform
from engine.methods.schedule import Schedule
from engine.settings import Settings

GENERAL_BLOCKS, EXPERT_BLOCKS = 2, 3
ROWS = 10  # 5 keys and 5 values


class DualPrompt(PoolMethod):
    def __init__(self, vit: FrozenViT, settings: Settings) -> None:
        super().__init__(vit, settings, EXPERT_BLOCKS, ROWS)
        self.general = nn.Parameter(uniform(GENERAL_BLOCKS, ROWS, vit.width))
        self.keys = Entries(vit.width)

    def begin_task(self, classes: int) -> None:
        super().begin_task(classes)
        previous = self.pool.entries.current.detach()
        self.pool.append(previous.clone() if self.task else uniform(1, EXPERT_BLOCKS, ROWS, self.vit.width))
        self.keys.append(uniform(1, self.vit.width))

    def schedule(self) -> Schedule:
        return Schedule(epochs=5, batch_size=24, lr=0.001, optimizer="adam", cosine=False)

    def prompted(self, stream: Tensor, query: Tensor, prompts: Tensor, training: bool) -> tuple[Tensor, Tensor]:
        match = cosine(query, self.keys())
        expert = prompts[-1:] if training else pick(match.argmax(1), prompts)
        return self.prefixed(stream, [*self.general.split(1), *expert.unbind(1)]), match[:, -1]
