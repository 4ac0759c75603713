"""Points in an Entwine Point Tile set: an octree with one file for each node, described by ept.json."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
lazy import pyarrow as pa

from pipeline.errors import TerrafitError
from pipeline.formats.las import decode_las, has_legacy_classes
from pipeline.formats.source import (
    Batch,
    InputChunk,
    ReadWindow,
    Source,
    concatenate_batches,
    translate_read_errors,
)
from pipeline.paths.locations import Location, fetch_concurrently
from pipeline.paths.presence import is_dir, is_file
from pipeline.runtime.batches import group_by_size
from pipeline.settings import InputSettings
from pipeline.spatial.boxes import Box
from pipeline.store.reference import Reference

SUFFIXES = {"laszip": ".laz", "binary": ".bin", "zstandard": ".zst"}
TYPE_CODES = {"signed": "i", "unsigned": "u", "float": "f"}
# A node's depth and its x, y and z indices. No other text may become part of a path.
_NODE_KEY = re.compile(r"(\d\d?)-(\d{1,20})-(\d{1,20})-\d{1,20}", re.ASCII)


@dataclass(frozen=True)
class EptChunk:
    """A group of octree nodes, each of which is one file."""

    directory: Location
    suffix: str
    schema: list[dict[str, Any]]
    nodes: list[tuple[str, int]]  # The key and point count of each.

    def read(self) -> Iterator[Batch]:
        """Fetch the nodes, and yield their points as one batch."""
        paths = [self.directory / "ept-data" / f"{key}{self.suffix}" for key, _ in self.nodes]
        batches = []
        for path, content, (_, count) in zip(paths, _fetch_files(paths), self.nodes, strict=True):
            batches.append(
                decode_las(path, content) if self.suffix == ".laz" else self._decode_binary(path, content)
            )
            if len(batches[-1].points) != count:
                raise TerrafitError(
                    f"{path} holds {len(batches[-1].points):,} points, and its set's hierarchy declares "
                    f"{count:,}. Copy or export it again."
                )
        yield concatenate_batches(batches)

    def _decode_binary(self, path: Location, content: bytes) -> Batch:
        with translate_read_errors(path, "EPT", OSError, ValueError, KeyError, TypeError):
            dtype = np.dtype(
                [
                    (dimension["name"], f"<{TYPE_CODES[dimension['type']]}{dimension['size']}")
                    for dimension in self.schema
                ]
            )
            if self.suffix == ".zst":
                max_bytes = max(count for _, count in self.nodes) * dtype.itemsize
                content = pa.input_stream(pa.py_buffer(content), compression="zstd").read(max_bytes + 1)
            rows, dimensions = (
                np.frombuffer(content, dtype),
                {dimension["name"]: dimension for dimension in self.schema},
            )
            axes = [
                rows[axis] * float(dimensions[axis].get("scale", 1)) + dimensions[axis].get("offset", 0)
                for axis in "XYZ"
            ]

        def get_field(name: str, dtype: type = np.uint8) -> np.ndarray:
            return rows[name].astype(dtype) if name in dimensions else np.zeros(len(rows), dtype)

        returns = np.column_stack([get_field("ReturnNumber"), get_field("NumberOfReturns")])
        withheld = (get_field("Withheld") | get_field("ClassFlags") & 4) > 0
        classes, line_ids = get_field("Classification"), get_field("PointSourceId", np.uint16)
        return Batch(np.column_stack(axes), classes, withheld, returns=returns, line_ids=line_ids)


@dataclass(frozen=True)
class _EptChunkSequence(Sequence[InputChunk]):
    """The chunks that intersect `window`. The hierarchy can be huge, so it is read on first use."""

    directory: Location
    suffix: str
    schema: list[dict[str, Any]]
    cube: Box
    chunk_size: int
    window: ReadWindow | None = None

    def __len__(self) -> int:
        return len(self._chunks)

    def __getitem__(self, index: Any) -> Any:
        return self._chunks[index]

    @cached_property
    def _chunks(self) -> list[EptChunk]:
        counts: dict[str, int] = {}
        pending, visited = ["0-0-0-0"], set()
        while pending:
            visited.update(pending)
            paths, pending = [self.directory / "ept-hierarchy" / f"{key}.json" for key in pending], []
            for path, page in zip(paths, _fetch_files(paths), strict=True):
                with translate_read_errors(path, "EPT hierarchy", ValueError, TypeError, AttributeError):
                    for key, count in json.loads(page).items():
                        if not self._intersects_window(key):
                            continue
                        if count > 0:
                            counts[key] = int(count)
                        elif count < 0:  # The node has a page of its own.
                            if key in visited:
                                raise ValueError(f"the node {key} refers back to an earlier page")
                            pending.append(key)
        nodes = sorted(counts.items())
        partitions = group_by_size([count for _, count in nodes], self.chunk_size) if nodes else []
        return [
            EptChunk(self.directory, self.suffix, self.schema, nodes[partition.start : partition.stop])
            for partition in partitions
        ]

    def _intersects_window(self, key: str) -> bool:
        if not (match := _NODE_KEY.fullmatch(key)):
            raise ValueError("it names a node that is not of the form DEPTH-X-Y-Z")
        depth, column, row = map(int, match.groups())
        width, height = (np.subtract(self.cube[2:], self.cube[:2]) / 2.0**depth).tolist()
        west, south = self.cube.west + column * width, self.cube.south + row * height
        return not self.window or self.window.intersects(Box(west, south, west + width, south + height))


def open_ept(path: Location, settings: InputSettings) -> Source:
    """Open the EPT set at `path`, which is its directory or its ept.json."""
    path = path / "ept.json" if is_dir(path) else path
    with translate_read_errors(path, "EPT", ValueError, KeyError, TypeError, IndexError, AttributeError):
        metadata = json.loads(path.read_bytes())
        cube, extent = (
            Box(*(float(bounds[index]) for index in (0, 1, 3, 4)))
            for bounds in (metadata["bounds"], metadata.get("boundsConforming", metadata["bounds"]))
        )
        if metadata.get("hierarchyType", "json") != "json":
            raise ValueError("its hierarchy is not plain JSON")
        suffix = SUFFIXES[metadata["dataType"]]
        select_chunks = partial(
            _EptChunkSequence, path.parent, suffix, metadata["schema"], cube, settings.chunk_size
        )
        crs, point_count = (
            None if settings.crs else _parse_srs(metadata.get("srs") or {}),
            int(metadata["points"]),
        )
        reference = Reference(crs=crs, positive="up")
    # All nodes share one point format. A set without points has no root node.
    root_node = path.parent / "ept-data" / "0-0-0-0.laz"
    return Source(
        path.parent.name or path.name,
        select_chunks(),
        reference,
        path,
        row_count=point_count,
        extent=extent,
        has_classes=True,
        has_line_ids=True,
        has_legacy_classes=suffix == ".laz" and is_file(root_node) and has_legacy_classes(root_node),
        is_cloud=True,
        companions=[path.parent / "ept-hierarchy" / "0-0-0-0.json"],
        select_chunks=select_chunks,
        is_octree=True,
    )


def _parse_srs(srs: dict[str, Any]) -> str | None:
    """Return the CRS of `srs`. Its codes take precedence over its WKT only if they add a vertical system."""
    codes = "+".join(str(srs[part]) for part in ("horizontal", "vertical") if srs.get(part))
    authority_code = f"{srs.get('authority', 'EPSG')}:{codes}" if srs.get("horizontal") else None
    return authority_code if authority_code and srs.get("vertical") else srs.get("wkt") or authority_code


def _fetch_files(paths: Sequence[Location]) -> list[bytes]:
    def fetch_file(path: Location) -> bytes:
        try:
            return path.read_bytes()
        except FileNotFoundError:
            raise TerrafitError(f"{path} is missing from its EPT set. Copy the whole set again.") from None

    return fetch_concurrently(fetch_file, paths)
