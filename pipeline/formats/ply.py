"""The vertices of a PLY cloud or mesh, in text or binary. A mesh's faces are not used.

The header is parsed here, since plyfile is under the GPL. The rows go to the readers of text and of arrays.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import BinaryIO

import numpy as np

from pipeline.formats.arrays import read_values
from pipeline.formats.column_mapping import ColumnMapping, infer_role, map_columns
from pipeline.formats.source import Batch, InputChunk, Source, translate_read_errors
from pipeline.paths.locations import Location
from pipeline.runtime.batches import split_rows
from pipeline.settings import InputSettings
lazy from pipeline.formats.text import create_text_chunks
lazy from pipeline.formats.text_layout import TextLayout

BYTE_ORDERS = {"ascii": "", "binary_little_endian": "<", "binary_big_endian": ">"}
# PLY's older names for types. Its newer ones, such as float32, are also NumPy's.
LEGACY_TYPE_CODES = {
    "char": "i1",
    "uchar": "u1",
    "short": "i2",
    "ushort": "u2",
    "int": "i4",
    "uint": "u4",
    "float": "f4",
}
# The longest header accepted. Real ones have a few hundred bytes.
MAX_HEADER_BYTES = 1 << 16
# The block size of the search for the end of the vertices in a text file.
SEARCH_BYTES = 1 << 18


@dataclass
class _PlyElement:
    name: str
    count: int
    properties: list[tuple[str, str]] = field(default_factory=list)  # The name and type of each.

    def build_dtype(self, byte_order: str) -> np.dtype:
        """Return the structured dtype of one record, with `byte_order` "<", ">" or ""."""
        if any(type_name == "list" for _, type_name in self.properties):
            raise ValueError(f"its {self.name} element holds lists, which may only follow the vertices")
        fields = [
            (name, np.dtype(LEGACY_TYPE_CODES.get(type_name, type_name)).str[1:])
            for name, type_name in self.properties
        ]
        return np.dtype([(name, byte_order + code) for name, code in fields])


@dataclass(frozen=True)
class PlyChunk:
    """A run of binary vertex records that starts `offset` bytes into a file."""

    path: Location
    offset: int
    dtype: np.dtype
    vertex_count: int
    columns: ColumnMapping

    def read(self) -> Iterator[Batch]:
        """Yield the vertices as one batch."""
        vertices, names = (
            read_values(self.path, self.offset, self.dtype, self.vertex_count),
            self.dtype.names or (),
        )
        yield self.columns.build_batch(
            [vertices[names[position]] for position in self.columns.positions.values()]
        )


def open_ply(path: Location, settings: InputSettings) -> Source:
    """Open the vertices of the PLY file at `path`."""
    with translate_read_errors(path, "PLY", ValueError, TypeError), path.open("rb") as file:
        byte_order, preceding, vertices, line_count = _read_header(file)
        dtype, start = vertices.build_dtype(byte_order), file.tell()
        if byte_order:
            start += sum(element.count * element.build_dtype(byte_order).itemsize for element in preceding)
            if path.stat().st_size < start + vertices.count * dtype.itemsize:
                raise ValueError("it is shorter than its header says")
        else:
            skipped_count = sum(element.count for element in preceding)
            start, line_count = _skip_lines(file, start, skipped_count), line_count + skipped_count
            stop = _skip_lines(file, start, vertices.count)
    names = [name for name, _ in vertices.properties]
    # Colours and normals are not offered as columns, so that they are not reported as unused.
    is_candidate = [
        bool(settings.columns or name in ("x", "y", "z") or infer_role(name) == "class") for name in names
    ]
    columns = map_columns(path.name, names, is_candidate, settings)
    chunks: list[InputChunk]
    if byte_order:
        chunks = [
            PlyChunk(path, start + first * dtype.itemsize, dtype, last - first, columns)
            for first, last in split_rows(vertices.count, settings.chunk_size)
        ]
    else:
        layout = TextLayout(" ", ".", tuple(names), (True,) * len(names), line_count, is_xyz=True)
        chunks = create_text_chunks(path, layout, columns, b"\n", start, stop, settings.chunk_size)
    return Source(
        path.name,
        chunks,
        columns.reference,
        path,
        weight_role=columns.weight_role,
        first_line=line_count + 1,
        row_count=vertices.count,
        has_classes=columns.has_classes,
        has_line_ids=columns.has_line_ids,
        is_cloud=True,
    )


def _read_header(file: BinaryIO) -> tuple[str, list[_PlyElement], _PlyElement, int]:
    """Return the byte order ("" for text), the earlier elements, the vertex element and the line count."""
    header, terminator, body = file.read(MAX_HEADER_BYTES).partition(b"\nend_header")
    if not (header.removeprefix(b"\xef\xbb\xbf").startswith(b"ply") and terminator):
        raise ValueError("it has no PLY header")
    file.seek(len(header + terminator) + body.find(b"\n") + 1)
    byte_order, lines = None, header.decode(errors="replace").split("\n")
    elements: list[_PlyElement] = []
    for line in lines:
        match line.split():
            case ["format", name, _]:
                byte_order = BYTE_ORDERS.get(name)
            case ["element", name, count] if count.isdecimal():
                elements.append(_PlyElement(name, int(count)))
            case ["property", kind, *_, name] if elements:
                elements[-1].properties.append((name, kind))
            case ["element" | "property", *_]:
                raise ValueError(f"its header has the line {line.strip()!r}")
    names = [element.name for element in elements]
    if byte_order is None or "vertex" not in names:
        raise ValueError("its header lacks a format or a vertex element")
    vertex_index = names.index("vertex")
    return byte_order, elements[:vertex_index], elements[vertex_index], len(lines) + 1


def _skip_lines(file: BinaryIO, start: int, count: int) -> int:
    """Return the byte position after `count` non-blank lines from `start`."""
    file.seek(start)
    previous = b"\n"
    while count and (block := file.read(SEARCH_BYTES) or b"\n" * (previous not in b"\r\n")):
        text = np.frombuffer(previous + block, np.uint8)
        # A line ends at the first line break after any other character.
        is_break = (text == ord("\n")) | (text == ord("\r"))
        is_line_end = is_break[1:] > is_break[:-1]
        if (end_count := int(np.count_nonzero(is_line_end))) >= count:
            return start + int(np.flatnonzero(is_line_end)[count - 1]) + 1
        start, count, previous = start + len(block), count - end_count, block[-1:]
    if count:
        raise ValueError(f"it lacks {count:,} of the lines that its header declares")
    return start
