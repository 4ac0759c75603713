"""Coordinate epochs, with pyproj as the reference for coordinates and GDAL as the reader of outputs."""

from xml.etree import ElementTree

import numpy as np
import pyproj
import pytest
import rasterio.shutil
from numpy.testing import assert_allclose

import terrafit
from pipeline.crs.conversion import Conversion
from pipeline.crs.systems import complete_reference
from pipeline.crs.view import View
from pipeline.spatial.boxes import Box
from pipeline.spatial.columns import Z
from pipeline.store.reference import Reference
from pipeline.store.store import Store
from tests.pipeline.support import invoke_cli, run_cli, write_npy

EPOCH = 2026.5
ITRF = f"EPSG:7912@{EPOCH}"
# A steep plane in Australia, where GDA2020 and ITRF2014 at EPOCH are 0.38 m apart.
OFFSETS = np.random.default_rng(0).random((3000, 2)) * 0.001
POINTS = np.column_stack([OFFSETS + np.array([150.5, -33]), 100 + OFFSETS @ (2e4, 6e4)])
INTERIOR_POINTS = POINTS[(np.abs(OFFSETS - 0.0005) < 0.0003).all(axis=1)][:50]


def transform_points(points, source, target, epoch=EPOCH):
    transformer = pyproj.Transformer.from_crs(source, target, always_xy=True)
    x, y, z, _ = transformer.transform(*points.T, np.full(len(points), epoch))
    # A 2-D system does not say that z is above its ellipsoid, so z must stay as it is.
    return np.column_stack([x, y, z if pyproj.CRS(target).axis_info[2:] else points[:, Z]])


def read_epoch(path):
    """Return the coordinate epoch that GDAL reads. rasterio shows it only in a copy to VRT."""
    rasterio.shutil.copy(path, copy := path.with_name("copy.vrt"), driver="VRT")
    return ElementTree.parse(copy).find("SRS").get("coordinateEpoch")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    directory = tmp_path_factory.mktemp("epochs")
    run_cli("ingest", directory / "store", write_npy(directory / "a.npy", POINTS), "--crs", ITRF)
    run_cli("fit", directory / "store")
    return directory / "store"


@pytest.mark.parametrize("crs", ["EPSG:7843", "EPSG:7843@2020"])
def test_plate_fixed_check_points_are_transformed_at_the_epoch_of_the_store(store, crs):
    points = transform_points(INTERIOR_POINTS + np.array([1e-6, 0, 0.02]), 7912, 7843)
    assert terrafit.open(store).validate(points, crs=crs)["rmse"] < 0.001


@pytest.mark.parametrize("crs", ["EPSG:7912@2010", "EPSG:9989@2010"])
def test_another_epoch_of_a_dynamic_frame_is_refused(store, tmp_path, crs):
    points = write_npy(tmp_path / "b.npy", INTERIOR_POINTS + np.array([1e-6, 0, 0.02]))
    for command in (
        ("validate", store, points, "--crs", crs),
        ("update", store, points, "--crs", crs),
        ("grid", store, "-o", tmp_path / "a.tif", "--to-crs", crs),
    ):
        result = invoke_cli(*command)
        assert result.exit_code == 1
        assert "at epoch 2010.0" in result.stderr and "at epoch 2026.5" in result.stderr


@pytest.mark.parametrize("version", ["WKT2_2019", "WKT1_GDAL"])
def test_only_the_epoch_of_the_dynamic_frame_applies(version):
    dynamic, fixed = (pyproj.CRS(code).to_wkt(version) for code in (9000, 7844))
    source, target = Reference(crs=fixed, epoch=2020), Reference(crs=dynamic, epoch=EPOCH)
    expected = transform_points(INTERIOR_POINTS, 7844, 9000)
    assert np.abs(expected - INTERIOR_POINTS)[:, 1].min() > 3e-6
    assert_allclose(Conversion.from_references(source, target)(INTERIOR_POINTS), expected, rtol=0, atol=1e-9)
    assert_allclose(Conversion.from_references(target, source)(expected), INTERIOR_POINTS, rtol=0, atol=1e-9)


@pytest.mark.parametrize("make_view", [View.from_reference, View.from_query_crs])
def test_a_plate_fixed_store_is_viewed_at_the_requested_epoch(make_view):
    stored = complete_reference(Reference(crs="EPSG:7844@2020"))
    view = make_view(stored, "EPSG:9000@2030", extent=Box.from_points(INTERIOR_POINTS))
    assert view.reference.epoch == 2030
    assert_allclose(
        view.from_store(INTERIOR_POINTS),
        transform_points(INTERIOR_POINTS, 7844, 9000, 2030),
        rtol=0,
        atol=1e-9,
    )


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("a.tif", (), "2026.5"),  # Ellipsoidal heights need a sidecar.
        ("a.tif", ("--to-crs", "EPSG:7912"), "2026.5"),
        ("a.vrt", ("--tiles", 500), "2026.5"),
        ("a.tif", ("--to-crs", "EPSG:7856"), None),  # GDA2020 is plate-fixed.
    ],
)
def test_gdal_reads_the_coordinate_epoch(store, tmp_path, name, options, expected):
    assert Store.open(store).manifest.reference.epoch == EPOCH
    run_cli("grid", store, "-o", tmp_path / name, *options)
    assert read_epoch(tmp_path / name) == expected
    with rasterio.Env(GDAL_PAM_ENABLED=False):
        assert read_epoch(tmp_path / name) == expected
