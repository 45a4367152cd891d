"""Run a command so that a mistake ends in one line and a non-zero status, never a traceback."""

import contextlib
import io
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import NoReturn

import tyro

from data_shards.errors import ShardError

_DECORATION = re.compile(r"\x1b\[[0-9;]*m|[\u2500-\u257f]")  # colours and box drawing


def run[Config](
    config: type[Config],
    main: Callable[[Config], object],
    *,
    prog: str,
    errors: tuple[type[Exception], ...] = (),
    args: Sequence[str] | None = None,
    defaults: Callable[[Config], Config | None] = lambda _: None,
) -> None:
    """Parse `args` (by default the command line) into the dataclass `config` and call `main` with it.

    Exits with status 2 on a wrong flag (a ValueError in `__post_init__` is one), 1 on a ShardError, an OSError or
    one of `errors`, and 130 on Ctrl-C. `prog` is the command as typed, such as "python -m engine.train". If `defaults`
    returns a config for what was parsed, the flags are parsed again on top of that one, until it stays the same.
    """
    expected: tuple[type[Exception], ...] = (ShardError, OSError, *errors)
    # Pillow warns about odd metadata and large pictures without naming the file; `decode` judges both itself.
    warnings.filterwarnings("ignore", module=r"PIL\.")
    try:
        parsed, default = _parse(config, prog, args, None), None
        while (wanted := defaults(parsed)) != default:
            parsed, default = _parse(config, prog, args, wanted), wanted
        main(parsed)
    except expected as error:
        _fail(str(error), 1)
    except KeyboardInterrupt as interrupt:
        _fail(str(interrupt) or "interrupted", 130)


def _parse[Config](config: type[Config], prog: str, args: Sequence[str] | None, default: Config | None) -> Config:
    complaint = io.StringIO()
    try:
        with contextlib.redirect_stderr(complaint):
            return tyro.cli(config, prog=prog, args=args, default=default or tyro.MISSING_NONPROP)
    except ValueError as error:  # from a nested dataclass, which tyro lets through
        _fail(f"{error} (see {prog} --help)", 2)
    except SystemExit as stop:
        if not stop.code:  # --help
            raise
    # tyro draws a box: a title, the complaint, then a rule before each hint.
    body = complaint.getvalue().strip().partition("\n")[2]
    reason = _DECORATION.sub(" ", re.split(r"─{8,}|For full helptext", body)[0])
    _fail(f"{' '.join(reason.split())} (see {prog} --help)", 2)


def _fail(message: str, status: int) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    raise SystemExit(status)
