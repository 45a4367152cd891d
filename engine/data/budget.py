"""How much memory the caches may take."""

import itertools
from pathlib import Path

import psutil
import torch

from engine.runtime.device import Runtime
from engine.settings import Hardware

SHARES = 3  # the task in training, the next one, and the test set


def _share(hardware: Hardware, default: float) -> float:
    return (default if hardware.cache_gb is None else hardware.cache_gb * 1e9) / SHARES


def host_memory(proc: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> int:
    """The machine's memory, or less where, on Linux, a container or a scheduler has set a limit."""
    limits = [psutil.virtual_memory().total]
    for line in proc.read_text().splitlines() if proc.exists() else ():
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for folder, file in itertools.product((group, *group.parents), ("memory.max", "memory.limit_in_bytes")):
            if (path := root / controllers / folder / file).is_file() and (
                text := path.read_text().strip()
            ).isdecimal():
                limits.append(int(text))
    return min(limits)


def host_share(hardware: Hardware) -> float:
    return _share(hardware, 0.25 * host_memory())


class Budget:
    """One of the three shares of `--cache-gb`."""

    def __init__(self, runtime: Runtime) -> None:
        self.left = {torch.device("cpu"): host_share(runtime.hardware)}
        if runtime.gpu:
            memory = torch.cuda.get_device_properties(runtime.device).total_memory
            self.left[runtime.device] = _share(runtime.hardware, 0.4 * memory)

    def take(self, size: float, *devices: torch.device) -> torch.device | None:
        """Reserves `size` bytes on the first of `devices` that has them."""
        for device in devices:
            if size <= self.left[device]:
                self.left[device] -= size
                return device
        return None
