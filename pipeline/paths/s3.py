"""Paths on S3-compatible storage. Imported lazily, only for an s3:// URL.

universal-pathlib provides the path, fsspec the seekable file and the glob, and obstore makes the requests.
obstore's fsspec store is not used: its errors are not `OSError`s, and fsspec's `exists` reports any of them
as a missing file. The endpoint, region and credentials are resolved as the AWS command line resolves them.
"""

import math
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import UTC, datetime, timedelta
from functools import lru_cache, partial
from http.client import HTTPException
from pathlib import Path
from typing import Any, Self, override
from urllib.error import HTTPError
from urllib.parse import quote, urlsplit
from urllib.request import Request, urlopen

import botocore.session
from botocore.config import Config
from botocore.credentials import RefreshableCredentials
from botocore.exceptions import BotoCoreError, ClientError
from fsspec import AbstractFileSystem
from obstore.exceptions import BaseError, PermissionDeniedError, UnauthenticatedError
from obstore.store import S3Store
from upath import UPath

from pipeline.paths.locations import FileVersions, ForbiddenError, Url
from pipeline.paths.redaction import redact_message

DEFAULT_REGION = "us-east-1"
# The timeout for discovering a bucket's region, after which the configured one is used. A heuristic.
REGION_TIMEOUT_SECONDS = 10
# How long obstore caches temporary credentials. botocore renews them at least 10 minutes before they expire.
CREDENTIALS_TTL = timedelta(minutes=9)
# obstore's and GDAL's variables for requests without credentials.
UNSIGNED_VARIABLES = ("AWS_SKIP_SIGNATURE", "AWS_NO_SIGN_REQUEST")
ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")


# The timeout of one request. A large chunk on a slow link can need more than obstore's default of 30 s.
TIMEOUT = timedelta(minutes=10)
# obstore retries after a lost connection, a timeout, or a status of 408, 429 or 5xx, with randomized
# exponential backoff. A heuristic: these values outlast a brief outage, and report an unreachable server
# within 50 s.
RETRIES: Any = {
    "max_retries": 10,
    # No retry starts later than this after the first attempt, so it must exceed TIMEOUT. A retry reuses the
    # request's signature, which S3 accepts for 15 minutes.
    "retry_timeout": timedelta(minutes=14),
    "backoff": {"init_backoff": timedelta(seconds=0.2), "base": 4, "max_backoff": timedelta(seconds=5)},
}


# The read-ahead buffer of an open file. It combines a header's many small reads into one request, and adds
# little to the read of a chunk of several megabytes.
BUFFER_BYTES = 1 << 18
# The number of clients, each with its connections, that a process caches. It is large because every Zarr
# array has one.
CLIENT_CACHE_SIZE = 4096
ERROR_HINT = (
    "Check the bucket's name, and the AWS_* variables or profile. AWS_NO_SIGN_REQUEST=yes sends no keys."
)
# S3's limits on a multipart upload.
MIN_PART_BYTES, MAX_PART_COUNT = 5 << 20, 10_000


def _get_aws_variables() -> tuple[tuple[str, str], ...]:
    return tuple(sorted(item for item in os.environ.items() if item[0].startswith("AWS_")))


@lru_cache
def _resolve_bucket_options(bucket: str, variables: tuple[tuple[str, str], ...]) -> dict[str, Any]:
    """Return obstore's options for `bucket`, cached until the AWS_* `variables` change.

    The options always contain credentials or disable signing. Otherwise obstore would request an instance
    role, even with AWS_EC2_METADATA_DISABLED set, and fail slowly outside EC2.
    """
    environment, session = dict(variables), botocore.session.Session()
    try:
        endpoint = next(
            filter(None, map(environment.get, ENDPOINT_VARIABLES)), None
        ) or _find_profile_endpoint(session)
        is_unsigned = any(
            environment.get(name, "").lower() in ("1", "true", "yes", "on") for name in UNSIGNED_VARIABLES
        )
        options: dict[str, Any] = (
            {"skip_signature": True} if is_unsigned else _resolve_credentials(session, endpoint)
        )
    except (BotoCoreError, ClientError, ValueError) as error:
        cause = redact_message(str(error)).rstrip(".")
        raise ConnectionError(
            f"Cannot use s3://{bucket}: {cause}. Check AWS_PROFILE and its files."
        ) from None
    region = environment.get("AWS_REGION") or session.get_config_variable("region") or DEFAULT_REGION
    options["region"] = _fetch_region(endpoint or f"https://s3.{region}.amazonaws.com", bucket) or region
    return options | ({"endpoint": endpoint} if endpoint else {})


def _find_profile_endpoint(session: Any) -> str | None:
    """Return the S3 endpoint that botocore resolves from the profile, or None if it resolves AWS's own."""

    def resolve_endpoint(**options: bool) -> str:
        config = Config(signature_version=botocore.UNSIGNED, **options)
        return str(session.create_client("s3", config=config).meta.endpoint_url)

    endpoint = resolve_endpoint()
    return None if endpoint == resolve_endpoint(ignore_configured_endpoint_urls=True) else endpoint


