"""Design surfaces from CAD: the TINs of LandXML, and the 3DFACE, polyface and MESH entities of DXF."""

import codecs
import math
import mmap
import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple
from xml.parsers import expat

import numpy as np
lazy import ezdxf.document
lazy from ezdxf.filemanagement import dxf_file_info
lazy from ezdxf.lldxf import tagger, validator
lazy from ezdxf.lldxf.const import DXFError
lazy from ezdxf.lldxf.encoding import decode_dxf_unicode
lazy from ezdxf.lldxf.types import DXFTag
lazy from ezdxf.math.triangulation import mapbox_earcut_3d
lazy from ezdxf.render.mesh import MeshBuilder

from pipeline.crs.conversion import apply_overrides, flag_valid_rows
from pipeline.crs.systems import get_horizontal_crs, get_horizontal_unit, parse_crs
from pipeline.errors import TerrafitError, emit_notice, format_count, format_name_list
from pipeline.formats.source import Batch, Source, translate_read_errors
from pipeline.paths.archives import open_local_copy
from pipeline.paths.locations import Location, get_version
from pipeline.settings import InputSettings
from pipeline.spatial.boxes import Box
from pipeline.spatial.columns import XY, X, Y, Z
from pipeline.spatial.raster import Raster, round_resolution
from pipeline.spatial.tiling import BLOCK_SIDE, TileGrid
from pipeline.spatial.tin import compute_plan_areas, interpolate_faces
from pipeline.store.reference import METRES_PER_Z_UNIT, Reference, find_z_unit, get_metres_per_unit
lazy from pipeline.formats.vectors import open_layer

DESIGN_SUFFIXES = (".xml", ".landxml", ".dxf")
MAX_FACE_COUNT = 20_000_000  # A design is held in memory, at 72 bytes a face.
# A design that is an input is sampled at this many points, or at four for each face if that is more.
MIN_SAMPLE_COUNT = 100_000
FOOT, SURVEY_FOOT = METRES_PER_Z_UNIT["ft"], METRES_PER_Z_UNIT["us-ft"]
# Metres for each `linearUnit` of LandXML besides the multiples of a metre, and for each $INSUNITS of DXF.
LANDXML_UNITS = {"meter": 1.0, "foot": FOOT, "USSurveyFoot": SURVEY_FOOT, "inch": FOOT / 12}
DXF_UNITS = {1: FOOT / 12, 2: FOOT, 4: 0.001, 5: 0.01, 6: 1.0, 7: 1000.0, 21: SURVEY_FOOT}
# Every DXF with faces matches. A POLYLINE is a mesh by its flags, in group 70.
DXF_FACE_PATTERN = re.compile(
    rb"\s(3DFACE\s|MESH\s|POLYLINE\s.{0,999}?\s70\s+(1[67]|4[89]|6[45])\s)|\AAutoCAD Binary", re.DOTALL
)
# The group code and the type of a point or a line, in a text DXF.
DXF_VECTOR_PATTERN = re.compile(rb"(?<=\s)0\s+(?:POINT|LINE|LWPOLYLINE|POLYLINE)\s")


class Design(NamedTuple):
    """The faces of a design, and what its file states about them."""

    faces: np.ndarray  # (m, 3, 3): the easting, northing and elevation of each corner.
    unit: float | None  # The length of the unit of all three, in metres.
    crs: str | None = None

    @property
    def extent(self) -> Box:
        """The bounding box of the faces."""
        return Box.from_points(self.faces.reshape(-1, 3))

    def get_scale(self, map_unit: float | None) -> float:
        """Return the factor to a map whose unit is `map_unit` metres long, or 1 if either unit is unknown.

        CAD programs call either foot a foot, so a design in feet is taken to be in the foot of its map.
        """
        if not (self.unit and map_unit) or {find_z_unit(self.unit), find_z_unit(map_unit)} <= {"ft", "us-ft"}:
            return 1.0
        return self.unit / map_unit


def read_design(path: Location, name: str | None) -> Design:
    """Return the surface `name` of the LandXML or DXF file `path`, or else all its surfaces as one.

    A surface of a DXF is a layer. The result has no faces if the file has none. Raise TerrafitError if the
    surfaces overlap and `name` is None.
    """
    with _READ_LOCK:
        return _read_version(path, name, str(get_version(path)))


_READ_LOCK = Lock()  # Concurrent tasks would each parse the file.


