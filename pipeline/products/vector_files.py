"""Writing vector features one batch at a time, in bounded memory. `FORMATS` lists the formats."""

import json
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
lazy import pyarrow as pa
lazy import pyogrio
lazy from ezdxf.addons.r12writer import r12writer

from pipeline.crs.systems import get_horizontal_crs
from pipeline.errors import TerrafitError
from pipeline.paths.outputs import Output, check_output, locate_output, open_draft
from pipeline.paths.reservation import OutputPaths
from pipeline.products.provenance import write_provenance_sidecar

Tags = Mapping[str, Any]


class FeatureBatch(Protocol):
    """Some features of a layer."""

    @property
    def fields(self) -> dict[str, np.ndarray]:
        """An array of shape (features,) for each of the layer's fields."""

    def encode_wkb(self) -> list[bytes]:
        """Return each feature's geometry as WKB."""

    def iterate_polylines(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yield the CAD layer and the vertices (n, 3) of each line or ring, since DXF has no fields."""


class FeatureLayer(NamedTuple):
    """The one layer of a vector file."""

    name: str
    geometry_type: str  # As GDAL names it.
    field_types: Mapping[str, type]
    batches: Iterable[FeatureBatch]


def write_geopackage(path: Path, layer: FeatureLayer, crs: str | None, tags: Tags) -> None:
    """Write `layer` in `crs` to the GeoPackage `path`, with `tags` as the layer's metadata."""
    metadata = {name: str(value) for name, value in tags.items()}
    # Older readers warn about version 1.4, which adds nothing that is used here.
    _write_with_gdal(
        path, layer, "GPKG", crs=crs, layer_metadata=metadata, dataset_options={"VERSION": "1.2"}
    )
    # GDAL builds the spatial index as it closes the file, and does not report a failure.
    with _translate_gdal_errors():
        if not pyogrio.read_info(path)["capabilities"]["fast_spatial_filter"]:
            raise OSError("its spatial index could not be written")


def write_geojson(path: Path, layer: FeatureLayer, crs: str | None, tags: Tags) -> None:
    """Write `layer` in `crs` to the GeoJSON file `path`, with `tags` as its `metadata` member."""
    # JSON has no infinity, which `max_gap` may be.
    members: dict[str, Any] = {"metadata": {name: str(value) for name, value in tags.items()}}
    # A file without a CRS is read as WGS 84, and GDAL writes only a CRS that has an authority code.
    if crs and (code := get_horizontal_crs(crs).to_authority(min_confidence=100)) != ("EPSG", "4326"):
        name = "urn:ogc:def:crs:{}::{}".format(*code) if code else get_horizontal_crs(crs).to_wkt()
        members["crs"] = {"type": "name", "properties": {"name": name}}
    _write_with_gdal(
        path, layer, "GeoJSON", layer_options={"FOREIGN_MEMBERS_COLLECTION": json.dumps(members)}
    )
    # GDAL does not report a failure to flush the last buffer.
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - 16, 0))
        if file.read().splitlines()[-2:] != [b"]", b"}"]:
            raise OSError("the file is truncated")


def write_shapefile(path: Path, layer: FeatureLayer, crs: str | None, tags: Tags) -> None:
    """Write `layer` in `crs` to the shapefile `path`, and `tags` to a JSON sidecar."""
    # Most programs cannot read a shapefile of over 2 GB, so GDAL is told to stop there with an error.
    _write_with_gdal(path, layer, "ESRI Shapefile", crs=crs, layer_options={"2GB_LIMIT": "YES"})
    # GDAL does not report a failure to flush the last buffer. Bytes 24 to 27 count the file's 16-bit words.
    for part in map(path.with_suffix, (".shp", ".shx")):
        with part.open("rb") as file:
            if 2 * int.from_bytes(file.read(28)[24:]) != (size := part.stat().st_size) or not size:
                raise OSError(f"{part.name} is truncated")
    # GDAL always writes a lower-case suffix.
    path.with_suffix(".shp").rename(path)
    write_provenance_sidecar(path, tags)


