"""Finds the device that `--device` names, and says when a GPU is there but out of PyTorch's reach."""

import os
import sys
import warnings
from pathlib import Path

import torch

from engine.errors import NacreError
from engine.runtime.world import World
from nacre_kernels.language import INTERPRETED

CPU = torch.device("cpu")
PCI_DEVICES = Path("/sys/bus/pci/devices")
NVIDIA, DISPLAY = "0x10de", "0x03"  # a PCI vendor, and the start of a PCI class


def find_device(name: str, world: World) -> torch.device:
    if name == "cpu" or (name == "auto" and INTERPRETED):
        return CPU
    kind, colon, number = name.partition(":")
    if name != "auto" and (kind != "cuda" or (colon and not number.isdecimal())):
        raise NacreError(f"unknown --device {name!r}; use cpu, cuda or cuda:N")
    if number and world.local_size > 1:
        raise NacreError(f"--device {name} would put every rank on one GPU; use --device cuda")
    index, count = int(number) if number else world.local_rank, torch.cuda.device_count()
    if index >= count and (count or name != "auto"):
        raise NacreError(f"--device cuda:{index} is not there: PyTorch sees {count} GPU(s)")
    if name == "auto" and not count and not _card_present():
        return CPU
    try:
        with warnings.catch_warnings(action="ignore"):  # they say at length what the error says
            torch.cuda.set_device(index)
            torch.ones((), device=f"cuda:{index}").item()  # fails if PyTorch was built without this card's architecture
    except (RuntimeError, AssertionError, AttributeError) as error:
        cause = str(error).strip().partition("\n")[0] if torch.version.cuda else "it was built without CUDA"
        problem = f"there is an NVIDIA GPU, but PyTorch {torch.__version__} cannot use it ({cause})"
        if name != "auto" or torch.cuda.is_available():
            raise NacreError(f"{problem}; mend that, or give --device cpu") from error
        if world.local_rank == 0:
            print(f"warning: {problem}; running on the CPU, which --device cpu does silently", file=sys.stderr)
        return CPU
    return torch.device("cuda", index)


def is_ampere_or_newer(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= (8, 0)


def _card_present() -> bool:
    """Asks the bus, which needs no driver. A card that the user has hidden does not count."""
    return os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and any(
        vendor.read_text().startswith(NVIDIA) and vendor.with_name("class").read_text().startswith(DISPLAY)
        for vendor in PCI_DEVICES.glob("*/vendor")
    )
