"""Runs `engine.train` with the given flags, and prints what each task's end finds alive and what its steps executed."""

import gc
import json
import sys

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from engine import train
from engine.heads.classifier import Classifier
from engine.model.step import Stepper
from engine.run.checkpoints import Checkpoints


class CountOps(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += 1
        return op(*args, **(kwargs or {}))


step, keep_model, ops = Stepper.step, Checkpoints.keep_model, []


def counted_step(self, parts, lr):
    with CountOps() as counter:
        row = step(self, parts, lr)
    ops.append(counter.count)
    return row


def report(self, tensors, record):
    keep_model(self, tensors, record)
    self.finish_writing()
    if self.writes and len(record.tasks) % 10 == 0:
        gc.collect()
        storages = [x.untyped_storage() for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter)]
        alive = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
        model = sum(tensor.nbytes for tensor in tensors.values())
        model += sum(x.units.nbytes for x in gc.get_objects() if Classifier in type(x).__mro__)  # a row per class
        print("footprint", json.dumps({"besides the model": alive - model, "ops": ops[-1]}))


if __name__ == "__main__":
    Stepper.step, Checkpoints.keep_model = counted_step, report
    train.main(sys.argv[1:])
