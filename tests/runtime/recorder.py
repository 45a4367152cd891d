"""Runs several `engine.train` commands in one launch, and keeps a copy of the checkpoint after every step.

python -m tests.runtime.recorder JOBS.json, where the file holds a list of flag lists
"""

import json
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path

import torch
import torch.distributed as dist

from engine import train
from engine.cli.flags import parse
from engine.run.checkpoints import Checkpoints
from engine.runtime.world import World
from engine.store.saved import PROGRESS_FILE

keep = Checkpoints.keep
sent = []  # how many values each collective has taken since the last checkpoint


def counting(collective):
    def call(*args, **options):
        tensors = [x for x in (*args, *options.values()) if isinstance(x, torch.Tensor)]
        sent.append(max((tensor.numel() for tensor in tensors), default=0))
        return collective(*args, **options)

    return call


def keep_and_copy(self, progress):
    place = f"{progress.task}-{len(progress.log)}"
    if self.writes:
        (self.folder / f"sent-{place}.json").write_text(str(sum(sent)))
    sent.clear()
    keep(self, progress)
    self.finish_writing()
    if self.writes:
        shutil.copy(self.folder / PROGRESS_FILE, self.folder / f"step-{place}.safetensors")


def record(jobs, world=None):
    commands = [parse([*map(str, flags), "--checkpoint-seconds", "0"]) for flags in jobs]
    world = world or train.join_world(commands[0].command)
    Checkpoints.keep = keep_and_copy
    try:
        with world.guard(), ExitStack() as opened:
            for command in commands:
                train.train({"": command}, world, opened)
    finally:
        Checkpoints.keep = keep


def record_alone(jobs):
    record(jobs, World())


if __name__ == "__main__":
    for name in ("all_reduce", "reduce", "reduce_scatter_tensor"):
        setattr(dist, name, counting(getattr(dist, name)))
    record(json.loads(Path(sys.argv[-1]).read_text()))
