"""Rasters that tasks compress: compared with GDAL's cloud-optimised GeoTIFF, and with large empty areas."""

import os
import struct
from dataclasses import replace
from types import SimpleNamespace

import netCDF4
import numpy as np
import pyproj
import pytest
import rasterio
import rasterio.shutil
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from rasterio.warp import Resampling, reproject

import terrafit
from pipeline.paths.reservation import OutputPaths, reserve_paths
from pipeline.products.rasters import block_filter, evaluation
from pipeline.products.rasters.coverage import Coverage
from pipeline.products.rasters.evaluation import Evaluation
from pipeline.products.rasters.gridder import Gridder
from pipeline.products.rasters.product import Product
from pipeline.products.rasters.writers import cog_layout, geotiff
from pipeline.products.rasters.writers.arrays import write_netcdf, write_zarr
from pipeline.products.rasters.writers.geotiff import write_geotiff
from pipeline.products.rasters.writers.pyramid import Pyramid
from pipeline.runtime.local_engines import InlineEngine
from pipeline.spatial.raster import Raster
from pipeline.store.reference import Reference
from tests.pipeline.support import SOUTH, WEST, compute_waves, run_cli, sample_randomly, write_las

REFERENCE = Reference(crs=pyproj.CRS("EPSG:32610").to_wkt())


@pytest.fixture
def disable_block_skipping(monkeypatch):
    monkeypatch.setattr(evaluation, "select_occupied_windows", lambda _engine, _gridder, windows: windows)


