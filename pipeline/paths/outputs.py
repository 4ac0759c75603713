"""Atomic writing of outputs, locally or on S3, so that a failure leaves no partial output.

An output is written as a hidden draft beside its path, and then renamed. Scratch stores and receipts share
the draft's prefix.

A receipt is an empty file whose name identifies one version of an output. It is written just before that
version is renamed, and deleted when the command ends. If the command is killed in between, the receipt proves
that the command wrote the output, so a rerun may replace it.
"""

import hashlib
import os
import shutil
import tempfile
import uuid
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from pipeline.errors import TerrafitError
from pipeline.paths.locations import ReadOnlyPath, Url, fetch_concurrently, parse_location
from pipeline.paths.presence import exists, is_dir, is_file

DRAFT_INFIX = ".terrafit-"
RECEIPT_SUFFIX = ".receipt"


Output = Path | Url
# S3 cannot rename a directory, so it is written at its final path and contains this file until it is
# complete.
UNFINISHED_MARKER = "terrafit-unfinished"


def get_draft_prefix(output_name: str) -> str:
    """Return the name prefix of every hidden file that belongs to the output `output_name`."""
    return f".{output_name}{DRAFT_INFIX}"


def write_receipt(output: Path, draft: Path) -> Path:
    """Record that the file or directory `draft` is about to become `output`. Return the receipt's path."""
    (receipt := _get_receipt_path(output, draft)).touch()
    return receipt


def has_receipt(output: Any) -> bool:
    """Return whether `output` is local, and exactly as an unfinished command wrote it."""
    return isinstance(output, Path) and exists(output) and exists(_get_receipt_path(output, output))


def remove_drafts(outputs: Iterable[Any], *, keep_receipts: bool = False) -> None:
    """Delete the hidden files of the local `outputs`. Each directory is listed once."""
    names_by_directory = defaultdict(set)
    for output in outputs:
        if isinstance(output, Path):
            names_by_directory[output.parent].add(f".{output.name}")
    for directory, names in names_by_directory.items():
        for path in directory.glob(f".*{DRAFT_INFIX}*"):
            if path.name.rpartition(DRAFT_INFIX)[0] not in names:
                continue
            if path.suffix != RECEIPT_SUFFIX:
                shutil.rmtree(path, ignore_errors=True)
            elif not keep_receipts:
                path.unlink(missing_ok=True)


def _get_receipt_path(output: Path, content: Path) -> Path:
    """Name the receipt by the sizes and modification times in `content`, which a rename preserves."""
    files = sorted(content.rglob("*")) if is_dir(content) else [content]
    versions = [(status.st_size, status.st_mtime_ns) for status in map(Path.stat, files)]
    digest = hashlib.sha256(repr(versions).encode()).hexdigest()[:12]
    return output.with_name(f"{get_draft_prefix(output.name)}{digest}{RECEIPT_SUFFIX}")


class OutputError(OSError):
    """An output could not be written. The message includes its path."""


def locate_output(name: Any) -> Output:
    """Return the local path or S3 URL that `name` denotes. Raise TerrafitError if it is read-only."""
    if isinstance(location := parse_location(name), ReadOnlyPath):
        raise TerrafitError(f"Cannot write {location}. Give a path on a disk, or s3://BUCKET/KEY.")
    return location


def is_unfinished(directory: Output) -> bool:
    """Return whether `directory` is a partial output on S3, which the next job may replace."""
    return isinstance(directory, Url) and is_file(directory / UNFINISHED_MARKER)


def check_output(path: Output, suffixes: Collection[str], marker_names: Collection[str] = ()) -> Output:
    """Return the location of `path`, or raise TerrafitError if it cannot be written.

    Its name must end in one of `suffixes`. An existing directory may be replaced only if it contains one of
    `marker_names`.
    """
    path = locate_output(path)
    if path.suffix.lower() not in suffixes:
        *others, last = suffixes
        choices = f"{', '.join(others)} or {last}" if others else last
        raise TerrafitError(f"Cannot write {path}: its name must end in {choices}.")
    if (
        is_dir(path)
        and not (marker_names and is_unfinished(path))
        and not any(exists(path / marker_name) for marker_name in marker_names)
    ):
        raise TerrafitError(f"Cannot write {path}: it is a directory.")
    if isinstance(path, Path):
        if not is_dir(path.parent):
            raise TerrafitError(f"Cannot write {path}: there is no directory {path.parent}.")
        if not os.access(path.parent, os.W_OK):
            raise TerrafitError(f"Cannot write {path}: the directory {path.parent} is read-only.")
    return path


