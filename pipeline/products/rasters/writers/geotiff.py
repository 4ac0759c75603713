"""Write cloud-optimised GeoTIFFs, with their tags and sidecar files."""

import struct
import tempfile
from html import escape
from pathlib import Path
from xml.etree import ElementTree

import rasterio
from PIL.TiffTags import DOUBLE, SHORT

from pipeline.crs.systems import ELLIPSOID, complete_reference, get_horizontal_crs, parse_crs
from pipeline.paths.outputs import Output, open_draft
from pipeline.paths.presence import exists
from pipeline.products.rasters.evaluation import BandStatistics, Evaluation
from pipeline.products.rasters.product import CF_UNITS, CHUNK_SIDE, Product
from pipeline.products.rasters.writers import cog_layout
from pipeline.products.rasters.writers.cog_layout import TAG_NUMBERS, Tags
from pipeline.products.rasters.writers.pyramid import Pyramid
from pipeline.store.reference import UNIT_NAMES, Reference

KEY_DIRECTORY_TAG, DOUBLE_PARAMS_TAG = TAG_NUMBERS["GeoKeyDirectoryTag"], TAG_NUMBERS["GeoDoubleParamsTag"]
COORDINATE_EPOCH_KEY = 5120


SUFFIXES = (".tif", ".tiff")
# The size of GDAL's block cache. The default is 5% of the machine's memory, which no budget includes.
CACHE_MEGABYTES = 128
SIDECAR_SUFFIX = ".aux.xml"  # GDAL stores a CRS in this file if GeoKeys cannot represent it.
GDAL_SIDECAR_SUFFIXES = (SIDECAR_SUFFIX, ".ovr")


