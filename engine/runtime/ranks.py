"""The processes that `torchrun` or `deepspeed` has started."""

import contextlib
import mmap
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from data_shards.errors import ShardError
from engine.errors import NacreError
from engine.runtime.deepspeed_config import read_deepspeed_config
from engine.runtime.deepspeed_optimizer import optimizer_type
from engine.runtime.optimizer import Optimizer
from engine.runtime.world import Value, World

PATIENCE = timedelta(hours=6)  # one rank may check or download shards for long; failures are noticed separately
POLL_SECONDS = 0.2


class LaunchedWorld(World):
    launched = True

    def __init__(self, gpu: bool) -> None:
        self.gpu = gpu
        store, self.rank, self.size = next(dist.rendezvous("env://", timeout=timedelta(minutes=10)))
        self.local_rank = int(os.environ["LOCAL_RANK"])
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ["LOCAL_SIZE"])
        store = dist.PrefixStore(f"nacre/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        dist.init_process_group("nccl" if gpu else "gloo", None, PATIENCE, self.size, self.rank, store)
        self.host: Any = dist.new_group(backend="gloo", timeout=PATIENCE)  # small values, without waiting for the GPU
        self.board = store.clone()

    def configure(self, deepspeed_config: Path | None, batch_size: int | None, accumulate: int) -> None:
        config = read_deepspeed_config(deepspeed_config, batch_size, accumulate, self.size) if deepspeed_config else {}
        self.optimizer = optimizer_type(self.gpu, config)

    def collect(self, value: Value) -> list[Value]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.host)
        return values

    def gather(self, rows: Tensor) -> Tensor:
        parts = [torch.empty_like(rows) for _ in range(self.size)]
        dist.all_gather(parts, rows.contiguous())
        return torch.cat(parts)

    def node_memory(self, size: int) -> Tensor:
        """It has no name, so nothing is left behind however the run ends, and /dev/shm may be small."""
        with contextlib.ExitStack() as stack:
            path = None
            if self.local_rank == 0:
                stack.callback(os.close, descriptor := os.memfd_create("nacre-images"))
                os.ftruncate(descriptor, size)
                path = f"/proc/{os.getpid()}/fd/{descriptor}"
            path = self.collect(path)[self.rank - self.local_rank]
            assert path is not None
            with Path(path).open("r+b") as file:
                memory = mmap.mmap(file.fileno(), size)
            self.collect(None)
        return torch.frombuffer(memory, dtype=torch.uint8)

    def optimizer_type(self) -> Callable[..., Optimizer]:
        return self.optimizer

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """The first rank to fail posts its message, and a thread in every rank reads it and ends that process.

        The others may be waiting in a collective that will never complete, so they cannot be asked to raise.
        """
        finished = threading.Event()
        watcher = threading.Thread(target=self._watch, args=(finished,), daemon=True)
        watcher.start()
        try:
            yield
            self.collect(None)
        except KeyboardInterrupt:
            if self.rank == 0:
                raise
            raise SystemExit(130) from None
        except Exception as error:
            expected = isinstance(error, NacreError | ShardError | OSError)
            message = f"rank {self.rank}: {error if expected else repr(error)}"
            with contextlib.suppress(dist.DistError):
                if self.board.compare_set("failure", "", message).decode() == message and not expected:
                    traceback.print_exc()
            watcher.join()
        finally:
            finished.set()
            watcher.join()
        self.collect(None)  # rank 0 may hold the board, and stays until nobody reads it
        dist.destroy_process_group()
        del self.host  # joins its threads: one still freeing a tensor while Python shuts down would abort the process

    def _watch(self, finished: threading.Event) -> None:
        try:
            while not self.board.check(["failure"]):
                if finished.wait(POLL_SECONDS):
                    return
            message = self.board.get("failure").decode()
        except dist.DistError:
            message = "lost contact with rank 0"
        if self.local_rank == 0:  # once in each node's log
            print(f"\rerror: {message}", file=sys.stderr, flush=True)
        time.sleep(5 * POLL_SECONDS)  # a launcher kills the other ranks as soon as one has gone
        os._exit(1)