def make_random_layers(shape, seed=0):
    """Return random heights, with scattered NaNs and an empty north-west corner, and random counts."""
    rng = np.random.default_rng(seed)
    heights = rng.normal(0, 100, shape).astype(np.float32)
    heights[rng.random(shape) < 0.2] = heights[: shape[0] // 2, : shape[1] // 3] = np.nan
    return {"elevation": heights, "count": rng.integers(1, 9, shape, np.uint32)}


def make_evaluation(layers, nodata=np.nan, engine=None):
    def get_window(names, rows, columns):
        return [layers[name][rows.start : rows.stop, columns.start : columns.stop] for name in names]

    raster = Raster(WEST, SOUTH, 0.5, *layers["elevation"].shape)
    product = Product(raster, REFERENCE, tuple(layers), {"note": "<120°W>"}, nodata)
    gridder = SimpleNamespace(raster=raster, compute_layers=get_window)
    return Evaluation(engine or InlineEngine(), gridder, product, lambda _block_fill: None)


def average_with_gdal(bands):
    """Return GDAL's area-weighted average of `bands` on half as many cells a side, rounded up."""
    count, rows, columns = bands.shape
    overview = np.empty((count, -(-rows // 2), -(-columns // 2)), np.float32)
    source, target = (rasterio.Affine.scale(100 / a.shape[2], -100 / a.shape[1]) for a in (bands, overview))
    options = {"src_crs": "EPSG:3857", "dst_crs": "EPSG:3857", "src_nodata": np.nan, "dst_nodata": np.nan}
    for band, result in zip(bands, overview, strict=True):
        reproject(band, result, source, dst_transform=target, resampling=Resampling.average, **options)
    return overview


def open_levels(path):
    with rasterio.open(path) as raster:
        count = len(raster.overviews(1))
    for options in [{}, *({"overview_level": level} for level in range(count))]:
        with rasterio.open(path, **options) as level:
            yield level


@pytest.mark.parametrize(
    ("shape", "band_count", "nodata", "max_classic_bytes"),
    [
        ((1, 1), 1, np.nan, 2**32),
        ((8301, 37), 1, np.nan, 2**32),
        ((1025, 2051), 2, -9999.0, 2**32),
        ((37, 8300), 1, 0.0, 1000),
    ],
)
@pytest.mark.usefixtures("disable_block_skipping")
def test_every_level_has_expected_values_and_cog_layout(
    tmp_path, monkeypatch, shape, band_count, nodata, max_classic_bytes
):
    monkeypatch.setattr(cog_layout, "MAX_CLASSIC_TIFF_BYTES", max_classic_bytes)
    layers, path = dict(list(make_random_layers(shape).items())[:band_count]), tmp_path / "a.tif"
    write_geotiff(path, make_evaluation(layers, nodata))
    data, expected, spans = path.read_bytes(), np.array(list(layers.values()), np.float32), []
    assert data[:3] == (b"II*" if max_classic_bytes > len(data) else b"II+")
    for level_index, level in enumerate(open_levels(path)):
        actual = level.read(masked=True).filled(np.nan)
        assert_allclose(actual, expected, rtol=0, atol=1e-4 * level_index)
        expected = average_with_gdal(expected)
        spans[:0] = [
            [
                int(level.get_tag_item(f"BLOCK_{item}_{column}_{row}", "TIFF", 1))
                for item in ("OFFSET", "SIZE")
            ]
            for (row, column), _ in level.block_windows(1)
        ]
    assert max(actual.shape) <= 512
    ends = [offset + size + 4 for offset, size in spans]
    assert ends == [*(offset - 4 for offset, _ in spans[1:]), len(data)]
    for offset, size in spans:
        assert struct.unpack_from("<I", data, offset - 4) == (size,)
        assert data[offset + size - 4 : offset + size] == data[offset + size : offset + size + 4]


@pytest.mark.parametrize("shape", [(65, 1025), (4099, 1027), (9, 16_391)])
@pytest.mark.usefixtures("disable_block_skipping")
def test_every_overview_of_a_plane_is_registered(tmp_path, shape):
    rows, columns = np.indices(shape, np.float32) + 0.5
    write_geotiff(tmp_path / "a.tif", make_evaluation({"elevation": columns, "uncertainty": rows}))
    for level in open_levels(tmp_path / "a.tif"):
        # The bands hold each cell's position, and the tolerance is a fraction of one overview cell.
        for band, positions, size in zip(
            level.read(), np.indices(level.shape)[::-1], shape[::-1], strict=True
        ):
            cell = size / (positions.max() + 1)
            assert_allclose(band, (positions + 0.5) * cell, atol=0.2 * cell / (positions.max() + 1) + 0.01)
    assert max(level.shape) <= 512


@pytest.mark.parametrize("positive", ["up", "down"])
def test_overviews_use_resampling_suited_to_each_layer(tmp_path, positive):
    rng, shape = np.random.default_rng(0), (33, 2051)
    layers = {
        "elevation": np.zeros(shape),
        "aspect": rng.uniform(-20, 20, shape) % 360,
        "survey": np.where(rng.random(shape) < 0.1, 1, 3).astype(np.uint32),
        "significant": np.where(rng.random(shape) < 0.1, 1.0, -1.0),
        "highest": np.zeros(shape),
        "lowest": np.zeros(shape),
    }
    z_sign = 1 if positive == "up" else -1
    layers["highest"][20, 1023], layers["lowest"][20, 1023] = 7 * z_sign, -7 * z_sign
    source = make_evaluation(layers)
    source.product = replace(source.product, reference=REFERENCE.replace(positive=positive))
    write_geotiff(tmp_path / "a.tif", source)
    for level in open_levels(tmp_path / "a.tif"):
        _, aspect, survey, significant, highest, lowest = level.read()
        assert (np.minimum(aspect, 360 - aspect) <= 20.001).all()
        assert set(survey.flat) <= {1, 3} and np.mean(survey == 3) > 0.88
        assert set(significant.flat) <= {-1, 1} and np.mean(significant == -1) > 0.88
        cell_index = level.index(WEST + 0.5 * 1023.5, SOUTH - 0.5 * 20.5)
        assert (highest[cell_index], lowest[cell_index]) == (7 * z_sign, -7 * z_sign) and np.count_nonzero(
            highest
        ) <= 9
    assert level.width == 257


def test_geotiff_matches_gdal_cog_metadata_and_opens_in_libtiff(tmp_path):
    heights, terrafit_path, gdal_path = (
        make_random_layers((600, 3100))["elevation"],
        tmp_path / "a.tif",
        tmp_path / "b.tif",
    )
    heights[:, :1024] = np.nan
    write_geotiff(terrafit_path, make_evaluation({"elevation": heights}))
    rasterio.shutil.copy(terrafit_path, gdal_path, driver="COG", compress="deflate", predictor="yes")

    def read_metadata(path):
        with rasterio.open(path) as raster:
            structure = {name: raster.tags(ns="IMAGE_STRUCTURE")[name] for name in ("LAYOUT", "PREDICTOR")}
            return repr(raster.profile), raster.tags(), raster.tags(1), raster.overviews(1), structure

    assert (
        read_metadata(terrafit_path) == read_metadata(gdal_path)
        and read_metadata(terrafit_path)[1]["note"] == "<120°W>"
    )
    assert float(read_metadata(terrafit_path)[2]["STATISTICS_MEAN"]) == pytest.approx(
        np.nanmean(heights, dtype=float)
    )
    with Image.open(terrafit_path) as image:
        assert_array_equal(np.asarray(image), heights)


def test_file_is_independent_of_block_order(tmp_path):
    class ReverseOrderEngine(InlineEngine):
        def _stream(self, futures):
            yield from reversed(list(enumerate(futures)))

    layers = make_random_layers((40, 5000))
    for name, engine in (("a.tif", InlineEngine()), ("b.tif", ReverseOrderEngine())):
        write_geotiff(tmp_path / name, make_evaluation(layers, engine=engine))
    assert (tmp_path / "a.tif").read_bytes() == (tmp_path / "b.tif").read_bytes()


@pytest.mark.parametrize("part", ["template", "chunks"])
def test_truncated_geotiff_is_deleted(tmp_path, monkeypatch, part):
    def write_truncated_template(path, *arguments, original=geotiff._write_template):
        original(path, *arguments)
        os.truncate(path, path.stat().st_size - 100)

    if part == "template":
        monkeypatch.setattr(geotiff, "_write_template", write_truncated_template)
    else:
        monkeypatch.setattr(
            Pyramid,
            "read_chunks",
            lambda self, original=Pyramid.read_chunks: (c[:-1] for c in original(self)),
        )
    with pytest.raises(OSError, match="truncated"):
        write_geotiff(tmp_path / "a.tif", make_evaluation(make_random_layers((9, 9))))
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "write"), [("a.tif", write_geotiff), ("a.zarr", write_zarr), ("a.nc", write_netcdf)]
)
def test_failed_write_leaves_no_files(tmp_path, name, write):
    layers = make_random_layers((9, 2000))
    failing = make_evaluation(layers)
    failing._record_fill = lambda _block_fill: layers.clear()  # This makes the second block fail.
    with pytest.raises(KeyError):
        write(tmp_path / name, failing)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("is_shared", [True, False])
@pytest.mark.parametrize("nodata", [np.nan, -9999.0])
def test_zarr_is_written_with_and_without_shared_filesystem(tmp_path, is_shared, nodata):
    layers, engine = make_random_layers((1030, 1600)), InlineEngine()
    engine.can_workers_access = lambda _directory: is_shared
    with reserve_paths([], [OutputPaths([tmp_path / "a.zarr"])], [], overwrite=False):
        write_zarr(tmp_path / "a.zarr", make_evaluation(layers, nodata, engine))
    with xr.open_zarr(tmp_path / "a.zarr", chunks=None) as dataset:
        for name, values in layers.items():
            assert_array_equal(dataset[name], values)
    assert not (tmp_path / "a.zarr/elevation/0.0").exists() and len(list(tmp_path.iterdir())) == 1


@pytest.fixture(scope="module")
def two_site_store(tmp_path_factory):
    """A store of two sites 20 km apart, in one part, with tree returns 1.5 km beyond the second site."""
    directory, site = tmp_path_factory.mktemp("sites"), sample_randomly(compute_waves, 3000, 100, 0.03)
    shifts = np.array([[0, 0, 0], [20_000, 0, 0], [18_500, 0, 20]])
    survey = write_las(
        directory / "a.las", np.concatenate(site + shifts[:, None]), np.repeat([2, 2, 5], 3000)
    )
    run_cli("ingest", directory / "store", survey)
    run_cli("fit", directory / "store", "--spacing", 4, "--smoothing", 0.01, "--tension", 0.01)
    return directory / "store"


def read_layers_and_metadata(path):
    if path.suffix in (".tif", ".vrt"):
        with rasterio.open(path) as raster:
            return raster.read(), [raster.tags(band) for band in raster.indexes]
    with xr.open_dataset(path, engine="zarr" if path.suffix == ".zarr" else None) as dataset:
        layers = [dataset[name] for name in sorted(dataset) if dataset[name].ndim == 2]
        return np.array(layers), [(layer.dtype, list(layer.actual_range)) for layer in layers]


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("a.tif", ("--layers", "elevation,dsm,highest")),
        ("a.tif", ("--layers", "elevation,count", "--max-gap", 300)),
        ("a.tif", ("--to-crs", "EPSG:3857")),
        ("a.vrt", ("--tiles", 700)),
        ("a.zarr", ("--layers", "elevation,count")),
        ("a.nc", ("--layers", "elevation,count")),
    ],
)
def test_empty_blocks_are_not_evaluated_and_no_value_changes(
    two_site_store, tmp_path, monkeypatch, name, flags
):
    def write_and_count_blocks():
        blocks.clear()
        run_cli("grid", two_site_store, "-o", tmp_path / name, "--resolution", 1, "--overwrite", *flags)
        return *read_layers_and_metadata(tmp_path / name), len(blocks)

    blocks, compute_layers = [], Gridder.compute_layers
    monkeypatch.setattr(
        Gridder, "compute_layers", lambda *arguments: blocks.append(arguments) or compute_layers(*arguments)
    )
    values, metadata, evaluated_count = write_and_count_blocks()
    monkeypatch.setattr(block_filter, "MAX_UNFILTERED_WINDOWS", 1000)
    expected, expected_metadata, total_count = write_and_count_blocks()
    assert_array_equal(values, expected)
    assert evaluated_count <= 7 and total_count >= 20 and np.isfinite(values[-1]).sum() > 5000
    if name == "a.nc":
        with netCDF4.Dataset(tmp_path / name) as file:
            assert "_FillValue" not in file["count"].ncattrs()
    if "elevation,count" not in flags or name != "a.tif":  # That case's sums round differently.
        assert metadata == expected_metadata