@contextmanager
def open_draft(path: Output, *errors: type[Exception], companions: Collection[str] = ()) -> Iterator[Path]:
    """Yield a path in a private directory, and move whatever is written there to `path` on success.

    OSError and `errors`, the writing library's exception classes, become an OutputError that names `path`.
    `companions` are the names of sidecar files, which are moved too if they were drafted, and otherwise
    deleted.
    """
    path = locate_output(path)
    parent, prefix = path.parent if isinstance(path, Path) else None, get_draft_prefix(path.name)
    with _translate_errors(path, errors), tempfile.TemporaryDirectory(prefix=prefix, dir=parent) as directory:
        draft = Path(directory) / path.name
        yield draft
        if not exists(draft):
            return
        if isinstance(path, Path):
            _commit_draft(draft, path, companions)
        else:
            _upload(draft, path, companions)


@contextmanager
def open_draft_directory(path: Output) -> Iterator[Output]:
    """Yield an empty directory for workers to fill, which becomes `path` on success.

    On S3 this is `path` itself, unless that contains a finished output, which is kept until the new one is
    complete.
    """
    if isinstance(path := locate_output(path), Path):
        with open_draft(path) as draft:
            draft.mkdir()
            yield draft.absolute()
    elif is_unfinished(path) or not is_dir(path):
        with _overwrite_prefix(path):
            yield path
    else:
        with _overwrite_prefix(sibling := path.with_name(f".{path.name}.draft")):
            yield sibling
        with _overwrite_prefix(path), path.request() as bucket:
            keys = _list_keys(sibling)
            fetch_concurrently(lambda key: bucket.copy(key, path.key + key.removeprefix(sibling.key)), keys)
            bucket.delete(keys)


@contextmanager
def _overwrite_prefix(directory: Url) -> Iterator[None]:
    """Empty `directory` on S3, and mark it as unfinished until the block succeeds."""
    write_file(directory, UNFINISHED_MARKER, b"")
    with directory.request() as bucket:
        bucket.delete([key for key in _list_keys(directory) if key != (directory / UNFINISHED_MARKER).key])
    yield
    with directory.request() as bucket:
        bucket.delete((directory / UNFINISHED_MARKER).key)


def _list_keys(directory: Url) -> list[str]:
    with directory.request() as bucket:
        return [entry["path"] for page in bucket.list(directory.key) for entry in page]


def write_file(directory: Output, name: str, data: bytes) -> None:
    """Write `data` atomically to the file `name` in a `directory` from `open_draft_directory`.

    Two tasks may write the same file concurrently.
    """
    if isinstance(directory, Path):
        (temporary := directory.with_name(uuid.uuid4().hex)).write_bytes(data)
        (directory / name).parent.mkdir(exist_ok=True)
        temporary.replace(directory / name)
    else:
        with directory.request() as bucket:
            bucket.put((directory / name).key, data, use_multipart=False)


def _upload(draft: Path, path: Url, companions: Collection[str]) -> None:
    """Upload `draft` and its drafted `companions`, and delete the other companions of `path`."""
    for name in (*companions, path.name):
        source, target = draft.with_name(name), path.with_name(name)
        with target.request() as bucket:
            if exists(source):
                target.upload_file(source)
            elif is_file(target):
                bucket.delete(target.key)


def _commit_draft(draft: Path, path: Path, companions: Collection[str]) -> None:
    """Rename `draft` and its drafted `companions` to `path` and its companions. Roll back on failure.

    The old main file is moved first and the new one last, so no reader sees a mixture of versions.
    """
    drafted = [name for name in companions if exists(draft.with_name(name))]
    existing = [name for name in companions if exists(path.with_name(name))]
    # A single file is replaced atomically.
    displaced = [path.name, *existing] if drafted or existing or is_dir(draft) else []
    moves = [(path.with_name(name), draft.with_name(f"old-{name}")) for name in displaced]
    moves += [(draft.with_name(name), path.with_name(name)) for name in (*drafted, path.name)]
    with ExitStack() as rollback:
        for name in (*drafted, path.name):
            rollback.callback(
                write_receipt(path.with_name(name), draft.with_name(name)).unlink, missing_ok=True
            )
        for source, target in moves:
            # On a case-insensitive file system, a file may be listed twice.
            if exists(source):
                source.replace(target)
                rollback.callback(target.replace, source)
        rollback.pop_all()


@contextmanager
def _translate_errors(path: Output, errors: tuple[type[Exception], ...]) -> Iterator[None]:
    """Convert OSError and `errors` to an OutputError that names `path`."""
    caught: tuple[type[Exception], ...] = (OSError, *errors)
    try:
        yield
    except ConnectionError, OutputError:
        raise
    except caught as error:
        cause = getattr(error, "strerror", None) or str(error.__cause__ or error).rstrip(".")
        raise OutputError(
            f"Cannot write {path}: {cause}. If its disk is full, free some space and run the same "
            "command again."
        ) from None