@lru_cache(maxsize=1)
def _read_version(path: Location, name: str | None, _version: str) -> Design:
    with open_local_copy(path) as local_path:
        surfaces, unit, crs = (_read_dxf if path.suffix.lower() == ".dxf" else _read_landxml)(local_path)
    if not all(flag_valid_rows(faces.reshape(-1, 3)).all() for faces in surfaces.values()):
        raise TerrafitError(f"{path} has a vertex that is not a finite coordinate. Export it again.")
    surfaces = {key: faces[compute_plan_areas(faces) != 0] for key, faces in surfaces.items()}
    surfaces = {key: faces for key, faces in surfaces.items() if len(faces)}
    listing = format_name_list(list(map(repr, surfaces)))
    remedy = f"Name one, as in {path.name}:NAME for --minus, or with --input-layer for an input."
    if name is not None and surfaces:
        if name not in surfaces:
            raise TerrafitError(f"{path} has no surface {name!r}, only {listing}. {remedy}")
        return Design(surfaces[name], unit, crs)
    faces = np.concatenate([np.empty((0, 3, 3)), *surfaces.values()])
    if len(surfaces) > 1:
        if _has_overlap(faces, np.repeat(np.arange(len(surfaces)), list(map(len, surfaces.values())))):
            raise TerrafitError(f"{path} has the surfaces {listing}, which overlap. {remedy}")
        emit_notice(f"The surfaces {listing} of {path.name} do not overlap, and were read as one.")
    return Design(faces, unit, crs)


def _has_overlap(faces: np.ndarray, surface_indices: np.ndarray) -> bool:
    """Return whether the centroid of any of `faces` lies on a face of another surface."""
    (x, y), labelled = faces[..., XY].mean(axis=1).T, faces.copy()
    for labels in surface_indices, -surface_indices:
        labelled[..., Z] = labels[:, None]
        if (interpolate_faces(labelled, x, y) > labels).any():
            return True
    return False


def require_faces(design: Design, path: Location) -> Design:
    """Return `design`, or raise TerrafitError if its file `path` gave no faces."""
    if not len(design.faces):
        raise TerrafitError(
            f"{path} has no visible faces that cover an area. Export the surface with its triangles: as "
            "points and faces in LandXML, or as 3DFACE, polyface or MESH entities in DXF."
        )
    return design


def _check_face_count(count: int, path: Path) -> None:
    if count > MAX_FACE_COUNT:
        raise TerrafitError(
            f"{path} has over {MAX_FACE_COUNT:,} faces or points, which is the limit for a design. Export a "
            "part of it, or export it as a GeoTIFF."
        )


def _split_quadrilaterals(corners: np.ndarray) -> np.ndarray:
    """Return the triangles of `corners` (n, 4, 3), in which a triangle repeats a corner."""
    # The diagonal of a concave face starts at its reflex corner.
    is_concave = compute_plan_areas(corners[:, :3]) * compute_plan_areas(corners[:, [0, 2, 3]]) < 0
    corners[is_concave] = np.roll(corners[is_concave], 1, axis=1)
    is_quadrilateral = (corners[:, 2] != corners[:, 3]).any(axis=1)
    return np.concatenate([corners[:, :3], corners[is_quadrilateral][:, [0, 2, 3]]])


