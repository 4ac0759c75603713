"""`terrafit contours` and `Surface.contours`, on fitted stores."""

import json
from pathlib import Path

import geopandas
import numpy as np
import pyogrio
import pytest
import rasterio
import shapely
from numpy.testing import assert_allclose
from scipy import ndimage

import terrafit
from pipeline.products.contours import seams
from pipeline.products.contours.contourer import Contourer
from pipeline.spatial.columns import Z
from tests.pipeline.products.support import assert_simple_and_disjoint
from tests.pipeline.support import (
    SOUTH,
    WEST,
    compute_plane,
    invoke_cli,
    run_cli,
    sample_randomly,
    to_local_xy,
    write_las,
)

FORMATS = ["gpkg", "geojson", "shp", "dxf"]


def compute_cone(u, v):
    return 100 - np.hypot(u - 50, v - 50) / 4


def assert_lines_on_surface(height_function, contours, tolerance=0.02):
    points = shapely.get_coordinates(contours.geometry, include_z=True)
    assert len(points)
    assert_allclose(points[:, Z], contours.elevation.repeat(contours.count_coordinates()), rtol=0, atol=1e-9)
    assert_allclose(height_function(*to_local_xy(points)), points[:, Z], rtol=0, atol=tolerance)


def get_contours_error(*arguments):
    result = invoke_cli("contours", *arguments)
    assert result.exit_code == 1
    return result.stderr


def read_files(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir()}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """A cone that covers several tiles."""
    directory = tmp_path_factory.mktemp("cone")
    terrafit.fit(
        write_las(directory / "cone.laz", sample_randomly(compute_cone, 20_000)),
        directory / "store",
        tile_size=128,
        spacing=0.5,
    )
    return directory / "store"


def test_a_cone_across_tiles_and_blocks_has_one_ring_for_each_level(store, monkeypatch):
    monkeypatch.setattr(seams, "BLOCK_SIDE", 64)
    surface = terrafit.open(store)
    assert surface.info["fit"]["tiles"] > 1
    contours = surface.contours(1)
    rings = contours.query("88 <= elevation <= 99")
    assert sorted(rings.elevation) == list(range(88, 100)) and rings.is_closed.all()
    assert set(contours.elevation[contours.is_index]) == {85, 90, 95}
    assert contours.crs == "EPSG:32610"
    assert_lines_on_surface(compute_cone, rings)
    assert_simple_and_disjoint(contours.geometry.to_numpy())


@pytest.mark.parametrize("suffix", [*FORMATS, "SHP"])
def test_each_format_contains_the_same_lines(store, tmp_path, suffix):
    printed = run_cli("contours", store, "-o", path := tmp_path / f"a.b.{suffix}", "--interval", 2)
    actual, expected = geopandas.read_file(path), terrafit.open(store).contours(2)
    assert f"{len(expected)} contour" in printed and "Warning" not in printed
    coordinates = (
        shapely.get_coordinates(contours.geometry, include_z=True) for contours in (actual, expected)
    )
    assert_allclose(*coordinates, rtol=0, atol=1e-6)
    if suffix == "dxf":
        assert list(actual.Layer == "CONTOUR_INDEX") == list(expected.is_index)
    else:
        assert actual.drop(columns="geometry").equals(expected.drop(columns="geometry"))
        assert actual.crs == "EPSG:32610"
    if suffix == "gpkg":
        tags = pyogrio.read_info(path)["layer_metadata"]
    elif suffix == "geojson":
        tags = json.loads(path.read_text())["metadata"]
    else:
        tags = json.loads(Path(f"{path}.json").read_text())
    assert float(tags["interval"]) == 2 and tags["software"].startswith("terrafit")


def test_levels_come_from_base_contour_or_list(store):
    surface = terrafit.open(store)
    contours = surface.contours(0.1, base_contour=0.05, index_every=10).query("95 < elevation < 96")
    assert sorted(contours.elevation) == [float(f"95.{digit}5") for digit in range(10)]
    assert list(contours.elevation[contours.is_index]) == [95.05]
    assert sorted(surface.contours(levels=[97.5, 90, 500]).elevation) == [90, 97.5]


