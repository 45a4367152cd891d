"""Safetensors files that carry their own description and checksums, so that one rename commits all three."""

from __future__ import annotations

import hashlib
import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from safetensors import SafetensorError, safe_open

from data_shards.files import replacing
from engine.errors import NacreError
from engine.store import migrate
from engine.store.record import FORMAT_VERSION

if TYPE_CHECKING:  # a header is read without PyTorch
    from torch import Tensor


class Contents(NamedTuple):
    header: dict[str, Any]  # in today's format
    digest: str  # of the header as it is stored
    tensors: dict[str, Tensor]


def write_tensors(path: Path, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> None:
    from safetensors.torch import save_file

    on_host = {name: tensor.detach().contiguous().cpu() for name, tensor in tensors.items()}
    text = json.dumps({"format_version": FORMAT_VERSION, **header})
    metadata = {"nacre": text, "nacre_crc32": _text_crc(text), "tensors_crc32": _tensors_crc(on_host)}
    try:
        with replacing(path) as partial:
            partial.touch()
            mode = partial.stat().st_mode
            save_file(on_host, partial, metadata)
            partial.chmod(mode)  # safetensors leaves its files readable by their owner alone
    except (OSError, SafetensorError) as error:
        raise NacreError(f"cannot write {path}: {getattr(error, 'strerror', None) or error}") from error


def read(path: Path, tensors: bool = True) -> Contents:
    """Checks whatever it reads against its checksum."""
    path.open("rb").close()  # safetensors would leave the path out of the error
    try:
        with safe_open(path, "pt" if tensors else "np") as file:
            metadata = file.metadata() or {}
            stored = json.loads(text := metadata["nacre"])
            version = stored["format_version"]
            checked = version == FORMAT_VERSION or "nacre_crc32" in metadata
            if checked and metadata["nacre_crc32"] != _text_crc(text):
                raise ValueError("its header does not match its checksum")
            if version > FORMAT_VERSION:
                raise NacreError(
                    f"{path} has format {version}, but this Nacre reads up to {FORMAT_VERSION}; upgrade it"
                )
            held = file.get_tensors() if tensors else {}
        if checked and tensors and metadata["tensors_crc32"] != _tensors_crc(held):
            raise ValueError("its tensors do not match their checksum")
        header = {key: value for key, value in stored.items() if key != "format_version"}
        header = header if version == FORMAT_VERSION else migrate.header(header)
    except (SafetensorError, KeyError, ValueError, TypeError) as error:
        raise NacreError(f"{path} is damaged, or was not written by Nacre ({error})") from error
    return Contents(header, hashlib.sha256(json.dumps(stored, sort_keys=True).encode()).hexdigest(), held)


def _text_crc(text: str) -> str:
    return f"{zlib.crc32(text.encode()):08x}"


def _tensors_crc(tensors: Mapping[str, Tensor]) -> str:
    import torch

    crc = 0
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), crc)
        if tensor.numel():
            crc = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"