def _resolve_credentials(session: Any, endpoint: str | None) -> dict[str, Any]:
    if endpoint and ".amazonaws.com" not in (urlsplit(endpoint).hostname or ""):
        # An instance role's credentials are invalid for another service, and must not be sent to it.
        session.get_component("credential_provider").remove("iam-role")
    if (credentials := session.get_credentials()) is None:
        return {"skip_signature": True}
    keys = credentials.get_frozen_credentials()
    if isinstance(credentials, RefreshableCredentials):
        return {"credential_provider": partial(_get_current_keys, credentials)}
    token = {"session_token": keys.token} if keys.token else {}
    return {"access_key_id": keys.access_key, "secret_access_key": keys.secret_key, **token}


def _get_current_keys(credentials: RefreshableCredentials) -> dict[str, Any]:
    """Return obstore's form of `credentials`.

    obstore's own provider needs boto3. If that is installed, rasterio imports it, which delays every command.
    """
    keys = credentials.get_frozen_credentials()
    return {
        "access_key_id": keys.access_key,
        "secret_access_key": keys.secret_key,
        "token": keys.token,
        "expires_at": datetime.now(UTC) + CREDENTIALS_TTL,
    }


def _fetch_region(endpoint: str, bucket: str) -> str | None:
    """Return the region of `bucket`, or None if `endpoint` does not report it.

    S3 includes the region in every response, even an error, but obstore does not follow it.
    """
    try:
        response = urlopen(
            Request(f"{endpoint.rstrip('/')}/{quote(bucket)}", method="HEAD"), None, REGION_TIMEOUT_SECONDS
        )
    except HTTPError as error:
        response = error
    except OSError, ValueError, HTTPException:
        return None  # The first data request will report the cause.
    with response:
        region: str | None = response.headers["x-amz-bucket-region"]
    return region


@contextmanager
def _translate_errors(url: str, hint: str) -> Iterator[None]:
    """Convert obstore's errors to `OSError`s that name `url`, end with `hint` and contain no secrets."""
    try:
        yield
    except FileNotFoundError:
        raise FileNotFoundError(f"There is no file {url}.") from None
    except BaseError as error:
        is_refused = isinstance(error, PermissionDeniedError | UnauthenticatedError)
        error_class = ForbiddenError if is_refused else ConnectionError
        raise error_class(f"Cannot use {url}: {_extract_cause(str(error))}. {hint}") from None


def _extract_cause(message: str) -> str:
    """Return the cause of the error in `message`.

    Only a response's status and code are kept, since its body may echo the signature.
    """
    if status := re.search(r"status code: (\d+[\w ]*)", message):
        code = re.search(r"<Code>(\w+)</Code>", message)
        return f"the server answered {status[1].strip()}" + (f" ({code[1]})" if code else "")
    return redact_message(message.partition("\n")[0].strip())


class ObjectFileSystem(AbstractFileSystem):  # type: ignore[misc]  # fsspec is untyped.
    """A read-only file system of BUCKET/KEY paths. It has no cache, since other processes write too."""

    protocol = "s3"

    @override
    def info(self, path: str, **_: Any) -> dict[str, Any]:
        if info := self._fetch_object_info(path):
            return info
        if next(self.iter_objects(path), None):
            return _make_directory_info(path)
        raise FileNotFoundError(f"There is no file s3://{path}.")

    @override
    def isfile(self, path: str) -> bool:
        return self._fetch_object_info(path) is not None

    @override
    def isdir(self, path: str) -> bool:
        # Test for an object first, because a user may have permission to read it but not to list its bucket.
        return not self.isfile(path) and next(self.iter_objects(path), None) is not None

    @override
    def exists(self, path: str, **_: Any) -> bool:
        return self.isfile(path) or next(self.iter_objects(path), None) is not None

    @override
    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        """List the immediate children of the prefix `path`, which is empty if it is unused."""
        bucket, key = _split_bucket_key(path)
        with _open_client(path) as client:
            listing = client.list_with_delimiter(key)
        entries = {
            prefix: _make_directory_info(f"{bucket}/{prefix}") for prefix in listing["common_prefixes"]
        }
        entries |= {entry["path"]: _make_file_info(bucket, entry) for entry in listing["objects"]}
        return [entries[name] if detail else entries[name]["name"] for name in sorted(entries.keys() - {key})]

    def iter_objects(self, path: str) -> Iterator[dict[str, Any]]:
        """Yield the `info` of each object at any depth below the prefix `path`, from one listing."""
        bucket, key = _split_bucket_key(path)
        with _open_client(path) as client:
            for page in client.list(key):
                yield from (_make_file_info(bucket, entry) for entry in page)

    @override
    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **_: Any) -> bytes:
        """Return the object at `path`, or its bytes from `start` to `end`."""
        key = _split_bucket_key(path)[1]
        with _open_client(path) as client:
            if end is None:
                return bytes(client.get(key).bytes())[start:]
            return bytes(client.get_range(key, start=start or 0, end=end)) if end > (start or 0) else b""

    def _open(self, path: str, mode: str = "rb", block_size: int | None = None, **options: Any) -> Any:
        return super()._open(path, mode, block_size or BUFFER_BYTES, **options)

    def _fetch_object_info(self, path: str) -> dict[str, Any] | None:
        bucket, key = _split_bucket_key(path)
        try:
            with _open_client(path) as client:
                return _make_file_info(bucket, client.head(key)) if key else None
        except FileNotFoundError:
            return None


