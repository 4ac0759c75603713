"""A store's file operations on S3-compatible storage, where an object appears whole but cannot be renamed."""

import threading
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, override

import numpy as np
from obstore.exceptions import AlreadyExistsError, PreconditionError

from pipeline.errors import TerrafitError
from pipeline.paths.locations import Url
from pipeline.store.files import LOCK, Files

# The interval between lock renewals. A second writer is refused only after it observes one, so this is short.
RENEW_SECONDS = 2.0
# The timeout after which another writer may take an unrenewed lock. Ten renewal intervals tolerate a brief
# outage, and delay the rerun of a killed job only briefly.
LEASE_SECONDS = 20.0
# The metadata key under which a conditional put leaves a random id, by which to recognise its own object.
PUT_ID = "terrafit-put"

# The time at which this process last confirmed each lease. It is wall-clock time, which advances during a
# suspend.
_confirmed_at: dict[bytes, float] = {}


class BucketFiles(Files):
    """A store in a bucket. A directory is complete once its JSON file exists, so that is written last."""

    # The id of the lease, inside `acquire_lock`. It is pickled too, so that workers also stop when it is
    # lost.
    _lease: bytes | None = None

    @override
    def get_path(self, name: str) -> Url:
        path: Url = self.root / name
        return path

    @override
    def exists(self, name: str) -> bool:
        return self.get_path(name).is_file()

    @override
    def list_names(self, directory: str) -> list[str]:
        url = self.get_path(directory)
        return [path.rpartition("/")[2] for path in url.fs.ls(url.path, detail=False)]

    @override
    def get_modification_time(self, name: str) -> float:
        url = self.get_path(name)
        return max(
            (info["mtime"] for info in url.fs.iter_objects(url.path)), default=0
        ) or super().get_modification_time(name)

    @override
    def get_free_bytes(self) -> float:
        return float("inf")

    @override
    def make_directory(self, name: str) -> None:
        """Do nothing, as a prefix needs no creation."""

    @override
    def write_bytes(self, name: str, data: Any) -> None:
        self._require_lease()
        url = self.get_path(name)
        with url.request() as bucket:
            bucket.put(url.key, memoryview(data).cast("B"), use_multipart=False)

    @override
    def read_rows(self, name: str, spans: Sequence[tuple[int, int]], out: np.ndarray) -> None:
        url, view = self.get_path(name), out.data.cast("B")
        starts, ends = (np.transpose(spans) * out[0].nbytes).tolist()
        try:
            with url.request() as bucket:
                for data in bucket.get_ranges(url.key, starts=starts, ends=ends):
                    view[: len(data)], view = memoryview(data), view[len(data) :]
        except FileNotFoundError:
            raise self.make_damage_error(f"{name} is missing") from None
        if len(view):
            raise self.make_damage_error(f"{name} is truncated")

    @override
    def create_text(self, name: str, text: str) -> bool:
        self._require_lease(force_check=True)
        return self._put_if(name, text.encode(), "create") is not None

    @override
    def get_draft_path(self, name: str | None = None, *, resumable: bool = False) -> str:
        return name or super().get_draft_path()

    @override
    def publish(self, draft: str, name: str) -> None:
        self._require_lease()
        if draft != name:
            source, target = self.get_path(draft), self.get_path(name)
            with source.request() as bucket:
                for key in sorted(_list_keys(source), key=_is_completion_marker):
                    bucket.copy(key, target.key + key.removeprefix(source.key))
            self.remove(draft)

    @override
    def sync(self, name: str) -> None:
        """Do nothing, as an object is durable once it is written."""

    @override
    def remove(self, name: str) -> None:
        """Remove an object or a prefix, unless the lease is lost: it may then be the new holder's."""
        if not self._can_write():
            return
        url = self.get_path(name)
        keys = [url.key] if url.is_file() else _list_keys(url)
        with url.request() as bucket:
            for is_marker in (True, False):
                if group := [key for key in keys if _is_completion_marker(key) == is_marker]:
                    bucket.delete(group)

    @override
    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Hold a lease: an object that its holder keeps changing. No two clocks are compared."""
        lease, released = uuid.uuid4().bytes, threading.Event()
        tag = self._take_lease(lease)
        object.__setattr__(self, "_lease", lease)
        renewal_thread = threading.Thread(target=self._renew_lease, args=(lease, tag, released), daemon=True)
        renewal_thread.start()
        try:
            yield
        finally:
            released.set()
            renewal_thread.join()
            try:
                if self._can_write(force_check=True):
                    self.remove(LOCK)
            finally:
                object.__setattr__(self, "_lease", None)
                _confirmed_at.pop(lease, None)

    def _take_lease(self, lease: bytes) -> str:
        """Create the lock, or replace one that has stopped changing. Return its tag."""
        lock, first_tag, deadline = self.get_path(LOCK), None, time.monotonic() + LEASE_SECONDS
        while not (tag := self._put_lock(lease, "create")):
            with suppress(FileNotFoundError):
                current_tag = lock.fs.info(lock.path)["e_tag"]
                if current_tag != (first_tag := first_tag or current_tag):
                    raise self.make_lock_error()
                if time.monotonic() > deadline and (tag := self._put_lock(lease, {"e_tag": current_tag})):
                    break
            time.sleep(RENEW_SECONDS / 2)
        return tag

    def _renew_lease(self, lease: bytes, tag: str | None, released: threading.Event) -> None:
        """Keep changing the lock until it is released or lost."""
        while tag and not released.wait(RENEW_SECONDS):
            with suppress(OSError):
                # The tag is out of date if an earlier renewal was stored during an outage.
                tag = self._put_lock(lease, {"e_tag": tag}) or self._read_lease_tag(lease)

    def _put_lock(self, lease: bytes, condition: str | Mapping[str, str]) -> str | None:
        """Write the lease's id, then random bytes that change the object's tag. Return as `_put_if` does."""
        started = time.time()
        if tag := self._put_if(LOCK, lease + uuid.uuid4().bytes, condition):
            _confirmed_at[lease] = started
        return tag

    def _read_lease_tag(self, lease: bytes) -> str | None:
        """Read the lock, and return its tag if it belongs to this lease."""
        url, started = self.get_path(LOCK), time.time()
        with suppress(FileNotFoundError), url.request() as bucket:
            response = bucket.get(url.key)
            tag = response.meta["e_tag"]
            if bytes(response.bytes()).startswith(lease):
                _confirmed_at[lease] = started
                return tag
        _confirmed_at.pop(lease, None)
        return None

    def _can_write(self, *, force_check: bool = False) -> bool:
        """Return False if the lease is lost. Unless `force_check`, trust a recent confirmation."""
        if (lease := self._lease) is None:
            return True
        # Two periods, so that a writer whose renewals arrive on time makes no extra request.
        is_recent = abs(time.time() - _confirmed_at.get(lease, 0)) < 2 * RENEW_SECONDS
        return (is_recent and not force_check) or self._read_lease_tag(lease) is not None

    def _require_lease(self, *, force_check: bool = False) -> None:
        if not self._can_write(force_check=force_check):
            raise TerrafitError(
                f"This job lost its lock on {self.root}, and has stopped writing. Another job may take a "
                f"lock that is not renewed for {LEASE_SECONDS:g} s. Run this command again when it ends."
            )

    def _put_if(self, name: str, data: bytes, condition: str | Mapping[str, str]) -> str | None:
        """Write an object if the condition holds. Return its tag, or None if the condition failed.

        S3 can store a put and still answer with an error. obstore then tries again, and is refused because of
        its own object. So a failed put is read back. Ids are compared, as two writers can send equal bytes.
        """
        url, put_id = self.get_path(name), uuid.uuid4().hex
        options: dict[str, Any] = {"mode": condition, "attributes": {PUT_ID: put_id}, "use_multipart": False}
        failure = None
        try:
            with url.request() as bucket, suppress(AlreadyExistsError, PreconditionError):
                return bucket.put(url.key, data, **options)["e_tag"]
        except OSError as error:
            failure = error
        with suppress(FileNotFoundError), url.request() as bucket:
            response = bucket.get(url.key, options={"head": True})
            if response.attributes.get(PUT_ID) == put_id:
                return response.meta["e_tag"]
        if failure:
            raise failure
        return None


def _list_keys(url: Url) -> list[str]:
    return [info["name"].partition("/")[2] for info in url.fs.iter_objects(url.path)]


def _is_completion_marker(key: str) -> bool:
    return key.endswith(".json")