def write_dxf(path: Path, layer: FeatureLayer, crs: str | None, tags: Tags) -> None:
    """Write `layer` as 3-D polylines to `path`, and `tags` to a JSON sidecar. `crs` must be planar."""
    # GDAL's own DXF writer cannot take a layer's name from a stream of batches.
    if crs and get_horizontal_crs(crs).is_geographic:
        raise TerrafitError(
            f"A DXF keeps six decimals, which is too few for the degrees of {get_horizontal_crs(crs).name}. "
            "Give a map projection with --to-crs, or write another format."
        )
    with r12writer(path) as writer:
        for features in layer.batches:
            for name, points in features.iterate_polylines():
                vertices = points.tolist()
                is_closed = vertices[0] == vertices[-1]
                writer.add_polyline(vertices[:-1] if is_closed else vertices, is_closed, name)
    write_provenance_sidecar(path, tags)


def _write_with_gdal(path: Path, layer: FeatureLayer, driver: str, **options: Any) -> None:
    # The first batch starts the tasks, which then run while GDAL and pandas are imported.
    batches = chain(list(islice(remaining := iter(layer.batches), 1)), remaining)
    failures: list[BaseException] = []
    field_types = {name: pa.from_numpy_dtype(dtype) for name, dtype in layer.field_types.items()}
    schema = pa.schema(field_types | {"geometry": pa.binary()})

    def generate_records() -> Iterator[pa.RecordBatch]:
        try:
            for features in batches:
                yield pa.record_batch([*features.fields.values(), features.encode_wkb()], schema)
        except (Exception, KeyboardInterrupt) as failure:
            # GDAL consumes the batches, and would replace a `TerrafitError` or Ctrl-C with its own error.
            failures.append(failure)

    stream = pa.RecordBatchReader.from_batches(schema, generate_records())
    with _translate_gdal_errors(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "'crs' was not provided")
        pyogrio.write_arrow(stream, path, layer.name, driver, "geometry", layer.geometry_type, **options)
    if failures:
        raise failures[0]


@contextmanager
def _translate_gdal_errors() -> Iterator[None]:
    try:
        yield
    except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError) as error:
        raise OSError(str(error)) from error


class VectorFormat(NamedTuple):
    """A vector format's writer, and the suffixes of its companion files."""

    write: Callable[[Path, FeatureLayer, str | None, Tags], None]
    # The suffixes of an output's other files, including those that other programs add, which would go stale.
    companions: tuple[str, ...] = ()


FORMATS: dict[str, VectorFormat] = {
    ".gpkg": VectorFormat(write_geopackage, (".gpkg-wal", ".gpkg-shm", ".gpkg-journal")),
    ".geojson": VectorFormat(write_geojson),
    ".shp": VectorFormat(
        write_shapefile,
        (".shx", ".dbf", ".prj", ".cpg", ".shp.json", ".qix", ".qpj", ".sbn", ".sbx", ".shp.xml"),
    ),
    ".dxf": VectorFormat(write_dxf, (".dxf.json",)),
}


def plan_vector_output(path: Path) -> OutputPaths:
    """Return the paths of the vector output `path`. Raise `TerrafitError` if one cannot be written."""
    output = check_output(path, FORMATS)
    companions = [output.with_name(name) for name in _list_companions(output)]
    return OutputPaths([output, *(check_output(file, [file.suffix.lower()]) for file in companions)])


def write_features(path: Path, layer: FeatureLayer, crs: str | None, tags: Tags) -> int:
    """Write `layer` to `path` with `crs` and `tags`, and return the number of features.

    A failure leaves any earlier output unchanged.
    """
    batch_sizes = []

    def record_batch_sizes() -> Iterator[FeatureBatch]:
        for features in layer.batches:
            batch_sizes.append(len(next(iter(features.fields.values()))))
            yield features

    with open_draft(path, companions=_list_companions(locate_output(path))) as draft:
        FORMATS[path.suffix.lower()].write(draft, layer._replace(batches=record_batch_sizes()), crs, tags)
    return sum(batch_sizes)


def _list_companions(path: Output) -> list[str]:
    """Return the names that the other files of the output at `path` may have, in either case."""
    suffix = path.suffix.lower()
    return sorted(
        {
            path.stem + variant
            for companion_suffix in FORMATS[suffix].companions
            for variant in (
                companion_suffix,
                companion_suffix.upper(),
                companion_suffix.replace(suffix, path.suffix),
            )
        }
    )