@pytest.mark.parametrize("crs", ["EPSG:4326", "EPSG:2227", "+proj=tmerc +lon_0=-122.9 +datum=WGS84"])
def test_to_crs_reprojects_lines(store, tmp_path, crs):
    path = terrafit.open(store).contours(2, output=tmp_path / "lines.geojson", to_crs=crs)
    rings = geopandas.read_file(path).to_crs(32610).query("88 <= elevation <= 98")
    assert len(rings) == 6
    assert_lines_on_surface(compute_cone, rings, 0.05)


def test_to_crs_converts_depths_to_feet():
    points = sample_randomly(lambda u, v: 101 - compute_cone(u, v), 10_000)
    surface = terrafit.fit(points, crs="EPSG:32610+5715")
    contours = surface.contours(10, to_crs="EPSG:32610+8051").query("elevation <= 40")
    assert sorted(contours.elevation) == [10, 20, 30, 40]
    assert_lines_on_surface(lambda u, v: (101 - compute_cone(u, v)) / 0.3048, contours, 0.05)
    assert not shapely.is_ccw(contours.geometry).any()


def test_lines_end_exactly_at_clip_polygon(store):
    polygon = shapely.box(WEST + 20.2, SOUTH + 5, WEST + 70.3, SOUTH + 95) - shapely.Point(
        WEST + 50, SOUTH + 60
    ).buffer(3)
    surface = terrafit.open(store)
    clipped, unclipped = surface.contours(1, clip=polygon.wkt), surface.contours(1)
    assert clipped.length.sum() == pytest.approx(unclipped.intersection(polygon).length.sum(), rel=1e-6)
    assert set(clipped.geom_type) == {"LineString"}
    assert (shapely.distance(shapely.get_parts(clipped.boundary), polygon.boundary) < 1e-6).all()
    assert_lines_on_surface(compute_cone, clipped.query("elevation < 99"))


def test_lines_of_adjacent_bounds_share_endpoints(store):
    surface = terrafit.open(store)
    west, east = (
        surface.contours(levels=[90, 95], bounds=(WEST + u, SOUTH, WEST + u + 50, SOUTH + 100))
        for u in (0, 50)
    )
    endpoints = [np.sort(shapely.get_coordinates(contours.boundary), axis=0) for contours in (west, east)]
    assert len(endpoints[0]) == 4
    assert_allclose(*endpoints, rtol=0, atol=1e-6)


def test_as_of_contours_earlier_surface(tmp_path):
    surface = terrafit.fit(write_las(tmp_path / "may.laz", sample_randomly(compute_plane, 4000)))
    surface.update(
        write_las(
            tmp_path / "june.laz", sample_randomly(lambda u, v: compute_plane(u, v) + 3, 1500, 40, seed=1)
        )
    )
    assert_lines_on_surface(compute_plane, surface.contours(2, as_of="may"))
    bounds = WEST + 20, SOUTH + 20, WEST + 39, SOUTH + 39
    assert_lines_on_surface(compute_plane, surface.contours(0.5, as_of="may", bounds=bounds, min_length=5))
    assert not np.isclose(surface.contours(2).length.sum(), surface.contours(2, as_of="may").length.sum())


@pytest.mark.parametrize("z_sign", [1, -1])
def test_no_sounding_is_on_the_deep_side_of_a_shoal_safe_contour(z_sign):
    points = sample_randomly(lambda u, v: compute_cone(u, v) - 110, 6000, noise=0.15)
    points[::500, Z] += 1.5
    points[:, Z] = np.round(points[:, Z], 1)  # Many soundings then lie exactly on a level.
    surface = terrafit.fit(
        points * (1, 1, z_sign), crs="EPSG:32610+5714" if z_sign > 0 else "EPSG:32610+5715"
    )

    def count_deep_side_soundings(contours, level):
        rings = contours[(contours.elevation == z_sign * level) & contours.is_closed].geometry
        shoals = shapely.union_all([shapely.Polygon(ring) for ring in rings if not shapely.is_ccw(ring)])
        deeps = shapely.union_all([shapely.Polygon(ring) for ring in rings if shapely.is_ccw(ring)])
        x, y, _ = points[points[:, Z] >= level].T
        return np.sum(~shapely.intersects_xy(shoals, x, y) | shapely.contains_xy(deeps, x, y))

    for options in ({}, {"min_length": 20, "simplify": 2}):
        safe_contours = surface.contours(1, shoal_safe=True, **options)
        assert [count_deep_side_soundings(safe_contours, level) for level in range(-19, -10)] == [0] * 9
        assert_simple_and_disjoint(safe_contours.geometry.to_numpy())
    assert count_deep_side_soundings(surface.contours(1), -15) > 0


