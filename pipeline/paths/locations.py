"""The location of an input or a store: a local path, an S3 or HTTP URL, or a member of an archive."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, NamedTuple, Self

lazy from zarr.storage import ObjectStore

from pipeline.errors import TerrafitError
from pipeline.paths.presence import is_dir, is_file
from pipeline.paths.redaction import redact_secrets
lazy from pipeline.paths.s3 import RemotePath
lazy from pipeline.paths.web import WebFile

if TYPE_CHECKING:
    Url = RemotePath
else:

    class Url(ABC):  # noqa: B024
        """A virtual base class of `s3.RemotePath`, for `isinstance`.

        A local run therefore need not import that module.
        """


# One tuple for each file: its full name, its size in bytes, and values that change whenever it is modified.
type FileVersions = list[tuple[Any, ...]]


class FileStat(NamedTuple):
    """The part of `os.stat_result` that readers use."""

    st_size: int


class ReadOnlyPath(ABC):
    """The subset of `Path` that readers use, for a file on an HTTP server or in an archive."""

    @property
    @abstractmethod
    def name(self) -> str:
        """The final component of the path."""

    @property
    @abstractmethod
    def parent(self) -> Self:
        """The containing directory."""

    @abstractmethod
    def __truediv__(self, name: str) -> Self: ...

    @abstractmethod
    def open(self, mode: str = "rb") -> Any:
        """Open the file for binary reading. `mode` exists for compatibility with `Path.open`."""

    @abstractmethod
    def get_version(self) -> FileVersions:
        """Return [(full name, size in bytes, change token, ...)], or raise FileNotFoundError."""

    @property
    def suffix(self) -> str:
        """The extension of `name`, including its dot."""
        return PurePosixPath(self.name).suffix

    @property
    def stem(self) -> str:
        """`name` without its extension."""
        return PurePosixPath(self.name).stem

    def stat(self) -> FileStat:
        """Return the file's size, or raise FileNotFoundError."""
        return FileStat(self.get_version()[0][1])

    def is_file(self) -> bool:
        """Return whether this is an existing file."""
        try:
            return bool(self.get_version())
        except FileNotFoundError:
            return False

    def iterdir(self) -> list[Self]:
        """Return the directory's entries, or an empty list if it cannot be listed."""
        return []

    def is_dir(self) -> bool:
        """Return whether this is a directory with at least one entry."""
        return bool(self.iterdir())

    def exists(self) -> bool:
        """Return whether this is an existing file or directory."""
        return self.is_file() or self.is_dir()

    def is_symlink(self) -> bool:
        """Return False, since these locations have no symbolic links."""
        return False

    def resolve(self) -> Self:
        """Return this path, which is already absolute."""
        return self

    def read_bytes(self) -> bytes:
        """Return the whole content of the file."""
        with self.open() as file:
            data: bytes = file.read()
        return data

    def read_range(self, start: int, size: int) -> bytes:
        """Return `size` bytes from offset `start`, or fewer at the end of the file."""
        return _seek_and_read(self, start, size)


Location = Path | Url | ReadOnlyPath

# The limit for each task. A heuristic: browsers open about as many connections to one server.
MAX_CONCURRENT_FETCHES = 6


def parse_location(value: Any) -> Location:
    """Return the local path or URL that `value`, a string or path, denotes. A location passes through."""
    if isinstance(value, Url | ReadOnlyPath):
        return value
    # A URL may have passed through `Path`, which collapses its two slashes into one.
    text = os.fspath(value)
    if match := re.fullmatch(r"s3:/+([^/@]+)(?:/+(.*?))?/*", text):
        return RemotePath(f"s3://{match[1]}/{match[2] or ''}", protocol="s3")
    if match := re.fullmatch(r"(https?):/+(.+)", text, re.IGNORECASE):
        return WebFile.from_url(f"{match[1].lower()}://{match[2]}")
    if re.match(r"(s3|gs|az|abfss?|ftp):/", text):
        raise TerrafitError(
            f"Cannot use {redact_secrets(text)}: terrafit reads http://, https:// and s3://BUCKET/KEY, and "
            "takes the credentials for S3 from the AWS_* variables or a profile."
        )
    return Path(value).expanduser()


def get_version(location: Location) -> FileVersions:
    """Return the name, size and change tokens of the file at `location`, or of each file below it."""
    if not isinstance(location, Path):
        return location.get_version()
    paths = sorted(filter(is_file, location.rglob("*"))) if is_dir(location) else [location]
    # A copy can preserve a file's mtime, but not its ctime.
    return [(str(p), s.st_size, s.st_mtime_ns, s.st_ctime_ns) for p in paths for s in [p.stat()]]


def is_present(location: Location) -> bool:
    """Return whether an optional file exists at `location`.

    A server that denies listing responds "forbidden" for a missing file, so that counts as absent.
    """
    try:
        return is_file(location)
    except ForbiddenError:
        return False


class ForbiddenError(ConnectionError):
    """The server rejected a request as unauthenticated or unauthorized."""


def read_range(location: Location, start: int, size: int) -> bytes:
    """Return `size` bytes of `location` from offset `start`, or fewer at its end. Fetch no other bytes."""
    return (
        _seek_and_read(location, start, size)
        if isinstance(location, Path)
        else location.read_range(start, size)
    )


def fetch_concurrently[Result](fetch: Callable[[Any], Result], items: Iterable[Any]) -> list[Result]:
    """Return `fetch(item)` for each of `items`, in order, using threads to hide network latency."""
    with ThreadPoolExecutor(MAX_CONCURRENT_FETCHES) as pool:
        return list(pool.map(fetch, items))


def _seek_and_read(location: Location, start: int, size: int) -> bytes:
    with location.open("rb") as file:
        file.seek(start)
        return file.read(size)


def to_arrow_source(location: Location) -> Any:
    """Return `location` as a path or an open file that PyArrow can read."""
    return location if isinstance(location, Path) else location.open("rb")


def to_zarr_store(location: Location) -> Any:
    """Return `location` as a path or a read-only store that Zarr can open."""
    if not isinstance(location, Url):
        return location
    with location.request(as_root=True) as prefix:
        return ObjectStore(prefix, read_only=True)
