"""The threads that pack, verify and download.

Codecs, checksums and file reads release the GIL. Unlike worker processes, threads import nothing again, and are safe
to start from a notebook, a script with no main guard, or a process that already uses CUDA.
"""

import functools
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

ABANDONED = threading.Event()  # the command is ending, so nothing is worth waiting for


@functools.cache
def cores() -> int:
    """Those that this process may use, within any container's quota."""
    from joblib import cpu_count  # --help need not wait for it

    return cpu_count()


@contextmanager
def thread_pool(workers: int | None = None) -> Iterator[ThreadPoolExecutor]:
    """A pool, by default of a thread per core up to 16, that drops its queued jobs after an error or Ctrl-C."""
    pool = ThreadPoolExecutor(workers or min(16, cores()))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


class Detached:
    """Jobs on threads that never hold up the process's exit, as a pool's do when a server stalls."""

    def __init__(self, jobs: Sequence[Callable[[], object]], workers: int) -> None:
        self._jobs, self._errors = deque(jobs), list[Exception]()
        self._threads = [threading.Thread(target=self._work, daemon=True) for _ in jobs[:workers]]
        for thread in self._threads:
            thread.start()

    def _work(self) -> None:
        while not (self._errors or ABANDONED.is_set()):
            try:
                job = self._jobs.popleft()
            except IndexError:
                return
            try:
                job()
            except Exception as error:
                self._errors.append(error)

    def wait(self) -> None:
        """Raises the first error, after which no job is begun."""
        try:
            for thread in self._threads:
                while thread.is_alive() and not ABANDONED.is_set():
                    thread.join(0.1)
            if self._errors:
                raise self._errors[0]
            if self._jobs or any(thread.is_alive() for thread in self._threads):
                raise KeyboardInterrupt
        finally:
            self._jobs.clear()
