"""Files on HTTP and HTTPS servers, read with range requests. Imported lazily, only for such a URL."""

import hashlib
import io
import mimetypes
import random
import re
import ssl
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from email.utils import mktime_tz, parsedate_tz
from functools import cache, lru_cache
from http import HTTPStatus
from http.client import responses
from typing import IO, Any, NamedTuple, override
from urllib.parse import quote, unquote, urlsplit

import requests
from requests.adapters import HTTPAdapter
from urllib3.exceptions import DecodeError, HTTPError

from pipeline.errors import TerrafitError
from pipeline.paths.locations import FileVersions, ForbiddenError, ReadOnlyPath
from pipeline.paths.redaction import redact_message, redact_secrets

# The size of the first request, and of an open file's read-ahead buffer. Most headers fit in it.
BUFFER_BYTES = 1 << 14
# The number of connections to a host, and of downloaded files, that a process caches. It exceeds the number
# of concurrent reads.
CACHE_SIZE = 32
# The timeout for connecting and for each read. A slow transfer that progresses never times out.
TIMEOUT_SECONDS = 120.0
# The maximum delay before each retry, in seconds. These outlast a brief outage, and report a closed port
# within 40 s.
RETRY_DELAYS = (0.2, 0.8, 3.2, *[5.0] * 7)
RETRIED_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS, *range(500, 600))

_download_lock = threading.Lock()


class FileChangedError(TerrafitError, ConnectionError):
    """A file changed between two requests. As a ConnectionError, readers do not report it as damage."""


class _RemoteMetadata(NamedTuple):
    size: int
    tag: str
    head: bytes  # The first BUFFER_BYTES of the file.
    supports_ranges: bool
    validators: dict[str, str]  # Response headers that must not change while the file is read.


