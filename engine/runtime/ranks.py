"""The processes that `torchrun` or `deepspeed` has started."""

import contextlib
import ctypes
import mmap
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from data_shards.errors import ShardError
from data_shards.text import visible_lines
from engine.errors import NacreError
from engine.runtime.deepspeed_config import read_deepspeed_config, start_deepspeed
from engine.runtime.world import World

PATIENCE = timedelta(hours=6)  # one rank may check or download shards for long; failures are noticed separately
POLL_SECONDS = 0.2


def _deepspeed_runner() -> psutil.Process | None:
    """The `deepspeed` command, if it started our launcher. It dies of SIGTERM alone, so the ranks have to notice."""
    names = {"deepspeed", "deepspeed.pt", "ds", "deepspeed.launcher.runner"}
    with contextlib.suppress(psutil.Error, ValueError):
        launcher, runner = psutil.Process().parents()[:2]
        if "deepspeed.launcher.launch" in launcher.cmdline() and names & {Path(w).name for w in runner.cmdline()[1:3]}:
            return runner
    return None


def _has_ended(process: psutil.Process) -> bool:
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class LaunchedWorld(World):
    launched = True

    def __init__(self, gpu: bool) -> None:
        self.gpu = gpu
        self.runner = _deepspeed_runner()
        store, self.rank, self.size = next(dist.rendezvous("env://", timeout=timedelta(minutes=10)))
        self.local_rank = int(os.environ["LOCAL_RANK"])
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ["LOCAL_SIZE"])
        store = dist.PrefixStore(f"nacre/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        dist.init_process_group("nccl" if gpu else "gloo", None, PATIENCE, self.size, self.rank, store)
        self.host: Any = dist.new_group(backend="gloo", timeout=PATIENCE)  # small values, without waiting for the GPU
        self.board = store.clone()

    def configure(self, deepspeed_config: Path | None, batch_size: int | None, accumulate: int) -> None:
        config = read_deepspeed_config(deepspeed_config, batch_size, accumulate, self.size) if deepspeed_config else {}
        self.deepspeed = start_deepspeed(self.gpu, config)

    def collect[Value](self, value: Value) -> list[Value]:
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
                # From the C library, as some builds of Python leave it out of `os`.
                if (descriptor := ctypes.CDLL(None, use_errno=True).memfd_create(b"nacre-images", 0)) < 0:
                    raise NacreError(f"cannot share memory between the ranks: {os.strerror(ctypes.get_errno())}")
                stack.callback(os.close, descriptor)
                os.ftruncate(descriptor, size)
                path = f"/proc/{os.getpid()}/fd/{descriptor}"
            path = self.collect(path)[self.rank - self.local_rank]
            assert path is not None
            with Path(path).open("r+b") as file:
                memory = mmap.mmap(file.fileno(), size)
            self.collect(None)
        return torch.frombuffer(memory, dtype=torch.uint8)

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
                if self.runner and _has_ended(self.runner):
                    self.runner = None
                    os.kill(os.getpid(), signal.SIGTERM)
                if finished.wait(POLL_SECONDS):
                    return
            message = self.board.get("failure").decode()
        except dist.DistError:
            message = "lost contact with rank 0"
        if self.local_rank == 0:  # once in each node's log
            print(f"\rerror: {visible_lines(message)}", file=sys.stderr, flush=True)
        time.sleep(5 * POLL_SECONDS)  # a launcher kills the other ranks as soon as one has gone
        os._exit(1)
