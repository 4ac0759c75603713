"""Members of zip archives, and temporary local copies for libraries that can read only local files."""

import posixpath
import shutil
import tempfile
import threading
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from compression.zstd import ZstdError
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache
from lzma import LZMAError
from pathlib import Path
from typing import IO, NamedTuple, override

from pipeline.errors import TerrafitError
from pipeline.paths.locations import FileVersions, Location, ReadOnlyPath, get_version

# An archive is rejected if its unpacked size exceeds both this many bytes and this multiple of its packed
# size. A heuristic: deflate compresses points in text 3 to 10 times, and a run of one byte about 1,000 times.
ALWAYS_ALLOWED_BYTES, MAX_EXPANSION_RATIO = 100_000_000, 100
# The number of open archives that a process caches. Each thread opens its own, so reads do not block each
# other.
ARCHIVE_CACHE_SIZE = 64
ARCHIVE_SUFFIXES = (".zip", ".gz", ".tgz", ".tar", ".7z", ".rar", ".bz2", ".xz")
COPY_BYTES = 1 << 20
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, LZMAError, ZstdError, EOFError, NotImplementedError)


class _ArchiveIndex(NamedTuple):
    zip: zipfile.ZipFile
    files: dict[str, zipfile.ZipInfo]
    directories: dict[str, set[str]]  # The immediate children of each directory.


@dataclass(frozen=True)
class ArchiveMember(ReadOnlyPath):
    """A file or directory in a zip archive."""

    archive: Location
    archive_version: str = field(repr=False)
    path: str = ""

    @classmethod
    def from_archive(cls, archive: Location) -> ArchiveMember:
        """Return the root directory of `archive`, rejecting nested archives and excessive expansion.

        The check uses the declared sizes, since zipfile unpacks no more than those.
        """
        root = cls(archive, str(get_version(archive)))
        files = root._get_index().files
        check_expansion(archive, archive.stat().st_size, sum(info.file_size for info in files.values()))
        if inner := next((name for name in files if name.lower().endswith(ARCHIVE_SUFFIXES)), None):
            raise TerrafitError(
                f"{archive} contains another archive, {inner}, and nested archives are not read. Unpack it, "
                "and give its directory."
            )
        return root

    def __str__(self) -> str:
        return f"{self.archive}/{self.path}".rstrip("/")

    @property
    @override
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    @override
    def parent(self) -> ArchiveMember:
        return replace(self, path=posixpath.dirname(self.path))

    def __truediv__(self, name: str) -> ArchiveMember:
        return replace(self, path=posixpath.normpath(posixpath.join(self.path, name)))

    @override
    def iterdir(self) -> list[ArchiveMember]:
        return [replace(self, path=path) for path in sorted(self._get_index().directories.get(self.path, ()))]

    @override
    def get_version(self) -> FileVersions:
        info = self._get_info()
        return [(str(self), info.file_size, f"crc32:{info.CRC:08x}", self.archive_version)]

    @override
    def open(self, mode: str = "rb") -> IO[bytes]:
        if (info := self._get_info()).flag_bits & 1:
            raise TerrafitError(f"{self} needs a password. Unpack the archive, and give its directory.")
        return self._get_index().zip.open(info)

    def _get_info(self) -> zipfile.ZipInfo:
        if (info := self._get_index().files.get(self.path)) is None:
            raise FileNotFoundError(f"There is no file {self}.")
        return info

    def _get_index(self) -> _ArchiveIndex:
        return _read_index(self.archive, self.archive_version, threading.get_ident())


def check_expansion(archive: Location, packed_bytes: int, unpacked_bytes: int) -> None:
    """Raise TerrafitError if `archive` expands implausibly from `packed_bytes` to `unpacked_bytes`."""
    if unpacked_bytes > max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION_RATIO * packed_bytes):
        raise TerrafitError(
            f"{archive} has {packed_bytes:,} bytes and unpacks to {unpacked_bytes:,} or more, which is over "
            f"{MAX_EXPANSION_RATIO} times its size and too much for a survey. If you trust it, "
            "unpack it first."
        )


@contextmanager
def translate_zip_errors(archive: Location) -> Iterator[None]:
    """Convert zipfile and decompression errors to a TerrafitError that names `archive`."""
    try:
        yield
    except ZIP_ERRORS as error:
        raise TerrafitError(
            f"{archive} is truncated, damaged or not a zip file that Python reads ({error}). Copy it again, "
            "or unpack it and give its directory."
        ) from None


@contextmanager
def open_local_copy(path: Location, companions: Sequence[Location] = ()) -> Iterator[Path]:
    """Yield `path` if it is local, or else a temporary copy with its `companions` beside it."""
    if isinstance(path, Path):
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="terrafit-") as directory, translate_zip_errors(path):
        for file in (path, *companions):
            with file.open("rb") as source, (Path(directory) / Path(file.name).name).open("wb") as copy:
                shutil.copyfileobj(source, copy, COPY_BYTES)
        local = Path(directory) / Path(path.name).name
        try:
            yield local
        except TerrafitError as error:
            raise type(error)(str(error).replace(str(local), str(path))) from None


@lru_cache(maxsize=ARCHIVE_CACHE_SIZE)
def _read_index(archive: Location, archive_version: str, thread_id: int) -> _ArchiveIndex:  # noqa: ARG001
    """Open and index `archive`. `archive_version` and `thread_id` serve only as cache keys."""
    zip_file = zipfile.ZipFile(archive if isinstance(archive, Path) else archive.open("rb"))
    # Some Windows programs write backslashes. No name can lead outside the archive.
    files = {
        posixpath.normpath("/" + info.filename.replace("\\", "/").lstrip("/"))[1:]: info
        for info in zip_file.infolist()
        if not info.filename.endswith(("/", "\\"))
    }
    directories = defaultdict[str, set[str]](set)
    for path in files:
        while path and path not in directories[parent := posixpath.dirname(path)]:
            directories[parent].add(path)
            path = parent
    return _ArchiveIndex(zip_file, files, directories)
