"""The files under a URL, with retries and time-outs, and with no credential in any message."""

import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import requests

from data_shards.errors import ShardError
from data_shards.limits import MAX_FILE_BYTES
from data_shards.threads import ABANDONED

log = logging.getLogger(__name__)

PAUSES = (0.5, 2.0, 8.0)  # seconds before each further attempt
SILENCE = 15.0  # seconds with no byte from an HTTP server, after which an attempt has failed
PIECE = 1 << 18
TRANSFERS = 8  # at a time

_PACKAGES = {"https": None, "http": None, "s3": "s3fs", "gs": "gcsfs", "hf": "huggingface_hub"}


class RangesIgnored(Exception):
    """The server sends whole files only."""


class Refused(ShardError):
    """S3 and CloudFront also say so of a file that does not exist."""


class Remote:
    """A folder at `url`. Messages call it `where`."""

    def __init__(self, url: str, where: str) -> None:
        ABANDONED.clear()
        self.where, self._url = where, urlsplit(url)
        self.refusal: Refused | None = None  # the first of a file that may be absent
        scheme = self._url.scheme
        if scheme not in _PACKAGES:
            raise ShardError(f"a URL of shards starts with one of {', '.join(f'{name}://' for name in _PACKAGES)}")
        self._session = None if _PACKAGES[scheme] else requests.Session()
        if self._session:
            self._session.mount(f"{scheme}://", requests.adapters.HTTPAdapter(pool_maxsize=32 * TRANSFERS))
            return
        if "@" in self._url.netloc or self._url.query:
            raise ShardError(f"{where}: {scheme}:// takes its credentials from the environment, not from the URL")
        import fsspec

        try:
            self._files = fsspec.filesystem(scheme)
        except ImportError:
            raise ShardError(f"{scheme}:// needs a further package: pip install {_PACKAGES[scheme]}") from None

    def read(self, name: str, check: Callable[[bytes], object] = len) -> bytes | None:
        """A small file, or None if there is none. The transfer is repeated if `check` raises."""

        def transfer() -> bytes:
            check(data := b"".join(self._pieces(name, MAX_FILE_BYTES)))
            return data

        try:
            return self._retry(name, transfer)
        except Refused as refusal:
            self.refusal = self.refusal or refusal
            return None

    def part(self, name: str, start: int, size: int, intact: Callable[[bytes], bool]) -> bytes:
        def transfer() -> bytes:
            _require(intact(data := b"".join(self._pieces(name, size, start))))
            return data

        return self._needed(name, self._retry(name, transfer))

    def download(self, name: str, path: Path, intact: Callable[[Path], bool], most: float) -> None:
        """Writes a file of at most `most` bytes to `path`, which is to be trusted only if this returns."""

        def transfer() -> Path:
            with path.open("wb") as file:
                file.writelines(self._pieces(name, most))
            _require(intact(path))
            return path

        self._needed(name, self._retry(name, transfer))

    def glob(self, patterns: Sequence[str]) -> list[str]:
        """The names that match. Plain HTTP has no listing that could be trusted to be complete, and gives none."""
        if self._session:
            return []
        root = self._address("")
        start = len(self._files._strip_protocol(root).rstrip("/")) + 1
        paths = self._retry("", lambda: [path for pattern in patterns for path in self._files.glob(root + pattern)])
        return [path[start:] for path in paths or []]

    @property
    def name(self) -> str:
        return unquote(self.where.rpartition("/")[2])

    def _address(self, name: str) -> str:
        path = f"{self._url.path.rstrip('/')}/{quote(name) if self._session else name}"
        return self._url._replace(path=path, fragment="").geturl()

    def _pieces(self, name: str, most: float, start: int | None = None) -> Iterator[bytes]:
        """The file, or `most` bytes of it from `start`. Reading stops as soon as there is more."""
        span, arrived = None if start is None else (start, start + int(most)), 0
        for piece in self._over_http(name, span) if self._session else self._from_bucket(name, span):
            if (arrived := arrived + len(piece)) > most:
                raise ShardError(f"more arrives than the {most:,} bytes that are expected")
            yield piece

    def _over_http(self, name: str, span: tuple[int, int] | None) -> Iterator[bytes]:
        assert self._session
        headers = {"Range": f"bytes={span[0]}-{span[1] - 1}", "Accept-Encoding": "identity"} if span else {}
        with self._session.get(self._address(name), headers=headers, stream=True, timeout=SILENCE) as reply:
            if reply.status_code in (404, 410):
                raise FileNotFoundError
            reply.raise_for_status()
            if span and reply.status_code != 206:
                raise RangesIgnored
            yield from reply.iter_content(PIECE)

    def _from_bucket(self, name: str, span: tuple[int, int] | None) -> Iterator[bytes]:
        if span:
            yield self._files.cat_file(self._address(name), start=span[0], end=span[1])
            return
        with self._files.open(self._address(name), "rb") as file:
            while piece := file.read(64 * PIECE):
                yield piece

    def _needed[Result](self, name: str, result: Result | None) -> Result:
        if result is None:
            raise ShardError(f"{self.where}/{name} is missing")
        return result

    def _retry[Result](self, name: str, transfer: Callable[[], Result]) -> Result | None:
        """The result, or None if the file does not exist."""
        pauses, failure = list(PAUSES), f"cannot download {self.where}/{name}"
        while True:
            try:
                return transfer()
            except RangesIgnored:
                raise
            except Exception as error:  # each backend has its own types
                if self._url.scheme == "hf":
                    from data_shards._remote.hub import hub_fault

                    if fault := hub_fault(error):
                        raise ShardError(f"cannot download {self.where}: {fault}") from None
                if isinstance(error, FileNotFoundError):
                    return None
                if isinstance(error, PermissionError) or _status(error) in (401, 403):
                    raise Refused(f"{failure} ({reason(error)}); check your access") from None
                if not pauses or ABANDONED.is_set():
                    raise ShardError(f"{failure} ({reason(error)}); tried {len(PAUSES) + 1} times") from None
                log.warning("%s (%s); trying again", failure, reason(error))
            time.sleep(pauses.pop(0))


def _require(intact: bool) -> None:
    if not intact:
        raise ShardError("what arrives is cut or altered")


def _status(error: Any) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None) or getattr(error, "status", None)


def reason(error: BaseException) -> str:
    """A backend's own text is left out, since it quotes the URL with its credentials."""
    if isinstance(error, ShardError):
        return str(error)
    if status := _status(error):
        return f"HTTP status {status}"
    while (cause := error.__cause__ or error.__context__) is not None:
        error = cause
    if isinstance(error, TimeoutError):
        return "no reply"
    plain = type(error).__module__ == "builtins"  # TLS and DNS errors have numbers of their own
    return os.strerror(error.errno) if plain and isinstance(error, OSError) and error.errno else type(error).__name__
