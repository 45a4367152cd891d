"""Runs several `engine.train` commands in one launch, and keeps a copy of the checkpoint after every step.

python -m tests.launched.recorder JOBS.json, where the file holds a list of flag lists
"""

import json
import shutil
import sys
from pathlib import Path

from data_shards import cli
from engine import train
from engine.checkpoints import PROGRESS_FILE, Checkpoints
from engine.command import TrainCommand
from engine.runtime.world import World

keep = Checkpoints.keep


def keep_and_copy(self, task, progress):
    keep(self, task, progress)
    self.finish_writing()
    if self.writes:
        shutil.copy(self.folder / PROGRESS_FILE, self.folder / f"step-{task}-{len(progress['log'])}.safetensors")


def record(jobs, world=None):
    commands = []
    for flags in jobs:
        cli.run(TrainCommand, commands.append, prog="recorder", args=[*map(str, flags), "--checkpoint-seconds", "0"])
    world = world or train.join_world(commands[0])
    Checkpoints.keep = keep_and_copy
    try:
        with world.guard():
            for command in commands:
                train.train(command, world)
    finally:
        Checkpoints.keep = keep


def record_alone(jobs):
    record(jobs, World())


if __name__ == "__main__":
    record(json.loads(Path(sys.argv[-1]).read_text()))