@dataclass(frozen=True)
class WebFile(ReadOnlyPath):
    """An HTTP or HTTPS URL.

    Its credentials and query are sent to the server, but omitted from `str` and `repr`.
    """

    address: str
    query: str = field(repr=False)
    login: str = field(repr=False)  # USER:PASSWORD, or empty.
    _cached_metadata: list[_RemoteMetadata] = field(
        default_factory=list, init=False, repr=False, compare=False
    )

    @classmethod
    def from_url(cls, url: str) -> WebFile:
        """Parse `url`. Raise TerrafitError if it is invalid."""
        try:
            parts = urlsplit(url)
            login, _, host = parts.netloc.rpartition("@")
            is_valid = parts.hostname and parts.port != 0
        except ValueError:
            is_valid = False
        if not is_valid:
            redacted = redact_secrets(re.sub(r"//.*@", "//", url))
            raise TerrafitError(f"{redacted} is not a valid URL. In a password, write / ? # as %2F %3F %23.")
        return cls(f"{parts.scheme}://{host}/{parts.path.strip('/')}", parts.query, unquote(login))

    def __str__(self) -> str:
        return self.address

    @property
    @override
    def name(self) -> str:
        return unquote(self.address.rpartition("/")[2])

    @property
    @override
    def parent(self) -> WebFile:
        return replace(self, address=self.address.rpartition("/")[0])

    def __truediv__(self, name: str) -> WebFile:
        return replace(self, address=f"{self.address}/{quote(name)}")

    @override
    def get_version(self) -> FileVersions:
        return [(self.address, self._get_metadata().size, self._get_metadata().tag)]

    @override
    def open(self, mode: str = "rb") -> IO[bytes]:
        return io.BufferedReader(_RangeReader(self, self._get_metadata().size), BUFFER_BYTES)

    @override
    def read_bytes(self) -> bytes:
        return self._request(lambda response: b"".join(self._stream_body(response)))

    @override
    def read_range(self, start: int, size: int) -> bytes:
        metadata = self._get_metadata()
        stop = min(start + size, metadata.size)
        if stop <= max(start, len(metadata.head)):
            return metadata.head[start:stop]
        if metadata.supports_ranges:
            return self._request(
                lambda response: self._read_partial_response(response, start, stop), (start, stop)
            )
        with _download_lock:
            copy = _download_file(self, metadata.tag)
            self._check_unchanged("size", metadata.size, copy.seek(0, io.SEEK_END))
            copy.seek(start)
            return copy.read(stop - start)

    def _get_metadata(self) -> _RemoteMetadata:
        """Fetch the metadata once. Use GET, because a URL that is signed for GET is rejected for HEAD."""
        if not self._cached_metadata:
            metadata = self._request(self._parse_partial_response, (0, BUFFER_BYTES))
            self._cached_metadata.append(metadata or self._request(self._parse_full_response))
        return self._cached_metadata[0]

    def _parse_partial_response(self, response: requests.Response) -> _RemoteMetadata | None:
        """Return the metadata in a range request's `response`, or None if ranges are unsupported."""
        if (content_range := self._parse_content_range(response)) is None:
            return None
        head = b"".join(self._stream_body(response))
        validators = _select_headers(response, "ETag") or _select_headers(response, "Last-Modified")
        return _RemoteMetadata(
            content_range[2], _make_tag(response, head), head, supports_ranges=True, validators=validators
        )

    def _parse_full_response(self, response: requests.Response) -> _RemoteMetadata:
        """Return the metadata in a full `response`. Without a valid Content-Length, measure the body."""
        blocks = self._stream_body(response)
        head = b""
        while len(head) < BUFFER_BYTES and (block := next(blocks, b"")):
            head += block
        length = "" if self._is_encoded(response) else response.headers.get("Content-Length", "")
        size = int(length) if length.isdecimal() else len(head) + sum(map(len, blocks))
        head = head[:BUFFER_BYTES]
        # A generated response has a new Last-Modified each time, so only an ETag shows a change.
        return _RemoteMetadata(
            size,
            _make_tag(response, head),
            head,
            supports_ranges=False,
            validators=_select_headers(response, "ETag"),
        )

    def _read_partial_response(self, response: requests.Response, start: int, stop: int) -> bytes:
        if content_range := self._parse_content_range(response):
            self._check_unchanged("size", self._get_metadata().size, content_range[2])
        if not content_range or content_range[:2] != (start, stop):
            raise ConnectionError(f"The server of {self} has stopped sending ranges of bytes. Try again.")
        return b"".join(self._stream_body(response))

    def _parse_content_range(self, response: requests.Response) -> tuple[int, int, int] | None:
        """Return a partial response's start, stop and file size, unless they count encoded bytes."""
        match = re.fullmatch(r"bytes (\d+)-(\d+)/(\d+)", response.headers.get("Content-Range", ""))
        if response.status_code != 206 or not match or self._is_encoded(response):
            return None
        return int(match[1]), int(match[2]) + 1, int(match[3])

    def _is_encoded(self, response: requests.Response) -> bool:
        """Whether the body must be decoded. The gzip encoding of a file named *.gz is the file itself."""
        encoding = response.headers.get("Content-Encoding", "identity").lower().removeprefix("x-")
        return encoding not in ("identity", mimetypes.guess_file_type(self.name)[1])

    def _stream_body(self, response: requests.Response) -> Iterator[bytes]:
        yield from response.raw.stream(BUFFER_BYTES << 2, decode_content=self._is_encoded(response))

    def _check_unchanged(self, name: str, expected: object, actual: object) -> None:
        if actual != expected:
            raise FileChangedError(
                f"{self} changed while it was being read: its {name} was {expected}, and is now {actual}. "
                "Run the command again, or download the file first."
            )

    def _request[Result](
        self, read: Callable[[requests.Response], Result], byte_range: tuple[int, int] | None = None
    ) -> Result:
        """GET the file or its (start, stop) `byte_range`, and return `read(response)`.

        urllib3's own retries do not cover a body that breaks off, and they log the URL's query.
        """
        for delay in (0.0, *RETRY_DELAYS):
            time.sleep(delay * random.uniform(0.5, 1))
            try:
                with self._send_request(byte_range) as response:
                    status = response.status_code
                    # An empty file has no range to send, which gives 416.
                    if response.ok or (byte_range and status == 416):
                        for name, expected in (
                            self._cached_metadata[0].validators if self._cached_metadata else {}
                        ).items():
                            actual = _select_headers(response, name).get(name, expected)
                            self._check_unchanged(name, expected, actual)
                        return read(response)
            except (requests.RequestException, HTTPError) as error:
                status, cause = 0, _describe_root_cause(error)
                if isinstance(error, ValueError | DecodeError | requests.TooManyRedirects):
                    break
            else:
                # The body may repeat the signature, so only the status is reported.
                cause = f"the server answered {status} {responses.get(status, '')}".strip()
                if status not in RETRIED_STATUSES:
                    break
        if status == 404:
            raise FileNotFoundError(f"There is no file {self}.")
        raise (ForbiddenError if status in (401, 403) else ConnectionError)(
            f"Cannot use {self}: {cause}. Check the URL, and that any signature has not expired."
        )

    def _send_request(self, byte_range: tuple[int, int] | None) -> requests.Response:
        user, _, password = self.login.encode().partition(b":")
        return _get_session().get(
            f"{self.address}?{self.query}" if self.query else self.address,
            headers={"Range": f"bytes={byte_range[0]}-{byte_range[1] - 1}"} if byte_range else {},
            auth=requests.auth.HTTPBasicAuth(user, password) if self.login else None,
            timeout=TIMEOUT_SECONDS,
            stream=True,
        )


