"""Runs `engine.train` again and again in real processes, each of which meets one mishap at an exact point.

python -m tests.mishaps JOBS.json, where the file holds [flags, mishap, where, call number] lists. Prints one line of
JSON per job. The processes are forked, so that PyTorch is imported once.
"""

import json
import multiprocessing
import os
import pkgutil
import resource
import signal
import sys
import tempfile
from pathlib import Path

import engine.cli.planning
import engine.run.sweep  # noqa: F401
from engine.train import main


def limit_files(on_excess):
    signal.signal(signal.SIGXFSZ, on_excess)
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))


def attempt(flags, mishap, where, number, log):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(log, 2)
    if mishap:
        module, _, path = where.partition(":")
        owner_path, _, name = path.rpartition(".")
        owner = pkgutil.resolve_name(f"{module}:{owner_path}")
        original, calls = getattr(owner, name), iter(range(1, 10**6))
        if mishap == "full disk":
            happen = limit_files(signal.SIG_IGN)
        elif mishap == "killed while writing":  # by the kernel, with no chance to clean up, at the 5,000th byte
            happen = limit_files(signal.SIG_DFL)
        else:

            def happen():
                os.kill(os.getpid(), getattr(signal, mishap))

        def hooked(*args, **options):
            if next(calls) == number:
                happen()
            return original(*args, **options)

        setattr(owner, name, hooked)
    main(flags)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for job in json.loads(Path(sys.argv[1]).read_text()):
        with tempfile.TemporaryFile() as log:
            process = multiprocessing.get_context("fork").Process(target=attempt, args=(*job, log.fileno()))
            process.start()
            process.join()
            log.seek(0)
            out = Path(job[0][job[0].index("--out") + 1])
            files = sorted(str(path.relative_to(out)) for path in out.rglob("*") if path.is_file())
            print(json.dumps({"status": process.exitcode, "stderr": log.read().decode(), "files": files}), flush=True)