def test_zarr_counts_between_distant_sites_are_stored_zeros(two_site_store, tmp_path):
    run_cli(
        "grid",
        two_site_store,
        "-o",
        path := tmp_path / "a.zarr",
        "--resolution",
        1,
        "--layers",
        "elevation,count",
    )
    with xr.open_zarr(path, chunks=None) as dataset:
        counts = dataset["count"].values
    assert counts.dtype == np.uint32 and counts.sum() == 6000 and not counts[:, 200:19_000].any()
    # A missing chunk is undefined without a fill value, so every chunk of `count` must be stored.
    chunk_count = np.prod(-(-np.array(counts.shape) // 512))
    assert len(list(path.glob("count/[0-9]*"))) == chunk_count > 5 * len(list(path.glob("elevation/[0-9]*")))
    with rasterio.open(f'ZARR:"{path}":/count') as raster:
        assert_array_equal(raster.read(1, masked=True).filled(99), counts)


@pytest.mark.parametrize("name", ["a.nc", "a.zarr"])
def test_actual_range_equals_extreme_coordinates(tmp_path, name):
    (write_netcdf if name == "a.nc" else write_zarr)(
        tmp_path / name, make_evaluation(make_random_layers((4, 6)))
    )
    with xr.open_dataset(tmp_path / name) as dataset:
        assert list(dataset.x.actual_range) == [WEST + 0.25, WEST + 2.75]
        assert list(dataset.y.actual_range) == [SOUTH - 1.75, SOUTH - 0.25]


def test_contours_and_change_maps_skip_empty_blocks_too(two_site_store, tmp_path, monkeypatch):
    def write_and_count_blocks():
        blocks.clear()
        lines = terrafit.open(two_site_store).contours(interval=2, resolution=1)
        run_cli(
            "grid", two_site_store, "-o", tmp_path / "a.tif", "--resolution", 1, "--overwrite", "--minus", 100
        )
        return sorted(lines.geometry.to_wkb()), read_layers_and_metadata(tmp_path / "a.tif")[0], len(blocks)

    blocks, filled = [], Coverage.find_filled
    monkeypatch.setattr(
        Coverage, "find_filled", lambda *arguments: blocks.append(arguments) or filled(*arguments)
    )
    lines, values, evaluated_count = write_and_count_blocks()
    monkeypatch.setattr(block_filter, "MAX_UNFILTERED_WINDOWS", 1000)
    all_lines, all_values, total_count = write_and_count_blocks()
    assert lines == all_lines and len(lines) > 20 and 2 * evaluated_count < total_count
    assert_array_equal(values, all_values)
