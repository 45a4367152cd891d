"""A run's folder: its lock, its checkpoints, and the pause that SIGTERM or Ctrl-C asks for."""

import fcntl
import shutil
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from engine.backbone.load import Pretrained
from engine.errors import NacreError
from engine.results import RESULTS_FILE, results_of
from engine.runtime.device import Runtime
from engine.storage import MODEL_FILE, PARTIAL, read_description, write_json, write_model, write_summary, write_tensors
from engine.training import Supervisor

PROGRESS_FILE = "progress.safetensors"
PAUSED = "interrupted; run the same command again to continue"
OPTIONS = {"fast": False, "validation": None}  # in an identity only when given, so that other runs keep their folders


class Checkpoints(Supervisor):
    """`model.safetensors` holds the finished tasks, and `progress.safetensors` the steps taken on the next one.

    Both carry `identity`, which says what run they belong to. Rank 0 writes them in a thread, one at a time.
    """

    def __init__(self, folder: Path, runtime: Runtime, seconds: float) -> None:
        self.folder, self.runtime, self.seconds = folder, runtime, seconds
        self.writes = runtime.world.rank == 0
        self.identity: dict[str, Any] = {}
        self.writer = ThreadPoolExecutor(1, "checkpoint")
        self.writing: Future[None] | None = None
        self.last = time.monotonic()
        self.deferring = self.signalled = self.stopping = False

    @contextmanager
    def held(self) -> Iterator[None]:
        """Locks the folder and takes over the signals. On leaving, the last write is complete."""
        with ExitStack() as stack:
            if self.writes:
                self.folder.mkdir(parents=True, exist_ok=True)
                lock = stack.enter_context((self.folder / ".lock").open("w"))
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise NacreError(
                        f"another run is using {self.folder}; wait for it, or give another --out"
                    ) from None
                for name in (RESULTS_FILE, "model.json"):
                    if (self.folder / name).exists() and not (self.folder / MODEL_FILE).exists():
                        raise NacreError(f"{self.folder} has a {name} but no {MODEL_FILE}; give another --out")
                for leftover in self.folder.glob(f"*{PARTIAL}"):
                    shutil.rmtree(leftover)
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

    def claim(self, identity: dict[str, Any], pretrained: Pretrained | None = None) -> set[str]:
        """Refuses a folder whose checkpoints belong to another run. Returns the weights' hashes that they hold."""
        self.identity, digests = identity | ({"weights": pretrained.digest} if pretrained else {}), set()
        for path in filter(Path.exists, (self.folder / MODEL_FILE, self.folder / PROGRESS_FILE)):
            held = read_description(path).get("run", {})
            difference = _difference(OPTIONS | held, OPTIONS | identity) if held else "it is a saved model"
            if not difference and pretrained and not pretrained.answers_to(held["weights"]):
                difference = "the backbone's weights differ"
            if difference:
                raise NacreError(f"{self.folder} holds another run ({difference}); give another --out")
            digests.add(held["weights"])
        return digests

    def resume(self, task: int) -> dict[str, Tensor] | None:
        path = self.folder / PROGRESS_FILE
        fresh, saved = self.writing is None, None  # only an earlier process can have left this task half done
        if self.writes and fresh and path.exists() and read_description(path)["task"] == task:
            saved = load_file(path)
        return self.runtime.world.collect(saved)[0]

    def stepping(self, active: bool) -> None:
        self.deferring = active
        if self.signalled:
            raise KeyboardInterrupt(PAUSED)

    def due(self) -> bool:
        votes = self.runtime.world.collect((self.signalled, time.monotonic() - self.last >= self.seconds))
        self.stopping = any(signalled for signalled, _ in votes)
        return self.stopping or votes[0][1]

    def keep(self, task: int, progress: dict[str, Tensor]) -> None:
        description = {"run": self.identity, "task": task}
        self._write(progress, lambda copies: write_tensors(self.folder / PROGRESS_FILE, copies, description))
        if self.stopping:
            self.finish_writing()
            self.runtime.world.collect(None)  # a launcher kills every rank once one has left
            raise KeyboardInterrupt(PAUSED)

    def keep_model(self, tensors: Mapping[str, Tensor], description: dict[str, Any]) -> None:
        def write(copies: dict[str, Tensor]) -> None:
            write_model(self.folder, copies, description)
            write_json(self.folder / RESULTS_FILE, results_of(description))
            (self.folder / PROGRESS_FILE).unlink(missing_ok=True)

        self._write(tensors, write)

    def mend(self, description: dict[str, Any]) -> None:
        """Does what was left to do if a crash came just after the model was written."""
        progress = self.folder / PROGRESS_FILE
        if self.writes and progress.exists() and read_description(progress)["task"] < len(description["tasks"]):
            progress.unlink()
        path = self.folder / RESULTS_FILE
        if self.writes and (
            not path.exists() or path.stat().st_mtime_ns < (self.folder / MODEL_FILE).stat().st_mtime_ns
        ):
            write_summary(self.folder, description)
            write_json(path, results_of(description))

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


def _difference(held: Mapping[str, Any], wanted: Mapping[str, Any], prefix: str = "") -> str | None:
    """Names the first entry that differs."""
    wholes = {"data": "the shards differ", "parent": "--from differs", "plan": "the tasks or the class order differ"}
    for key in (key for key in wanted if key in held):
        old, new = held[key], wanted[key]
        if isinstance(old, dict) and isinstance(new, dict):
            if found := _difference(old, new, "--" if key == "settings" else f"{prefix}{key}."):
                return found
        elif old != new:
            return wholes.get(prefix + key) or f"{prefix or '--'}{key.replace('_', '-')} was {old}, and is now {new}"
    return None
