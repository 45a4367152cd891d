"""How much memory the caches may take."""

import os

import torch

from engine.runtime.device import Runtime

SHARES = 3  # the task in training, the next one, and the test set


class Budget:
    """One of the three shares of `--cache-gb`."""

    def __init__(self, runtime: Runtime) -> None:
        totals = {torch.device("cpu"): 0.25 * os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")}
        if runtime.gpu:
            totals[runtime.device] = 0.4 * torch.cuda.get_device_properties(runtime.device).total_memory
        given = runtime.hardware.cache_gb
        self.left = {device: (total if given is None else given * 1e9) / SHARES for device, total in totals.items()}

    def take(self, size: float, *devices: torch.device) -> torch.device | None:
        """Reserves `size` bytes on the first of `devices` that has them."""
        for device in devices:
            if size <= self.left[device]:
                self.left[device] -= size
                return device
        return None
