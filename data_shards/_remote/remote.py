"""The files under a URL, through fsspec, with retries and with no credential in any message."""

import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import fsspec
from aiohttp import ClientTimeout

from data_shards.errors import ShardError
from data_shards.files import replacing

PAUSES = (0.5, 2.0, 8.0)  # seconds before each further attempt

_PACKAGES = {"https": "'fsspec[http]'", "http": "'fsspec[http]'", "s3": "s3fs", "gs": "gcsfs", "hf": "huggingface_hub"}
# aiohttp's default gives a whole transfer five minutes, however large the file.
_HTTP = {"trust_env": True, "timeout": ClientTimeout(total=None, sock_connect=30, sock_read=60)}


class Remote:
    """A folder at `url`. Messages call it `where`."""

    def __init__(self, url: str, where: str) -> None:
        self.where, self._url = where, urlsplit(url)
        scheme = self._url.scheme
        self._http = scheme in ("http", "https")
        if scheme not in _PACKAGES:
            raise ShardError(f"a URL of shards starts with one of {', '.join(f'{name}://' for name in _PACKAGES)}")
        if not self._http and ("@" in self._url.netloc or self._url.query):
            raise ShardError(f"{where}: {scheme}:// takes its credentials from the environment, not from the URL")
        try:
            self._files = fsspec.filesystem(scheme, **({"client_kwargs": _HTTP} if self._http else {}))
        except ImportError:
            raise ShardError(f"{scheme}:// needs a further package: pip install {_PACKAGES[scheme]}") from None

    def read(self, name: str, check: Callable[[bytes], object] = len) -> bytes | None:
        """A small file, or None if there is none. The transfer is repeated if `check` raises."""

        def transfer() -> bytes:
            check(data := self._files.cat_file(self._address(name)))
            return data

        return self._retry(name, transfer)

    def download(self, name: str, path: Path, intact: Callable[[Path], bool]) -> None:
        """Copy a file to `path`, where it appears only once it is `intact`."""

        def transfer() -> bool:
            with replacing(path) as partial:
                self._files.get_file(self._address(name), str(partial))
                if not intact(partial):
                    raise ShardError("what arrives is cut or altered")
            return True

        if not self._retry(name, transfer):
            raise ShardError(f"{self.where}/{name} is missing")

    def glob(self, patterns: Sequence[str]) -> list[str]:
        """The names that match. Plain HTTP has no listing that could be trusted to be complete, and gives none."""
        if self._http:
            return []
        root = self._address("")
        start = len(self._files._strip_protocol(root).rstrip("/")) + 1
        paths = self._retry("", lambda: [path for pattern in patterns for path in self._files.glob(root + pattern)])
        return [path[start:] for path in paths or []]

    @property
    def name(self) -> str:
        return unquote(self.where.rpartition("/")[2])

    def _address(self, name: str) -> str:
        path = f"{self._url.path.rstrip('/')}/{quote(name) if self._http else name}"
        return self._url._replace(path=path, fragment="").geturl()

    def _retry[Result](self, name: str, transfer: Callable[[], Result]) -> Result | None:
        """The result, or None if the file does not exist."""
        pauses = list(PAUSES)
        while True:
            try:
                return transfer()
            except FileNotFoundError:
                return None
            except Exception as error:  # each backend has its own types
                refused = isinstance(error, PermissionError) or getattr(error, "status", None) in (401, 403)
                if refused or not pauses:
                    advice = "check your access" if refused else f"tried {len(PAUSES) + 1} times"
                    raise ShardError(f"cannot download {self.where}/{name} ({_reason(error)}); {advice}") from None
            time.sleep(pauses.pop(0))


def _reason(error: Any) -> str:
    """A backend's own text is left out, since it quotes the URL with its credentials."""
    if isinstance(error, ShardError):
        return str(error)
    if status := getattr(error, "status", None):
        return f"HTTP status {status}"
    plain = isinstance(error, OSError) and (error.errno or 0) > 1  # TLS and DNS errors have numbers of their own
    return os.strerror(error.errno) if plain else type(error).__name__