def test_overwrite_replaces_shapefile_sidecars_and_keeps_other_files(store, tmp_path):
    arguments = (store, "-o", tmp_path / "lines.shp", "--interval", 5)
    for name in ("lines.qix", "lines.txt"):
        (tmp_path / name).write_text("earlier")
    assert "lines.qix already exists" in get_contours_error(*arguments)
    for _ in range(2):
        run_cli("contours", *arguments, "--overwrite")
    assert set(read_files(tmp_path)) == {
        f"lines.{suffix}" for suffix in ["shp", "shx", "dbf", "prj", "cpg", "shp.json", "txt"]
    }


@pytest.mark.parametrize("suffix", FORMATS)
def test_failed_task_preserves_existing_output(store, tmp_path, monkeypatch, suffix):
    arguments = (store, "-o", tmp_path / f"lines.{suffix}", "--overwrite", "--interval")
    run_cli("contours", *arguments, 5)
    before = read_files(tmp_path)

    def raise_error(*_):
        raise terrafit.TerrafitError("A tile is damaged.")

    monkeypatch.setattr(Contourer, "_compute_upward_heights", raise_error)
    assert "Error: A tile is damaged." in get_contours_error(*arguments, 1)
    assert read_files(tmp_path) == before


def test_failed_rename_restores_existing_shapefile(store, tmp_path, monkeypatch):
    arguments = (store, "-o", tmp_path / "lines.shp", "--overwrite", "--interval")
    run_cli("contours", *arguments, 5)
    before, rename = read_files(tmp_path), Path.replace

    def rename_unless_locked(source, target):
        if source == tmp_path / "lines.dbf":
            raise PermissionError(13, "Another program has it open")
        return rename(source, target)

    monkeypatch.setattr(Path, "replace", rename_unless_locked)
    assert "Another program has it open" in get_contours_error(*arguments, 1)
    assert read_files(tmp_path) == before


@pytest.mark.parametrize("suffix", FORMATS)
def test_no_lines_give_a_warning_and_an_empty_file(store, tmp_path, suffix):
    assert "has no lines" in run_cli(
        "contours", store, "-o", path := tmp_path / f"a.{suffix}", "--interval", 1000
    )
    assert geopandas.read_file(path).empty


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("a.gpkg", [], "Give either --interval"),
        ("a.gpkg", ["--interval", 1, "--levels", 2], "Give either --interval"),
        ("a.gpkg", ["--interval", 0], "at least 0.001"),
        ("a.gpkg", ["--interval", "nan"], "finite"),
        ("a.gpkg", ["--interval", 0.001], "the limit is 10,000"),
        ("a.gpkg", ["--levels", "1,1.00001"], "0.001 apart"),
        ("a.gpkg", ["--interval", 1, "--min-length", -1], "at least 0"),
        ("a.gpkg", ["--interval", 1, "--simplify", "inf"], "finite"),
        ("a.kml", ["--interval", 1], ".gpkg, .geojson, .shp or .dxf"),
        ("a.dxf", ["--interval", 1, "--to-crs", "EPSG:4326"], "six decimals"),
    ],
)
def test_invalid_options_are_rejected(store, tmp_path, name, flags, message):
    assert message in get_contours_error(store, "-o", tmp_path / name, *flags)
    assert not read_files(tmp_path)


def test_minus_contours_height_above_constant_level(store):
    contours = terrafit.open(store).contours(levels=[2, 5], minus="90")
    assert sorted(contours.elevation) == [2, 5]
    assert_lines_on_surface(lambda u, v: compute_cone(u, v) - 90, contours)


def test_a_worker_process_gives_the_same_lines(store):
    surface = terrafit.open(store)
    assert surface.contours(2, workers=1).geom_equals_exact(surface.contours(2), 0).all()


