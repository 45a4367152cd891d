"""The thread pool of packing and verifying.

Codecs, checksums and file reads release the GIL. Unlike worker processes, threads import nothing again, and are safe
to start from a notebook, a script with no main guard, or a process that already uses CUDA.
"""

import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager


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