class _RangeReader(io.RawIOBase):
    """A seekable stream that reads a `WebFile` with range requests."""

    def __init__(self, file: WebFile, size: int) -> None:
        self.file, self.size, self.position = file, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        if (position := offset + (0, self.position, self.size)[whence]) < 0:
            raise OSError("Cannot seek before the start of a file.")
        self.position = position
        return position

    def readinto(self, buffer: Any) -> int:
        data = self.file.read_range(self.position, len(buffer))
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)

    def readall(self) -> bytes:
        return self.read(max(self.size - self.position, 0)) or b""


@cache
def _get_session() -> requests.Session:
    session = requests.Session()
    session.headers["Accept-Encoding"] = "identity"
    # The system's certificates, or those of SSL_CERT_FILE, as for S3.
    session.verify = ssl.get_default_verify_paths().cafile or True
    for scheme in ("http://", "https://"):
        session.mount(scheme, HTTPAdapter(pool_maxsize=CACHE_SIZE))
    return session


def _select_headers(response: requests.Response, name: str) -> dict[str, str]:
    """Return {name: value}, or {} without that header. A weak ETag compares equal to its strong form."""
    return {name: response.headers[name].removeprefix("W/")} if name in response.headers else {}


def _make_tag(response: requests.Response, head: bytes) -> str:
    """Return a token that changes whenever the file does. `head` is its first BUFFER_BYTES."""
    # The hash distinguishes URLs that differ only in their query. Without a date the tag is random, so that
    # nothing is reused.
    date = parsedate_tz(response.headers.get("Last-Modified", ""))
    modified = (date and mktime_tz(date)) or uuid.uuid4().hex
    return response.headers.get("ETag") or f"{modified}-{hashlib.sha256(head).hexdigest()[:16]}"


def _describe_root_cause(error: BaseException) -> str:
    """Return the innermost exception's message. The outer ones repeat the URL's query."""
    while inner := error.__cause__ or error.__context__:
        if not isinstance(error, requests.RequestException | HTTPError):
            break
        error = inner
    return redact_message(str(error)).rstrip(".")


@lru_cache(maxsize=CACHE_SIZE)
def _download_file(file: WebFile, tag: str) -> IO[bytes]:  # noqa: ARG001 (part of the cache key)
    """Download `file`, whose server does not support ranges. The copy is deleted on cache eviction."""
    copy = tempfile.TemporaryFile()  # noqa: SIM115

    def write_copy(response: requests.Response) -> None:
        copy.seek(0)
        copy.truncate()
        copy.writelines(file._stream_body(response))

    file._request(write_copy)
    return copy