@pytest.mark.parametrize(("step", "shoal_safe"), [(1, False), (1, True), (10, False)])
def test_an_integer_dem_has_one_ring_for_each_step(tmp_path, step, shoal_safe):
    heights = step * np.maximum(106 - np.hypot(*np.mgrid[-40:41, -40:41]) // 6, 100)
    transform = rasterio.Affine(2, 0, WEST, 0, -2, SOUTH + 162)
    with rasterio.open(
        tmp_path / "a.tif", "w", "GTiff", 81, 81, 1, "EPSG:32610", transform, "int16"
    ) as raster:
        raster.write(heights, 1)
    contours = terrafit.fit(tmp_path / "a.tif").contours(step, shoal_safe=shoal_safe).sort_values("elevation")
    # A plateau counts as below its level, or above it if the lines are shoal-safe.
    assert list(contours.elevation) == [step * (level + shoal_safe) for level in range(100, 106)]
    assert contours.is_closed.all()
    assert_allclose(np.sqrt(contours.polygonize().area.sum() / np.pi), 72, atol=3.5)
    assert_simple_and_disjoint(contours.geometry.to_numpy())


def test_a_lake_at_the_level_of_a_contour_has_no_line_across_it():
    points = sample_randomly(
        lambda u, v: 100 + np.clip((100 - compute_cone(u, v)) * 2 - 12.5, 0, None), 20_000, noise=0.03
    )
    surface = terrafit.fit(points[compute_cone(*to_local_xy(points)) < 93.75], crs="EPSG:32610")
    level = float(surface.predict(WEST + 50, SOUTH + 50))
    contours = surface.contours(1, base_contour=level)
    (shore,) = contours.geometry[np.isclose(contours.elevation, level, rtol=0, atol=1e-6)]
    assert shore.is_closed
    assert not contours.intersects(shapely.Point(WEST + 50, SOUTH + 50).buffer(23)).any()
    assert_simple_and_disjoint(contours.geometry.to_numpy())


@pytest.fixture(scope="module")
def field(tmp_path_factory):
    """A gentle slope with 5 cm of micro-relief, a mound at (30, 30) and a pit at (70, 70)."""
    relief = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(201, 201)), 1.5)

    def compute_heights(u, v):
        mound, pit = (0.8 * np.exp(-((u - centre) ** 2 + (v - centre) ** 2) / 2) for centre in (30, 70))
        noise = ndimage.map_coordinates(relief / relief.std(), [2 * v, 2 * u], order=1)
        return 100 + 0.01 * u + 0.05 * noise + mound - pit

    store = tmp_path_factory.mktemp("field") / "store"
    terrafit.fit(
        sample_randomly(compute_heights, 30_000, noise=0.02), store, crs="EPSG:32610", classify="never"
    )
    return store


def test_loops_of_noise_are_left_out_and_a_mound_and_a_pit_stay(field):
    surface = terrafit.open(field)
    contours, all_lines = surface.contours(0.5), surface.contours(0.5, min_length=0)
    loop_counts = [(lines.is_closed & (lines.length < 10)).sum() for lines in (contours, all_lines)]
    assert loop_counts[0] < 8 and loop_counts[1] > 30 and contours.length.max() > 95
    for centre, is_depression in ((30, False), (70, True)):
        is_near = contours.within(shapely.Point(WEST + centre, SOUTH + centre).buffer(4))
        assert set(contours.depression[is_near]) == {is_depression}


@pytest.mark.parametrize("suffix", FORMATS)
def test_each_format_marks_depressions(field, tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    run_cli("contours", field, "-o", path, "--interval", 0.5, "--min-length", 3, "--simplify", 0.1)
    lines = geopandas.read_file(path)
    is_marked = lines.Layer.str.endswith("_DEPRESSION") if suffix == "dxf" else lines.depression
    assert is_marked.any() and list(is_marked) == list(lines.is_closed & shapely.is_ccw(lines.geometry))
    assert lines.length.min() >= 3


@pytest.mark.parametrize("min_length", [None, 12])
def test_adjacent_sheets_leave_out_the_same_lines(field, min_length):
    surface = terrafit.open(field, interval=0.5, min_length=min_length)
    sheets = [(WEST + west, SOUTH, WEST + east, SOUTH + 100) for west, east in ((0, 50), (50, 100), (0, 100))]
    west, east, whole = (surface.contours(bounds=bounds).length.sum() for bounds in sheets)
    assert west + east == pytest.approx(whole, rel=1e-6)
