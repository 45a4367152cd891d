"""The thread pool of packing and verifying.

Codecs, checksums and file reads release the GIL. Unlike worker processes, threads import nothing again, and are safe
to start from a notebook, a script with no main guard, or a process that already uses CUDA.
"""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager


@contextmanager
def thread_pool(workers: int | None = None) -> Iterator[ThreadPoolExecutor]:
    """A pool, by default of a thread per core up to 16, that drops its queued jobs after an error or Ctrl-C."""
    pool = ThreadPoolExecutor(workers or min(16, os.cpu_count() or 1))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