class _LandXmlReader:
    """The handlers of Expat's events, which collect each surface without building a tree."""

    def __init__(self, path: Path) -> None:
        self.path, self.parser = path, expat.ParserCreate(namespace_separator=" ")
        self.surfaces: dict[str, np.ndarray] = {}
        self.attributes: dict[str, dict[str, str]] = {}  # Those of the latest element of each tag.
        self._text: list[str] = []
        self._point_ids, self._points, self._face_ids = array("q"), array("d"), array("q")
        self._element_count = 0
        self.parser.buffer_text = True
        self.parser.StartElementHandler, self.parser.EndElementHandler = (
            self._start_element,
            self._end_element,
        )
        self.parser.CharacterDataHandler, self.parser.EntityDeclHandler = (
            self._text.append,
            self._refuse_entity,
        )

    def _refuse_entity(self, name: str, *_: Any) -> None:
        raise TerrafitError(
            f"{self.path} declares the XML entity {name!r:.80}, and entities are not expanded. Remove its "
            "DOCTYPE."
        )

    def _start_element(self, qualified_tag: str, attributes: dict[str, str]) -> None:
        tag = qualified_tag.rpartition(" ")[2]
        if not self.attributes and tag != "LandXML":
            raise ValueError(f"its root element is {tag[:80]}")
        self.attributes[tag] = attributes
        self._text.clear()

    def _end_element(self, qualified_tag: str) -> None:
        tag = qualified_tag.rpartition(" ")[2]
        if tag == "Surface":
            self._finish_surface(self.attributes[tag].get("name", ""))
        elif tag in ("P", "F"):
            values, attributes = "".join(self._text).split(), self.attributes[tag]
            try:
                if tag == "P":
                    north, east, elevation = map(float, values)
                    self._points.extend((east, north, elevation))
                    self._point_ids.append(int(attributes.get("id", "")))
                elif attributes.get("i", "0").strip() not in ("1", "true"):
                    first, second, third, fourth = map(int, values + values[-1:] * (len(values) == 3))
                    self._face_ids.extend((first, second, third, fourth))
            except ValueError, OverflowError:
                expected = (
                    "an integer id, a northing, an easting and an elevation"
                    if tag == "P"
                    else "three or four ids"
                )
                raise TerrafitError(
                    f"Line {self.parser.CurrentLineNumber:,} of {self.path} has a <{tag}> of "
                    f"{' '.join(values)!r:.80}, which needs {expected}. Correct it, or export it again."
                ) from None
            _check_face_count(
                self._element_count + max(len(self._face_ids) // 4, len(self._point_ids)), self.path
            )

    def _finish_surface(self, name: str) -> None:
        point_ids, first_indices = np.unique(self._point_ids, return_index=True)
        face_ids = np.asarray(self._face_ids).reshape(-1, 4)
        if len(point_ids) < len(self._point_ids):
            raise ValueError(f"two points of the surface {name!r} have the same id")
        if len(missing_ids := face_ids[~np.isin(face_ids, point_ids)]):
            raise ValueError(f"the surface {name!r} has a face with the undefined point {missing_ids[0]}")
        corners = np.asarray(self._points).reshape(-1, 3)[first_indices[point_ids.searchsorted(face_ids)]]
        key = f"{name} ({len(self.surfaces) + 1})" if name in self.surfaces else name
        self.surfaces[key] = _split_quadrilaterals(corners)
        self._element_count += len(corners)
        self._point_ids, self._points, self._face_ids = array("q"), array("d"), array("q")


def _read_landxml(path: Path) -> tuple[dict[str, np.ndarray], float | None, str | None]:
    """Return the faces of each surface by name, the unit in metres, and the CRS."""
    reader = _LandXmlReader(path)
    with (
        translate_read_errors(path, "LandXML", expat.ExpatError, ValueError, LookupError),
        path.open("rb") as file,
    ):
        # Expat decodes no multi-byte encoding besides Unicode's, such as Shift_JIS.
        declaration = re.match(rb"<\?xml[^>]*encoding=.([\w.-]+)", file.peek())
        blocks = iter(file.read1, b"")
        for block in codecs.iterdecode(blocks, declaration[1].decode()) if declaration else blocks:
            reader.parser.Parse(block)
        reader.parser.Parse(b"", True)  # noqa: FBT003
    units = reader.attributes.get("Metric") or reader.attributes.get("Imperial") or {}
    unit, height_unit = (_parse_landxml_unit(units.get(key), path) for key in ("linearUnit", "elevationUnit"))
    for faces in reader.surfaces.values():
        faces[..., Z] *= Design(faces, height_unit).get_scale(unit)
    return reader.surfaces, unit, _parse_landxml_crs(reader.attributes.get("CoordinateSystem", {}), path)


def _parse_landxml_unit(name: str | None, path: Path) -> float | None:
    metres = LANDXML_UNITS.get(name) or get_metres_per_unit(name) if name else None
    if name and not metres:
        raise TerrafitError(f"{path} is in the unknown unit {name!r:.80}. Export it in metres or feet.")
    return metres


def _parse_landxml_crs(attributes: dict[str, str], path: Path) -> str | None:
    code, wkt = (attributes.get(key, "").strip() for key in ("epsgCode", "ogcWktCode"))
    # Other text, such as a PROJ string, could name a file.
    candidates = [f"EPSG:{code.upper().removeprefix('EPSG:')}"] * bool(code) + [wkt] * wkt.endswith("]")
    for text in candidates:
        try:
            if not get_horizontal_crs(text).is_geographic:
                return parse_crs(text).to_wkt()
        except TerrafitError:
            continue
    if candidates:
        emit_notice(
            f"{path.name} states {candidates[0][:80]!r}, which is no known map projection and was ignored."
        )
    return None


def _read_dxf(path: Path) -> tuple[dict[str, np.ndarray], float | None, None]:
    """Return the faces in model space by layer, and the unit in metres. A DXF states no CRS."""
    if not path.stat().st_size:
        return {}, None, None
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if not DXF_FACE_PATTERN.search(content):
            return {}, None, None
    corners: dict[str, array[float]] = defaultdict(lambda: array("d"))
    with translate_read_errors(path, "DXF", DXFError, ValueError, LookupError, TypeError, StopIteration):
        tags = tagger.tag_compiler(_divert_3dfaces(_load_dxf_tags(path), corners, path))
        document = ezdxf.document.Drawing.from_tags(tags)
        layers = _collect_faces(document.modelspace(), {}, path, corners)
    surfaces = {decode_dxf_unicode(layer): faces for layer, faces in layers.items()}
    return surfaces, DXF_UNITS.get(document.header.get("$INSUNITS", 0)), None


def _load_dxf_tags(path: Path) -> Iterator[Any]:
    if validator.is_binary_dxf_file(str(path)):
        yield from tagger.binary_tags_loader(path.read_bytes())
        return
    encoding = dxf_file_info(path).encoding
    with path.open(encoding="utf-8-sig" if encoding == "utf-8" else encoding, errors="replace") as file:
        for tag in tagger.ascii_tags_loader(file):
            # ezdxf would skip an entity whose type has trailing spaces.
            yield DXFTag(tag.code, tag.value.strip()) if tag.value.endswith(" ") else tag


def _divert_3dfaces(tags: Iterable[Any], corners: dict[str, array[float]], path: Path) -> Iterator[Any]:
    """Yield `tags` without the 3DFACE entities outside blocks, whose `corners` are appended by layer instead.

    As objects of ezdxf they would take ten times the time and memory.
    """
    # By group code: 0 starts an entity, 2 names a section and 8 a layer, and 10 to 33 are the corners.
    corner_codes = [10 * (axis + 1) + corner for corner in range(4) for axis in range(3)]
    kind, section, face_count = "", "", 0
    face: dict[int, Any] | None = None  # The values of the current 3DFACE, by group code.
    for tag in tags:
        if tag.code == 0:
            if face is not None and not (
                int(face.get(60, 0)) or int(face.get(67, 0))
            ):  # Hidden, or on paper.
                values = [float(face.get(code, 0) if code >= 30 else face[code]) for code in corner_codes[:9]]
                values += (
                    [float(face.get(code, 0)) for code in corner_codes[9:]] if 13 in face else values[6:]
                )
                corners[face.get(8, "0")].extend(values)
                _check_face_count(face_count := face_count + 1, path)
            kind = tag.value
            face = {} if kind == "3DFACE" and section == "ENTITIES" else None
        elif kind == "SECTION" and tag.code == 2:
            section = tag.value
        if face is None:
            yield tag
        else:
            face[tag.code] = tag.value


def _collect_faces(
    entities: Iterable[Any],
    blocks: dict[str, dict[str, np.ndarray]],
    path: Path,
    corners: dict[str, array[float]] | None = None,
) -> dict[str, np.ndarray]:
    """Return the triangles of the ezdxf `entities` and of any other `corners`, by layer.

    `blocks` caches the result for each block that is inserted.
    """
    corners, parts, face_count = corners or defaultdict(lambda: array("d")), defaultdict(list), 0
    for entity in entities:
        if not entity.dxf.is_supported("invisible") or entity.dxf.invisible:
            continue
        for polygon in _list_polygons(entity):
            for face in mapbox_earcut_3d(polygon) if len(polygon) > 4 else [polygon] * (len(polygon) > 2):
                corners[entity.dxf.layer].extend(value for point in (*face, face[-1])[:4] for value in point)
        if entity.dxftype() == "INSERT" and (block := entity.block()) is not None:
            if block.name not in blocks:
                blocks[block.name] = _collect_faces(block, blocks, path)
            for layer, faces in blocks[block.name].items():
                _check_face_count(face_count := face_count + entity.mcount * len(faces), path)
                for insert in entity.multi_insert() if entity.mcount > 1 else [entity]:
                    matrix = np.array(list(insert.matrix44().rows()))
                    # A block's entities on layer 0 take the layer of its reference.
                    parts[entity.dxf.layer if layer == "0" else layer].append(
                        faces @ matrix[:3, :3] + matrix[3, :3]
                    )
    for layer, values in corners.items():
        parts[layer].append(_split_quadrilaterals(np.asarray(values).reshape(-1, 4, 3)))
    return {layer: np.concatenate(arrays) for layer, arrays in parts.items()}


def _list_polygons(entity: Any) -> Iterable[Any]:
    """Return the vertices of each face of an ezdxf `entity`."""
    match entity.dxftype():
        case "3DFACE":
            return [entity.wcs_vertices()]
        case "MESH":
            return MeshBuilder.from_mesh(entity).faces_as_vertices()
        case "POLYLINE" if entity.is_poly_face_mesh or entity.is_polygon_mesh:
            return MeshBuilder.from_polyface(entity).faces_as_vertices()
    return []


@dataclass(frozen=True)
class DesignChunk:
    """A grid of samples on the faces that intersect one tile."""

    faces: np.ndarray
    raster: Raster
    corners: np.ndarray  # (k, 3): further points, which give the survey the extent of the design.

    def read(self) -> Iterator[Batch]:
        """Yield the centres of the cells that lie on a face."""
        rows, columns = self.raster.window.ranges
        x, y = map(np.ravel, np.meshgrid(self.raster.compute_x(columns), self.raster.compute_y(rows)))
        points = np.column_stack([x, y, interpolate_faces(self.faces, x, y)])
        yield Batch(np.concatenate([points[np.isfinite(points[:, Z])], self.corners]))


def _selects_faces(path: Location, layer: str | None) -> bool:
    """Return whether `layer` selects faces of the DXF file `path`. Raise TerrafitError if ambiguous."""
    if not (face_count := len(read_design(path, layer).faces)):
        return False
    if layer is None and (other_count := len(DXF_VECTOR_PATTERN.findall(path.read_bytes()))) > face_count:
        raise TerrafitError(
            f"{path} has {other_count:,} points and lines, and {format_count(face_count, 'face')}. Give "
            "the faces' layer as --input-layer, or export the points and lines alone."
        )
    return True


def open_design(path: Location, settings: InputSettings, *, needs_heights: bool = True) -> Source:
    """Open the surface of the LandXML or DXF file `path`, or else the points and lines of a DXF.

    Unless `needs_heights`, the faces of a DXF are not looked for.
    """
    is_dxf = path.suffix.lower() == ".dxf"
    if is_dxf and not (needs_heights and _selects_faces(path, settings.input_layer)):
        return open_layer(path, settings, needs_heights=needs_heights)
    design = require_faces(read_design(path, settings.input_layer), path)
    map_unit = get_horizontal_unit(apply_overrides(Reference(crs=design.crs), settings).crs)
    if is_dxf:
        # $INSUNITS is often the default of a template, and nothing here can verify it.
        if design.get_scale(map_unit) != 1:
            emit_notice(
                f"The header of {path.name} gives a unit of {design.unit:g} m, which was ignored: its "
                "coordinates were taken to be in the unit of --crs."
            )
        design = design._replace(unit=None)
    map_unit = map_unit or (design.unit and METRES_PER_Z_UNIT[find_z_unit(design.unit) or "m"])
    scale = design.get_scale(map_unit)
    faces = design.faces * (scale, scale, 1 if settings.z_unit else scale)
    chunks, row_count = _plan_samples(faces)
    reference = Reference(crs=design.crs, z_unit=find_z_unit(map_unit) if map_unit else None, positive="up")
    return Source(path.name, chunks, reference, path, row_count=row_count, faces=faces)


def _plan_samples(faces: np.ndarray) -> tuple[list[DesignChunk], int]:
    """Return the chunks that sample `faces`, and about how many points they give."""
    boxes = np.hstack([faces[..., XY].min(axis=1), faces[..., XY].max(axis=1)])
    area = np.abs(compute_plan_areas(faces)).sum()
    # The second term bounds the number of tiles that slivers cross.
    sampled_area = max(area, np.square(boxes[:, 2:] - boxes[:, :2]).sum() / BLOCK_SIDE)
    spacing = round_resolution(math.sqrt(sampled_area / max(MIN_SAMPLE_COUNT, 4 * len(faces))))
    tiles, vertices, chunks = TileGrid(spacing * BLOCK_SIDE), faces.reshape(-1, 3), list[DesignChunk]()
    corners = np.unique(
        vertices[[pick(vertices[:, axis]) for pick in (np.argmin, np.argmax) for axis in (X, Y)]], axis=0
    )
    for box in map(tiles.get_box, sorted(tiles.find_tiles_near(boxes))):
        is_near = box.intersects(boxes)
        raster = Raster.from_extent(box.intersection(Box.union(boxes[is_near])), spacing)
        chunks.append(DesignChunk(faces[is_near], raster, corners[: 0 if chunks else None]))
    return chunks, int(area / spacing**2)
