"""Validation of the paths that a command, job or Python call reads and writes."""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import NamedTuple

from pipeline.errors import TerrafitError
from pipeline.paths.locations import Location, ReadOnlyPath
from pipeline.paths.outputs import Output, check_output, has_receipt, is_unfinished, remove_drafts
from pipeline.paths.presence import exists

_is_reserved = ContextVar("is_reserved", default=False)


class OutputPaths(NamedTuple):
    """Every file or directory that writing one output creates, replaces or deletes."""

    paths: Sequence[Output]
    # Those of `paths` that may be replaced without --overwrite, such as GDAL's cache of statistics.
    replaceable: Collection[Output] = ()


def plan_file(path: Output, suffixes: Collection[str]) -> OutputPaths:
    """Return the paths of a single-file output at `path`, whose name must end in one of `suffixes`."""
    return OutputPaths([check_output(path, suffixes)])


@contextmanager
def reserve_paths(
    inputs: Iterable[Location], outputs: Sequence[OutputPaths], stores: Sequence[Output], *, overwrite: bool
) -> Iterator[None]:
    """Reject overlapping paths and existing outputs, and then run the block that writes them.

    `inputs` are the files and directories that are only read, and `outputs` and `stores` are written.
    `overwrite` permits replacing an existing output, but never an overlap. Drafts left by an interrupted
    command are deleted. A nested reservation does nothing, because the outer one covers its paths.
    """
    if _is_reserved.get():
        yield
        return
    written = [path for output in outputs for path in output.paths]
    _check_overlap(inputs, [OutputPaths([store]) for store in stores] + list(outputs))
    for output in () if overwrite else outputs:
        for path in output.paths:
            if (
                path not in output.replaceable
                and (exists(path) or path.is_symlink())
                and not (is_unfinished(path) or has_receipt(path))
            ):
                raise TerrafitError(f"{path} already exists. Give --overwrite to replace it.")
    remove_drafts(written, keep_receipts=True)
    token = _is_reserved.set(True)
    try:
        yield
    finally:
        _is_reserved.reset(token)
        # After a failure, only a file that would need --overwrite keeps its receipt.
        remove_drafts(path for output in outputs for path in output.replaceable)
    remove_drafts(written)


def _check_overlap(inputs: Iterable[Location], outputs: Sequence[OutputPaths]) -> None:
    """Refuse a written path that equals, contains or lies inside an input or a path of another output."""
    get_identity = cache(_get_identity)
    # `exact` indexes each path by its identity, and `below` by those of its ancestors. An output index of
    # None marks an input.
    exact: dict[Hashable, tuple[Location, int | None]] = {}
    below: dict[Hashable, tuple[Location, int | None]] = {}
    entries: list[tuple[Location, int | None]] = [
        (p, None) for p in inputs if not isinstance(p, ReadOnlyPath)
    ]
    entries += [(path, index) for index, output in enumerate(outputs) for path in output.paths]
    for path, index in entries:
        identity, *ancestors = _list_identities(path, get_identity)
        for other, other_index in filter(
            None, [below.get(identity), *map(exact.get, (identity, *ancestors))]
        ):
            if other_index != index:
                raise _describe_overlap(path, other, is_input=other_index is None)
        exact.setdefault(identity, (path, index))
        for ancestor in ancestors:
            below.setdefault(ancestor, (path, index))


def _list_identities(path: Location, get_identity: Callable[[Path], Hashable]) -> list[Hashable]:
    """Return the identity of `path`, followed by those of the directories above it."""
    if isinstance(path, Path):
        resolved = path.resolve()
        return list(map(get_identity, (resolved, *resolved.parents)))
    parts = tuple(str(path).rstrip("/").split("/"))
    return [parts[:count] for count in range(len(parts), 0, -1)]


def _get_identity(path: Path) -> Hashable:
    """Return a value that is equal for all names of one file, such as its links."""
    if exists(path):
        status = path.stat()
        return status.st_dev, status.st_ino
    return path if path.parent == path else (_get_identity(path.parent), path.name)


def _describe_overlap(path: Location, other: Location, *, is_input: bool) -> TerrafitError:
    if is_input:
        return TerrafitError(
            f"Cannot write {path}: it overlaps the input {other}, and no input is ever changed, even with "
            "--overwrite. Give another output."
        )
    return TerrafitError(
        f"Cannot write both {other} and {path}: the paths overlap. Give each a name of its own."
    )
