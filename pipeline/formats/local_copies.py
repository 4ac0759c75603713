"""Reading of files that must first be copied to a local disk from an archive or a server."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pipeline.formats.source import Batch, InputChunk, Source
from pipeline.paths.archives import open_local_copy
from pipeline.paths.locations import Location
lazy from pipeline.formats.tables import read_with_attributes


@dataclass(frozen=True)
class LocalCopyChunk:
    """All the `chunks` of one file, which one task reads from a temporary copy.

    A deflated file can only be read from its start, so a task for each chunk would decompress it many times.
    """

    path: Location
    companions: Sequence[Location]
    chunks: Sequence[Any]  # Dataclasses with a `path` field.

    def read(self) -> Iterator[Batch]:
        """Copy the file, and yield the batches of every chunk."""
        with open_local_copy(self.path, self.companions) as copy:
            for chunk in self.chunks:
                yield from replace(chunk, path=copy).read()

    def read_with_attributes(self, axes: str) -> Iterator[tuple[Batch, dict[str, Any]]]:
        """Copy the file, and yield each batch with its columns other than `axes`."""
        with open_local_copy(self.path, self.companions) as copy:
            yield from read_with_attributes((replace(chunk, path=copy) for chunk in self.chunks), axes)


def open_via_local_copy(
    path: Location, companions: Sequence[Location], reader: Callable[[Path], Source]
) -> Source:
    """Open `path` and its `companions` with a `reader` that needs local files.

    A remote or archived file is copied now, and again when its points are read.
    """
    with open_local_copy(path, companions) as copy:
        source = replace(reader(copy), path=path, companions=companions)
    if copy == path:
        return source
    return replace(source, chunks=[LocalCopyChunk(path, companions, source.chunks)], select_chunks=None)


def wrap_in_local_copy(source: Source) -> Source:
    """Return `source`, changed to read from a local copy if all its chunks are in its own file."""
    if not source.path or not all(_is_chunk_of(chunk, source.path) for chunk in source.chunks):
        return source
    chunk: InputChunk = LocalCopyChunk(source.path, source.companions, source.chunks)
    return replace(source, chunks=[chunk], select_chunks=None)


def _is_chunk_of(chunk: Any, path: Location) -> bool:
    return not isinstance(chunk, LocalCopyChunk) and getattr(chunk, "path", None) == path