class RemotePath(UPath):
    """An S3 object, or a prefix of objects."""

    __slots__ = ()

    def __new__(cls, *_segments: Any, **_: Any) -> Self:
        # UPath picks a class from a registry, which belongs to the caller's whole process.
        return object.__new__(cls)

    def __init__(self, url: Any, *segments: Any, **options: Any) -> None:
        # UPath parses "::" in its first argument as a chain of file systems, so the key is passed separately.
        bucket, _, key = str(url).removeprefix("s3://").partition("/")
        super().__init__(f"s3://{bucket}/", *filter(None, [key]), *segments, **options)

    @property
    @override
    def fs(self) -> ObjectFileSystem:
        return ObjectFileSystem()

    @property
    def key(self) -> str:
        """The path within the bucket."""
        return _split_bucket_key(self.path)[1]

    def request(self, *, as_root: bool = False) -> AbstractContextManager[S3Store]:
        """Open obstore's client of the bucket, or of this prefix if `as_root`. It raises `OSError`s."""
        return _open_client(self.path, as_root=as_root)

    def read_bytes(self) -> bytes:
        """Read the object in one request. Opening it would first request its size."""
        return self.fs.cat_file(self.path)

    def read_range(self, start: int, size: int) -> bytes:
        """Return `size` bytes from offset `start`, or fewer at the end of the object."""
        try:
            return self.fs.cat_file(self.path, start, start + size)
        except ConnectionError:
            if start < self.stat().st_size:
                raise
            return b""  # S3 refuses a range that starts past the end.

    def upload_file(self, source: Path) -> None:
        """Upload the local file `source` as this object, in at most MAX_PART_COUNT parts."""
        part_bytes = max(MIN_PART_BYTES, math.ceil(source.stat().st_size / MAX_PART_COUNT))
        with self.request() as bucket:
            bucket.put(self.key, source, chunk_size=part_bytes)

    def get_version(self) -> FileVersions:
        """Return the URL, size and ETag of this object, or of each object below this prefix."""
        objects = [self.fs.info(self.path)] if self.is_file() else self.fs.iter_objects(self.path)
        return [(f"s3://{info['name']}", info["size"], info["e_tag"]) for info in objects]

    def is_symlink(self) -> bool:
        """Return False, without a request."""
        return False

    def expand_glob(self) -> list[Self]:
        """Return the objects and prefixes that match this path as a glob pattern."""
        # fsspec refuses "**" inside a name, where a shell takes it for "*".
        pattern = "/".join(p if p == "**" else re.sub(r"\*+", "*", p) for p in self.path.split("/"))
        return [self.with_segments(f"s3://{path}") for path in self.fs.glob(pattern, on_error="raise")]


Url.register(RemotePath)


@contextmanager
def _open_client(path: str, *, as_root: bool = False) -> Iterator[S3Store]:
    bucket, key = _split_bucket_key(path)
    with _translate_errors(f"s3://{path}", ERROR_HINT):
        yield _get_client(bucket, key if as_root else None, _get_aws_variables())


@lru_cache(maxsize=CLIENT_CACHE_SIZE)
def _get_client(bucket: str, prefix: str | None, variables: tuple[tuple[str, str], ...]) -> S3Store:
    options = _resolve_bucket_options(bucket, variables)
    client_options: Any = {"allow_http": options.get("endpoint", "").startswith("http:"), "timeout": TIMEOUT}
    return S3Store(bucket, prefix=prefix, client_options=client_options, retry_config=RETRIES, **options)


def _split_bucket_key(path: str) -> tuple[str, str]:
    bucket, _, key = path.partition("/")
    return bucket, key.strip("/")


def _make_directory_info(path: str) -> dict[str, Any]:
    return {"name": path, "type": "directory", "size": 0}


def _make_file_info(bucket: str, entry: Any) -> dict[str, Any]:
    return {
        "name": f"{bucket}/{entry['path']}",
        "type": "file",
        "size": entry["size"],
        "mtime": entry["last_modified"].timestamp(),
        "e_tag": entry["e_tag"],
    }
