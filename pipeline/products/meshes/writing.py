"""Writing a mesh one batch at a time, in bounded memory. A new format needs an entry in `MESH_WRITERS`."""

import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import IO, Any, NamedTuple
from xml.sax.saxutils import quoteattr

import numpy as np

from pipeline import __version__
from pipeline.crs.systems import get_horizontal_crs, get_metre_factors
from pipeline.errors import TerrafitError
from pipeline.formats.kernels import format_rows
from pipeline.paths.outputs import check_output, open_draft
from pipeline.paths.reservation import OutputPaths
from pipeline.products.provenance import write_provenance_sidecar
from pipeline.runtime.batches import split_rows
from pipeline.spatial.columns import X, Y, Z
from pipeline.store.reference import Reference, find_z_unit
lazy from pipeline.formats.designs import DXF_UNITS, LANDXML_UNITS
lazy from pipeline.products.meshes.mesher import Mesh

ROWS_PER_WRITE = 50_000  # Bounds the memory of the formatted text.
INVALID_XML_PATTERN = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


class MeshHeader(NamedTuple):
    """What a file states about its mesh."""

    name: str
    reference: Reference
    decimals: tuple[int, int, int]  # Of x, y and z.
    tags: Mapping[str, Any]

    def find_unit_code[Code](self, metres_by_code: Mapping[Code, float]) -> Code | None:
        """Return the first key of `metres_by_code` for the map's unit, or None if it is unknown or absent."""
        is_stated = self.reference.crs or self.reference.z_unit
        unit = is_stated and find_z_unit(get_metre_factors(self.reference)[X])
        return next(
            (code for code, size in metres_by_code.items() if unit and find_z_unit(size) == unit), None
        )


def write_landxml(file: IO[bytes], batches: Iterable[Mesh], header: MeshHeader) -> None:
    """Write `batches` to `file` as one LandXML 1.2 surface, with the tags of `header` as its properties."""
    crs = header.reference.crs and get_horizontal_crs(header.reference.crs)
    if not (unit := header.find_unit_code(LANDXML_UNITS)) and crs:
        raise TerrafitError(
            f"LandXML has no unit for the {crs.axis_info[0].unit_name} of {crs.name}. Give a --to-crs in "
            "metres or feet, or write another format."
        )
    now = datetime.now()
    units = (
        f'Imperial linearUnit="{unit}" areaUnit="squareFoot" volumeUnit="cubicYard" '
        'temperatureUnit="fahrenheit" pressureUnit="inchHG"'
        if unit not in (None, "meter")
        else 'Metric linearUnit="meter" areaUnit="squareMeter" volumeUnit="cubicMeter" '
        'temperatureUnit="celsius" pressureUnit="milliBars"'
    )
    system = crs and _format_attributes(
        desc=crs.name,
        epsgCode=crs.to_epsg(min_confidence=100),
        ogcWktCode=crs.to_wkt("WKT1_GDAL") or crs.to_wkt(),
        verticalDatum=header.reference.datum,
    )
    opening_lines = [
        '<?xml version="1.0" encoding="UTF-8"?>',
        '<LandXML xmlns="http://www.landxml.org/schema/LandXML-1.2" version="1.2" '
        f'date="{now:%Y-%m-%d}" time="{now:%H:%M:%S}">',
        f"<Units><{units}/></Units>",
        *([f"<CoordinateSystem{system}/>"] if system else []),
        f'<Application name="terrafit" version="{__version__}"/>',
        f'<Surfaces>\n<Surface{_format_attributes(name=header.name)}>\n<Definition surfType="TIN">\n<Pnts>\n',
    ]
    file.write("\n".join(opening_lines).encode())
    vertex_count = 0
    # Every point precedes the first face.
    with tempfile.TemporaryFile(dir=Path(file.name).parent) as spool:
        for vertices, faces in batches:
            points = np.column_stack([vertex_count + 1 + np.arange(len(vertices)), vertices[:, [Y, X, Z]]])
            _write_rows(file, '<P id="?">? ? ?</P>\n', points, (0, *header.decimals))
            _write_rows(spool, "<F>? ? ?</F>\n", faces + 1, (0, 0, 0))
            vertex_count += len(vertices)
        file.write(b"</Pnts>\n<Faces>\n")
        spool.seek(0)
        shutil.copyfileobj(spool, file)
    properties = "".join(
        f"<Property{_format_attributes(label=k, value=v)}/>\n" for k, v in header.tags.items()
    )
    file.write(f'</Faces>\n</Definition>\n<Feature code="provenance">\n{properties}</Feature>\n'.encode())
    file.write(b"</Surface>\n</Surfaces>\n</LandXML>\n")


