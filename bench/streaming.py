"""`python -m bench.streaming`: training from a local server with 50 ms of latency and 200 Mbit/s, on a CPU.

The photos come from NACRE_TEST_DATA. Every measurement starts with an empty cache.
"""

import contextlib
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import webdataset
from torch.utils.data import DataLoader

from bench.accuracy import BACKBONE
from bench.datasets import real_jpegs, write_folder
from bench.server import Server, serving
from data_shards.index import ShardSet
from data_shards.locate import open_shards
from data_shards.pack import pack
from data_shards.threads import cores
from engine import train
from engine.data.tasks import Task, class_order, cut, even_sizes
from engine.model.step import Stepper
from engine.runtime.device import Runtime
from engine.settings import ORDER_SEED, Hardware

LATENCY, BANDWIDTH = 0.05, 25e6
TRAIN, TEST, TASK = 16, 4, 10  # images per class, and classes per task
FLAGS = ["--method", "nacre", "--backbone", BACKBONE, "--image-size", "64", "--device", "cpu"]
ROUNDS = 3


class Reached(Exception):
    pass


def afresh(server: Server, work: Callable[[Path], object]) -> tuple[float, int]:
    """The seconds and the bytes that it takes, in a scratch folder."""
    with tempfile.TemporaryDirectory() as scratch, mock.patch.dict(os.environ, XDG_CACHE_HOME=scratch):
        server.sent.clear()
        began = time.perf_counter()
        with contextlib.redirect_stdout(sys.stderr), contextlib.suppress(Reached):
            work(Path(scratch))
        seconds = time.perf_counter() - began
        time.sleep(1)  # for what was being fetched ahead
        return seconds, server.sent.total()


def run(location: object, classes: list[str] | None = None) -> Callable[[Path], None]:
    def work(scratch: Path) -> None:
        (scratch / "task.json").write_text(json.dumps([classes]))
        chosen = ["--task-classes", str(scratch / "task.json")] if classes else []
        train.main(["--shards", str(location), *FLAGS, *chosen, "--out", str(scratch / "run")])

    return work


def our_loader(url: str, tasks: list[list[str]]) -> None:
    shards, runtime = open_shards(url), Runtime.choose(Hardware(device="cpu"), "fp16")
    for classes in tasks:
        Task.start(shards, classes, runtime).images.wait()


def their_loader(url: str, shards: ShardSet, tasks: list[list[str]]) -> None:
    """All tasks in one pass, on every core, decoding only the wanted classes."""
    wanted = {b"%d" % shards.classes.index(name) for task in tasks for name in task}
    tars = [f"{url}/{shard.name}" for shard in shards.shards if shard.name.startswith("train")]
    samples = webdataset.WebDataset(tars, shardshuffle=False).select(lambda sample: sample["cls"] in wanted)
    loader = DataLoader(
        samples.decode("rgb8").to_tuple("jpg"), None, num_workers=cores(), multiprocessing_context="fork"
    )
    assert sum(1 for _ in loader) == TRAIN * len(wanted)


def main(root: Path, data: Path) -> None:
    sets = {}
    for count in (20, 100, 400):
        folder = write_folder(root / f"photos-{count}", real_jpegs(data), count, TRAIN, TEST)
        sets[count] = pack(folder, root / str(count), shard_mb=45, progress=False)
    shards, total = sets[100], sum(shard.bytes for shard in sets[100].shards)
    tasks = cut(class_order(shards.classes, ORDER_SEED), even_sizes(100, 100 // TASK))
    with serving(root, LATENCY, BANDWIDTH) as server:
        url = f"{server.url}/100"

        def medians(*works: Callable[[Path], object]) -> list[float]:
            rounds = [[afresh(server, work)[0] for work in works] for _ in range(ROUNDS)]
            return list(map(statistics.median, zip(*rounds, strict=True)))

        share = afresh(server, run(url, tasks[0]))[1] / total
        print(f"A tenth of the classes fetches {share:.1%} of {total / 1e6:.0f} MB")
        with mock.patch.object(Stepper, "step", side_effect=Reached):
            firsts = medians(*(run(f"{server.url}/{count}", list(sets[20].classes[:TASK])) for count in sets))
        print("First step:", ", ".join(f"{s:.2f} s of {count} classes" for count, s in zip(sets, firsts, strict=True)))
        print("Whole run, remote and local: {:.1f} s, {:.1f} s".format(*medians(run(url), run(shards.folder))))
        for name, part in (("a tenth", tasks[:1]), ("all", tasks)):
            times = medians(
                lambda _, part=part: our_loader(url, part), lambda _, part=part: their_loader(url, shards, part)
            )
            print(f"Decoding {name} of the classes, Nacre and webdataset: {times[0]:.1f} s, {times[1]:.1f} s")


if __name__ == "__main__":
    if sys.argv[1:] or "NACRE_TEST_DATA" not in os.environ:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), Path(os.environ["NACRE_TEST_DATA"]))
