"""Wrote format_1.tar.xz. It runs on the code of commit 0a2717b, in an empty folder:

PYTHONPATH=OLD:OLD/kernels python write_format_1.py && tar -cJf format_1.tar.xz *

Each case is a run that was stopped, and `expected.json` has its flags and that commit's scores: of the model as it was
left, and of the finished run.
"""

import contextlib
import json
import shutil
from pathlib import Path

from engine.checkpoints import Checkpoints
from safetensors.torch import save_file

from bench.scenario import random_backbone
from data_shards.pack import pack
from engine import Learner
from engine.methods import METHODS
from engine.model import Model
from engine.train import main
from tests.commands import write_photos

COMMON = "--backbone test_vit --weights weights.safetensors --image-size 32 --device cpu --checkpoint-seconds 0"
COMMON += " --ridge-width 32 --epochs 1 --batch-size 3"  # also for the methods that ignore them
TWO = "--shards first --task-classes plan.json"
SMALLER = {"pearl": "--pearl.depth 1 --pearl.pool 4", "coda": "--coda.components 4"}
# By case: its flags, the task in which it stops, and after how many steps. None stops before the first step.
WITHIN = ("pearl", "pectp", "l2p", "dualprompt", "coda")
CASES = {m: (f"{TWO} --method {m} {SMALLER.get(m, '')}", 1, 2 if m in WITHIN else None) for m in METHODS}
CASES["first-task"] = (f"{TWO} --method aper-vpt-deep", 0, 2)
CASES["default-tasks"] = ("--shards first --method simplecil", 4, None)  # ten tasks of one class
CASES["added"] = ("--shards second --from pectp", 1, 1)
CASES["finished"] = ("--shards second --from simplecil", None, None)


def scores(folder):
    predictions = Learner.load(folder).predict("images", top=99)
    return [{label: round(score, 6) for label, score in prediction.top} for prediction in predictions]


def stopping(task, steps, keep=Checkpoints.keep, learn=Model.learn):
    def keep_or_stop(self, number, progress):
        self.stopping = (number, len(progress["log"])) == (task, steps)
        keep(self, number, progress)

    def learn_or_stop(self, *args):
        if steps is None and len(self.tasks) == task:
            raise KeyboardInterrupt
        return learn(self, *args)

    Checkpoints.keep, Model.learn = keep_or_stop, learn_or_stop


state = random_backbone("test_vit", 32).model.state_dict()
state = {name: tensor.sign() * tensor.abs().mean() for name, tensor in state.items()}  # two values compress well
save_file(state, "weights.safetensors")
pack(write_photos(Path("photos"), "abcdefghij", train=4, test=1, side=8), Path("first"), progress=False)
pack(write_photos(Path("more"), "yz", train=4, test=1, side=8), Path("second"), progress=False)
write_photos(Path("images"), "abcd", train=0, test=1, side=8)
Path("plan.json").write_text('[["a", "b"], ["c", "d"]]')
expected = {}
for name, (flags, task, steps) in CASES.items():
    flags = f"{COMMON} {flags}".split()
    stopping(task, steps)
    with contextlib.suppress(SystemExit):
        main([*flags, "--out", name])
    stopping(None, None)
    main([*flags, "--out", "whole"])
    stored = scores(name) if Path(name, "model.safetensors").exists() else None
    expected[name] = {"flags": flags, "stored": stored, "finished": scores("whole")}
    shutil.rmtree("whole")
Path("expected.json").write_text(json.dumps(expected))
for folder in ("photos", "more"):
    shutil.rmtree(folder)
