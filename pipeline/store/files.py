"""The file operations of a store. Every file is written once and never modified."""

import errno
import os
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
lazy from filelock import FileLock, Timeout

from pipeline.errors import DamagedStoreError, TerrafitError
from pipeline.paths.locations import Url
from pipeline.paths.presence import exists, is_dir, is_file
from pipeline.store.resident import get_resident_arrays
lazy from pipeline.store.bucket import BucketFiles

SCRATCH = "scratch"  # for the life of one job
PENDING = "pending"  # for resuming an interrupted ingest
LOCK = "lock"
SCRATCH_MARKER = "scratch-store"  # Marks a store that its run may delete.
# These can be recomputed from the points.
DERIVED_DIRECTORIES = ("tiles", "summaries", "pages", "packs")
DIRECTORIES = ("manifests", "surveys", "constraints", *DERIVED_DIRECTORIES, PENDING, SCRATCH)
LEGACY_DIRECTORIES = ("censuses", "factors")  # Only format 1 used these.
# The errors with which Windows and some network file systems refuse to open or sync a directory.
DIRECTORY_SYNC_ERRNOS = (errno.EACCES, errno.EBADF, errno.EINVAL, errno.ENOTSUP)


@dataclass(frozen=True)
class Files:
    """A store's directory, in which each `name` is a relative path.

    A temporary store is not `durable`, and never syncs.
    """

    root: Any  # a Path or a Url
    durable: bool = True

    def __new__(cls, root: Any = None, *_args: Any, **_kwargs: Any) -> Files:
        if isinstance(root, Url):
            return super().__new__(BucketFiles)
        return super().__new__(cls)

    @classmethod
    def create_temporary(cls, parent: Path | Url | None = None, prefix: str = "terrafit-") -> Files:
        """Return an empty store in `parent`, named with `prefix`, that is deleted with the object."""
        if isinstance(parent, Url):
            files = cls(parent / f"{prefix}{uuid.uuid4().hex}", durable=False)
        else:
            files = cls(Path(tempfile.mkdtemp(prefix=prefix, dir=parent)), durable=False)
        weakref.finalize(files, Files(files.root).remove, "")
        for directory in DIRECTORIES:
            files.make_directory(directory)
        return files

    def disable_sync(self) -> Files:
        """Return a copy that never syncs, for files whose checksums suffice."""
        unsynced = copy(self)
        object.__setattr__(unsynced, "durable", False)
        return unsynced

    def get_path(self, name: str) -> Any:
        """Return the Path or Url of `name`."""
        return self.root / name

    def exists(self, name: str) -> bool:
        """Return whether `name` exists."""
        return exists(self.get_path(name))

    def list_names(self, directory: str) -> list[str]:
        """Return the names of the entries in `directory`, or none if it does not exist."""
        try:
            return [path.name for path in self.get_path(directory).iterdir()]
        except FileNotFoundError, NotADirectoryError:
            return []

    def get_modification_time(self, name: str) -> float:
        """Return when `name` was written, in seconds since the Unix epoch."""
        return float(self.get_path(name).stat().st_mtime)

    def get_free_bytes(self) -> float:
        """Return the free space on the store's file system."""
        return shutil.disk_usage(next(path for path in (self.root, *self.root.parents) if exists(path))).free

    def make_directory(self, name: str) -> None:
        """Create the directory `name` and its parents, unless they exist."""
        self.get_path(name).mkdir(parents=True, exist_ok=True)

    def read_bytes(self, name: str) -> bytes:
        """Return the content of the file `name`. Raise DamagedStoreError if it is missing."""
        try:
            return bytes(self.get_path(name).read_bytes())
        except FileNotFoundError:
            raise self.make_damage_error(f"{name} is missing") from None

    def read_text(self, name: str) -> str:
        """Return the UTF-8 text of the file `name`. Raise DamagedStoreError if it is missing or invalid."""
        try:
            return self.read_bytes(name).decode()
        except UnicodeDecodeError:
            raise self.make_damage_error(f"{name} is unreadable") from None

    def read_rows(self, name: str, spans: Sequence[tuple[int, int]], out: np.ndarray) -> None:
        """Fill `out` with the (start, stop) `spans` of rows from the raw binary file `name`."""
        view, row_bytes = out.data.cast("B"), out[0].nbytes
        try:
            with open(f"{self.root}/{name}", "rb") as file:  # noqa: PTH123 (a Path costs as much as the read)
                for start, stop in spans:
                    file.seek(start * row_bytes)
                    view = view[file.readinto(view[: (stop - start) * row_bytes]) :]
        except FileNotFoundError:
            raise self.make_damage_error(f"{name} is missing") from None
        if len(view):
            raise self.make_damage_error(f"{name} is truncated")

    def write_bytes(self, name: str, data: Any) -> None:
        """Write the buffer `data` to the file `name`, without syncing it."""
        self.get_path(name).write_bytes(data)

    def write_directory(self, name: str, contents: Mapping[str, Any]) -> None:
        """Write `contents`, buffers by file name, in order into the directory `name`, and sync them."""
        self.make_directory(name)
        for file, data in contents.items():
            self.write_bytes(f"{name}/{file}", data)
        self.sync(name)

    def create_text(self, name: str, text: str) -> bool:
        """Atomically create the file `name` with `text`. Return False, and change nothing, if it exists.

        Creating a directory is exclusive on every file system, so that reserves the name. A hard link would
        do it in one step, but exFAT and many SMB shares have none.
        """
        draft, claim = self.get_draft_path(), self.get_path(f"{SCRATCH}/claim-{name.replace('/', '-')}")
        self.write_bytes(draft, text.encode())
        self.sync(draft)
        with ExitStack() as stack:
            stack.callback(self.remove, draft)
            try:
                claim.mkdir()
            except FileExistsError:
                return False
            stack.callback(claim.rmdir)
            if self.exists(name):
                return False
            self.get_path(draft).rename(self.get_path(name))
        self._sync_path(self.get_path(name).parent)
        return True

    def get_draft_path(self, name: str | None = None, *, resumable: bool = False) -> str:
        """Return a path for work in progress on `name`: a fixed one if `resumable`, else a unique one."""
        return f"{PENDING}/{Path(name).name}" if name and resumable else f"{SCRATCH}/{uuid.uuid4().hex}"

    def publish(self, draft: str, name: str) -> None:
        """Atomically rename the synced directory `draft` to `name`, unless a duplicate task already has."""
        try:
            self.get_path(draft).rename(self.get_path(name))
        except OSError:
            if not self.exists(name):
                raise
            self.remove(draft)
        get_resident_arrays(self.root).rename_directory(draft, name)
        self._sync_path(self.get_path(name).parent)

    def sync(self, name: str) -> None:
        """Flush the file or directory tree `name` to disk."""
        if self.durable:
            for path in [*self.get_path(name).rglob("*"), self.get_path(name)]:
                self._sync_path(path)

    def remove(self, name: str) -> None:
        """Delete the file or directory tree `name`, if it exists."""
        get_resident_arrays(self.root).pop_directory(name)
        if is_file(self.get_path(name)):
            self.get_path(name).unlink(missing_ok=True)
        else:
            shutil.rmtree(self.get_path(name), ignore_errors=True)

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Hold the store's write lock. Raise TerrafitError if another job holds it."""
        try:
            lock = FileLock(self.get_path(LOCK)).acquire(blocking=False)
        except Timeout:
            raise self.make_lock_error() from None
        with lock:
            yield

    def make_lock_error(self) -> TerrafitError:
        """Return the error for a store that another job has locked."""
        return TerrafitError(f"Another job is writing to {self.root}. Try again when it ends.")

    def make_damage_error(self, problem: str) -> DamagedStoreError:
        """Return the error for `problem`, a clause that starts with the damaged file's name."""
        if problem.startswith(DERIVED_DIRECTORIES):
            remedy = f"Run `terrafit fit {self.root}` to compute it again."
        else:
            remedy = "Restore it from a copy, or ingest its surveys again into a new store."
        return DamagedStoreError(f"The store {self.root} is damaged: {problem}. {remedy}")

    def _sync_path(self, path: Path) -> None:
        if not self.durable:
            return
        is_directory = is_dir(path)
        try:
            descriptor = os.open(path, os.O_RDONLY if is_directory else os.O_RDWR)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            if not (is_directory and error.errno in DIRECTORY_SYNC_ERRNOS):
                raise