def _add_coordinate_epoch(tags: Tags, sidecar: Path, epoch: float) -> None:
    """Add the decimal year `epoch` to the GeoKeys in `tags`, and to `sidecar`, whose SRS overrides them.

    rasterio has no call that sets the coordinate epoch.
    """
    if KEY_DIRECTORY_TAG in tags:
        header, *keys = struct.iter_unpack("<4H", tags[KEY_DIRECTORY_TAG][1])
        doubles = tags.get(DOUBLE_PARAMS_TAG, (DOUBLE, b""))[1]
        keys.append((COORDINATE_EPOCH_KEY, DOUBLE_PARAMS_TAG, 1, len(doubles) // 8))
        rows = [(*header[:3], len(keys)), *sorted(keys)]
        tags[KEY_DIRECTORY_TAG] = SHORT, b"".join(struct.pack("<4H", *row) for row in rows)
        tags[DOUBLE_PARAMS_TAG] = DOUBLE, doubles + struct.pack("<d", epoch)
    if exists(sidecar):
        document = ElementTree.parse(sidecar)
        for element in document.findall("SRS"):
            element.set("coordinateEpoch", str(epoch))
        document.write(sidecar, encoding="utf-8")


def write_geotiff(path: Output, evaluation: Evaluation, *, even_if_empty: bool = True) -> bool:
    """Write `evaluation` to `path`, and return whether a file was written.

    Tasks compress the chunks and overviews, which are concatenated here. A raster with no values is written
    only if `even_if_empty`.
    """
    sidecar_names, product = list_sidecars(path), evaluation.product
    with (
        open_draft(path, companions=sidecar_names) as draft,
        tempfile.TemporaryFile(dir=draft.parent) as spool,
    ):
        pyramid = Pyramid(product, spool)
        if not (pyramid.build(evaluation) or even_if_empty):
            return False
        levels = pyramid.list_levels()
        header = cog_layout.build_header(
            _build_tiff_tags(draft, product, evaluation.statistics.finalize()), levels
        )
        with draft.open("wb") as file:
            file.write(header)
            file.writelines(pyramid.read_chunks())
        if draft.stat().st_size != len(header) + sum(level.chunk_sizes.sum() for level in levels):
            raise OSError("the file is truncated")
    return True


def list_sidecars(path: Output) -> list[str]:
    """Return the names of the files in which GDAL stores the CRS, statistics and overviews of `path`."""
    return [path.name + suffix for suffix in GDAL_SIDECAR_SUFFIXES]


def configure_gdal() -> rasterio.Env:
    """Return a GDAL environment with a bounded block cache, sidecar files and compound CRSs."""
    return rasterio.Env(
        GDAL_CACHEMAX=CACHE_MEGABYTES << 20, GDAL_PAM_ENABLED=True, GTIFF_REPORT_COMPD_CS=True
    )


def _build_tiff_tags(
    draft: Path, product: Product, statistics: list[BandStatistics | None]
) -> cog_layout.Tags:
    """Write a one-cell template of `product` to `draft`, and return its tags. Any sidecar is kept."""
    with configure_gdal():
        _write_template(draft, product, statistics)
        try:
            tags = cog_layout.parse_tags(draft.read_bytes())
        except struct.error, KeyError:  # GDAL can report success after it has run out of disk.
            raise OSError("the file is truncated") from None
        if (crs := product.reference.crs) and len(parse_crs(crs).axis_info) > 2:
            with rasterio.open(draft) as template:
                written_crs = template.crs and template.crs.to_wkt(version="WKT2_2019")
            if _parse_vertical_reference(written_crs) != _parse_vertical_reference(crs):
                draft.with_name(draft.name + SIDECAR_SUFFIX).write_text(
                    f"<PAMDataset><SRS>{escape(crs, quote=False)}</SRS></PAMDataset>\n", encoding="utf-8"
                )
    if epoch := product.reference.epoch:
        _add_coordinate_epoch(tags, draft.with_name(draft.name + SIDECAR_SUFFIX), epoch)
    return tags


def _write_template(path: Path, product: Product, statistics: list[BandStatistics | None]) -> None:
    layers = product.layers
    profile = {
        "driver": "GTiff",
        "height": 1,
        "width": 1,
        "count": len(layers),
        "dtype": "float32",
        "nodata": product.nodata,
        "crs": _get_geokey_crs(product.reference),
        "transform": rasterio.Affine(*product.raster.transform),
        "tiled": True,
        "blockxsize": CHUNK_SIDE,
        "blockysize": CHUNK_SIDE,
        "sparse_ok": True,
        "compress": "deflate",
        "predictor": 3,
        "interleave": "pixel",
        "endianness": "little",
    }
    with rasterio.open(path, "w", **profile) as output:
        output.descriptions = tuple(map(product.get_title, layers))
        output.units = tuple(get_band_unit(product, layer) for layer in layers)
        output.update_tags(**product.tags)
        for band, (layer, band_statistics) in enumerate(zip(layers, statistics, strict=True), 1):
            output.update_tags(band, **build_band_tags(product, layer, band_statistics))


def _get_geokey_crs(reference: Reference) -> str | None:
    """Return the CRS of `reference` in a form that GeoKeys can represent.

    They cannot represent a projected CRS with ellipsoidal heights, for which GDAL would write no CRS at all.
    """
    crs = reference.crs
    return (
        get_horizontal_crs(crs).to_wkt()
        if crs and reference.datum == ELLIPSOID and get_horizontal_crs(crs).is_projected
        else crs
    )


def _parse_vertical_reference(crs: str | None) -> tuple[str | None, str | None, int]:
    reference = complete_reference(Reference(crs=crs))
    return reference.datum, reference.z_unit, reference.up_sign


def get_band_unit(product: Product, layer: str) -> str:
    """Return the unit of `layer` in `product`, with the EPSG spelling that GDAL uses."""
    unit = product.build_layer_attributes(layer).get("units", "")
    return {"1": "", **{CF_UNITS[key]: name for key, name in UNIT_NAMES.items()}}.get(unit, unit)


def build_band_tags(product: Product, layer: str, statistics: BandStatistics | None) -> dict[str, str]:
    """Return the band tags of `layer` in `product`: its CF names and direction, and any `statistics`."""
    attribute_names = ("long_name", "standard_name", "positive")
    tags = {
        name: value
        for name, value in product.build_layer_attributes(layer).items()
        if name in attribute_names
    }
    return tags | {
        f"STATISTICS_{name.upper()}": repr(value)
        for name, value in (statistics._asdict() if statistics else {}).items()
    }