def write_dxf(file: IO[bytes], batches: Iterable[Mesh], header: MeshHeader) -> None:
    """Write `batches` to `file` as 3DFACE entities of DXF R12, on the layer SURFACE."""
    file.write(
        b"0\nSECTION\n2\nHEADER\n9\n$ACADVER\n1\nAC1009\n9\n$INSUNITS\n70\n%d\n0\nENDSEC\n0\nSECTION\n2\nENTITIES\n"
        % (header.find_unit_code(DXF_UNITS) or 0)
    )
    template = "0\n3DFACE\n8\nSURFACE\n" + "".join(
        f"{axis}{corner}\n?\n" for corner in "0123" for axis in "123"
    )
    # A face may use a vertex of an earlier batch, so the vertices are kept on disk.
    with tempfile.TemporaryFile(dir=Path(file.name).parent) as spool:
        for vertices, faces in batches:
            spool.write(vertices.data)
            spool.flush()
            # A triangle repeats its third corner as the fourth.
            corners = np.memmap(spool, float, "r").reshape(-1, 3)[faces[:, [0, 1, 2, 2]]]
            _write_rows(file, template, corners.reshape(-1, 12), header.decimals * 4)
    file.write(b"0\nENDSEC\n0\nEOF\n")


def write_obj(file: IO[bytes], batches: Iterable[Mesh], header: MeshHeader) -> None:
    """Write `batches` to `file` as Wavefront OBJ, in map coordinates with z up."""
    file.write(f"# terrafit {__version__}: easting, northing and elevation\n".encode())
    for vertices, faces in batches:
        _write_rows(file, "v ? ? ?\n", vertices, header.decimals)
        _write_rows(file, "f ? ? ?\n", faces + 1, (0, 0, 0))


def _write_rows(file: IO[bytes], template: str, rows: np.ndarray, decimals: tuple[int, ...]) -> None:
    """Write `template` for each of `rows` (n, k), with its k question marks replaced to these `decimals`."""
    characters = np.frombuffer(template.encode(), np.uint8)
    for start, stop in split_rows(len(rows), ROWS_PER_WRITE):
        numbers = np.rint(rows[start:stop] * 10.0 ** np.array(decimals)).astype(np.int64, order="C")
        file.write(format_rows(characters, numbers, np.array(decimals)).data)


def _format_attributes(**values: Any) -> str:
    """Return XML attributes for the `values` that are not None. Characters that XML forbids are replaced."""
    return "".join(
        f" {name}={quoteattr(INVALID_XML_PATTERN.sub('\ufffd', str(value)))}"
        for name, value in values.items()
        if value is not None
    )


MESH_WRITERS: dict[str, Callable[[IO[bytes], Iterable[Mesh], MeshHeader], None]] = {
    ".xml": write_landxml,
    ".dxf": write_dxf,
    ".obj": write_obj,
}


def plan_mesh_output(path: Path) -> OutputPaths:
    """Return the paths of the mesh `path` and of any sidecar. Raise TerrafitError if it cannot be written."""
    output = check_output(path, MESH_WRITERS)
    return OutputPaths(
        [output, *(check_output(output.with_name(n), [".json"]) for n in _list_sidecars(path))]
    )


def write_mesh(path: Path, batches: Iterable[Mesh], header: MeshHeader) -> dict[str, int]:
    """Write `batches` to `path`, and return the counts of `vertices` and `faces`.

    A failure leaves any earlier output unchanged.
    """
    counts = {"vertices": 0, "faces": 0}

    def count_batches() -> Iterator[Mesh]:
        for batch in batches:
            counts["vertices"] += len(batch.vertices)
            counts["faces"] += len(batch.faces)
            yield batch

    with open_draft(path, companions=(sidecars := _list_sidecars(path))) as draft:
        with draft.open("wb") as file:
            MESH_WRITERS[path.suffix.lower()](file, count_batches(), header)
        if sidecars:
            write_provenance_sidecar(draft, {**header.tags, "crs": header.reference.crs})
    return counts


def _list_sidecars(path: Path) -> list[str]:
    """Return the name of the file of metadata, for a format that cannot hold it."""
    return [] if path.suffix.lower() == ".xml" else [f"{path.name}.json"]
