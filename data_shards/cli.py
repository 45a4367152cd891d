"""Run a command so that a mistake ends in a message and a non-zero status, never a traceback."""

import gc
import io
import logging
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

import tyro

from data_shards.errors import ShardError
from data_shards.text import visible_lines
from data_shards.threads import ABANDONED


class _Warnings(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return visible_lines(super().format(record))


@contextmanager
def reporting(*errors: type[Exception]) -> Iterator[None]:
    """Ends with one line: status 130 on Ctrl-C, and 1 or its own `status` on a ShardError, an OSError or `errors`."""
    # Pillow warns about odd metadata and large pictures without naming the file; `decode` judges both itself.
    warnings.filterwarnings("ignore", module=r"PIL\.")
    if logging.lastResort:
        logging.lastResort.setFormatter(_Warnings())
    expected: tuple[type[Exception], ...] = (ShardError, *errors)
    try:
        yield
    except expected as error:
        _fail(str(error), getattr(error, "status", 1))
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error), 1)
    except KeyboardInterrupt as interrupt:
        _fail(str(interrupt) or "interrupted", 130)


def run[Config](
    config: type[Config],
    main: Callable[[Config], object],
    *,
    prog: str,
    errors: tuple[type[Exception], ...] = (),
    args: Sequence[str] | None = None,
) -> None:
    """Parse `args` (by default the command line) into the dataclass `config` and call `main` with it.

    `prog` is the command as typed, such as "python -m engine.predict". tyro reports a flag that it cannot parse.
    """
    with reporting(*errors):
        main(tyro.cli(config, prog=prog, args=args))


def start(main: Callable[[], None]) -> None:
    """For a command that has the process to itself."""
    if "LOCAL_RANK" not in os.environ:  # a rank that waits for the others would never get to handle it
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as after Ctrl-C
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the terminal lacks letters for
    gc.set_threshold(1_000_000)  # searching PyTorch's objects for cycles, as it is imported, slows a short command
    main()


def _fail(message: str, status: int) -> NoReturn:
    ABANDONED.set()
    print(f"error: {visible_lines(message)}", file=sys.stderr)
    raise SystemExit(status)
