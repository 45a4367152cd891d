"""When a run saves, by the clock and on SIGTERM or Ctrl-C, and the thread that writes meanwhile."""

import dataclasses
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from torch import Tensor

from engine.model.training import NoCheckpoints
from engine.run.folder import RunFolder
from engine.runtime.device import Runtime
from engine.store.record import Identity, Record
from engine.store.saved import PROGRESS_FILE, Progress, write_model, write_progress

PAUSED = "interrupted; run the same command again to continue"


class Checkpoints(NoCheckpoints):
    """Rank 0 writes them, one at a time. Each carries `identity`."""

    def __init__(self, folder: RunFolder, identity: Identity, runtime: Runtime, seconds: float) -> None:
        self.folder, self.found, self.identity = folder.path, folder.progress, identity
        self.runtime, self.seconds, self.writes = runtime, seconds, runtime.world.rank == 0
        self.writer = ThreadPoolExecutor(1, "checkpoint")
        self.writing: Future[None] | None = None
        self.last = time.monotonic()
        self.signalled = False  # this rank has been asked to stop
        self.deferring = False  # and would have to save first
        self.stopping = False  # all ranks have agreed to stop after the next `keep`

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Takes over the signals. On leaving, the last write is complete."""
        with ExitStack() as stack:
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, self._on_signal))
            try:
                yield
            finally:
                self.deferring = True
                self.finish_writing()
            if self.signalled:  # another run may be waiting its turn in this process
                raise KeyboardInterrupt(PAUSED)

    def _on_signal(self, *_: object) -> None:
        first, self.signalled = not self.signalled, True
        if first and not self.deferring:
            raise KeyboardInterrupt(PAUSED)

    def resumed(self, task: int) -> Progress | None:
        found, self.found = self.found, None
        return self.runtime.world.collect(found if found and found.task == task else None)[0]

    @contextmanager
    def stepping(self) -> Iterator[None]:
        self.deferring = True
        yield
        self.deferring = False
        if self.signalled:
            raise KeyboardInterrupt(PAUSED)

    def due(self) -> bool:
        votes = self.runtime.world.collect((self.signalled, time.monotonic() - self.last >= self.seconds))
        self.stopping = any(signalled for signalled, _ in votes)
        return self.stopping or votes[0][1]

    def keep(self, progress: Progress) -> None:
        task = progress.task
        self._write(progress.tensors(), lambda copies: write_progress(self.folder, copies, task, self.identity))
        if self.stopping:
            self.finish_writing()
            self.runtime.world.collect(None)  # a launcher kills every rank once one has left
            raise KeyboardInterrupt(PAUSED)

    def keep_model(self, tensors: Mapping[str, Tensor], record: Record) -> None:
        def write(copies: dict[str, Tensor]) -> None:
            write_model(self.folder, copies, dataclasses.replace(record, run=self.identity))
            (self.folder / PROGRESS_FILE).unlink(missing_ok=True)

        self._write(tensors, write)

    def _write(self, tensors: Mapping[str, Tensor], write: Callable[[dict[str, Tensor]], None]) -> None:
        self.last = time.monotonic()
        if not self.writes:
            return
        self.finish_writing()
        copies = {name: tensor.detach().clone() for name, tensor in tensors.items()}
        self.runtime.synchronize()

        def work() -> None:
            with self.runtime.copying():
                write(copies)
            copies.clear()

        self.writing = self.writer.submit(work)

    def finish_writing(self) -> None:
        if self.writing is not None:
            self.writing.result()
            self.writing = None
