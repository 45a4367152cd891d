"""How much memory the caches may take."""

import os

import torch

from engine.runtime.device import Runtime
from engine.settings import Hardware

SHARES = 3  # the task in training, the next one, and the test set


def _share(hardware: Hardware, default: float) -> float:
    return (default if hardware.cache_gb is None else hardware.cache_gb * 1e9) / SHARES


def host_share(hardware: Hardware) -> float:
    return _share(hardware, 0.25 * os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))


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
