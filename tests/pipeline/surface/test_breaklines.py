"""Breaklines, coastlines, contour lines, and the --exclude and --keep polygons."""

import re

import numpy as np
import pytest
import shapely
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial import Delaunay
from shapely import LineString

import terrafit
from pipeline.formats.shapes import read_features
from pipeline.surface.constraints.breaklines import overlay
from pipeline.surface.constraints.breaklines.delaunay import SHEAR, triangulate
from terrafit import TerrafitError
from tests.pipeline.shapes import (
    CRS,
    make_survey,
    predict_local,
    read_cells,
    sample_disc,
    sample_uniform_xy,
    write_shapes,
)
from tests.pipeline.support import SOUTH, WEST, get_cli_error, run_cli, write_las, write_text


def compute_levee(u, v):
    return 20 + 0.01 * v + np.interp(u - 0.2 * v, [44, 50, 53, 59], [0, 3, 3, 0])


def make_3d_line(compute_height, *vertices):
    return LineString([(u, v, compute_height(u, v)) for u, v in vertices])


LEVEE_LINES = [make_3d_line(compute_levee, (u - 2, -10), (u + 22, 110)) for u in (44, 50, 53, 59)]
INTERIOR_XY = sample_uniform_xy(0, 4000, 20, 10, 90, 90)


def sample_levee(seed=1):
    return make_survey(compute_levee, *sample_uniform_xy(seed, 150, -10, -10, 140, 110), 0.01)


@pytest.mark.parametrize(
    ("name", "crs"), [("a.gpkg", CRS), ("b.dxf", None), ("c.geojson", "EPSG:4326"), ("d.shp", "EPSG:32611")]
)
def test_breaklines_recover_undersampled_levee(tmp_path, name, crs):
    lines, output = write_shapes(tmp_path / name, *LEVEE_LINES, crs=crs), tmp_path / "out.tif"
    source = write_text(tmp_path / "shots.csv", sample_levee(ord(name[0])))
    run_cli("run", source, "-o", output, "--crs", CRS, "--resolution", 0.5, "--breaklines", lines)
    u, v, z = read_cells(output)
    assert np.abs(z - compute_levee(u, v))[(u > 20) & (u < 110) & (v > 10) & (v < 90)].max() < 0.06


@pytest.mark.parametrize(("count", "height"), [(1100, None), (20_000, 0)])
def test_breakline_without_heights_allows_discontinuity(tmp_path, count, height):
    def compute_ground(u, v):
        return 20 + 0.03 * u + 2 * (u - 0.3 * v > 35) + (v > 60)

    walls = [LineString([(35, 0), (65, 100)]), LineString([(-5, 60), (105, 60)])]
    lines = write_shapes(
        tmp_path / "walls.gpkg", *(walls if height is None else shapely.force_3d(walls, height))
    )
    surface = terrafit.fit(
        make_survey(compute_ground, *sample_uniform_xy(2, count, 0, 0, 100, 100), 0.01),
        crs=CRS,
        breaklines=lines,
    )
    u, v = sample_uniform_xy(3, 20_000, 10, 10, 90, 90)
    is_clear = shapely.distance(shapely.union_all(walls), shapely.points(u, v)) > 0.1
    assert np.abs(predict_local(surface, u, v) - compute_ground(u, v))[is_clear].max() < 0.15


def test_points_just_across_a_misplaced_breakline_do_not_distort_its_other_side():
    points = make_survey(lambda u, _v: 20 + 2.0 * (u > 50.05), *sample_uniform_xy(2, 10_000, 0, 0, 100, 100))
    surface = terrafit.fit(
        points, crs=CRS, breaklines=LineString([(WEST + 50, SOUTH), (WEST + 50, SOUTH + 100)])
    )
    assert_allclose(predict_local(surface, *sample_uniform_xy(3, 2000, 50.2, 5, 52, 95)), 22, atol=0.2)


def test_breaklines_may_cross_each_other_blocks_and_extent(tmp_path, monkeypatch):
    def compute_ground(u, v):
        return 50 + 0.3 * np.abs(u - v) - 0.2 * np.abs(u + v - 100)

    vertices = [[(-500, -500), (50, 50), (130, 130)], [(-20, 120), (40, 60), (50, 50), (120, -20)]]
    lines = write_shapes(
        tmp_path / "cross.gpkg", *(make_3d_line(compute_ground, *line) for line in vertices * 2)
    )
    points = make_survey(compute_ground, *sample_uniform_xy(4, 10_000, 0, 0, 100, 100), 0)
    u, v = sample_uniform_xy(5, 20_000, 2, 2, 98, 98)
    expected = predict_local(terrafit.fit(points, crs=CRS, breaklines=lines, tile_size=64), u, v)
    assert np.abs(expected - compute_ground(u, v)).max() < 0.02
    monkeypatch.setattr(overlay, "BLOCK_SIZE", 16)
    assert_allclose(
        predict_local(terrafit.fit(points, crs=CRS, breaklines=lines, tile_size=64), u, v),
        expected,
        atol=1e-4,
    )


@pytest.mark.parametrize("seed", range(4))
def test_the_surface_passes_through_any_line(tmp_path, seed):
    rng = np.random.default_rng(seed)
    vertices = np.column_stack([np.linspace(-20, 120, 30), rng.uniform(20, 80, 30), rng.normal(50, 0.5, 30)])
    xy = (
        np.mgrid[0:100:2.0, 0:100:2.0].reshape(2, -1)
        if seed % 2
        else sample_uniform_xy(seed, 50 * 40 ** (seed // 2), 0, 0, 100, 100)
    )
    points, lines = (
        make_survey(lambda u, _v: 50 + 0 * u, *xy),
        write_shapes(tmp_path / "line.gpkg", LineString(vertices)),
    )
    surface = terrafit.fit(points, crs=CRS, breaklines=lines)
    u, v, z = shapely.get_coordinates(LineString(vertices).segmentize(0.3), include_z=True).T
    assert_allclose(predict_local(surface, u, v), z, atol=0.005)
    shuffled = terrafit.fit(rng.permutation(points), crs=CRS, breaklines=lines)
    assert_allclose(predict_local(shuffled, *INTERIOR_XY), predict_local(surface, *INTERIOR_XY), atol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_the_triangulation_is_delaunay(seed):
    points = np.random.default_rng(seed).integers(0, 2**20, (500, 2)).astype(float)
    mesh, _ = triangulate(points, np.empty((0, 2), np.int64), 1.0)
    unsheared = mesh.vertices @ np.linalg.cholesky([[1, SHEAR / 2], [SHEAR / 2, 1]])
    assert sorted(map(sorted, mesh.starts[3:].reshape(-1, 3).tolist())) == sorted(
        map(sorted, Delaunay(unsheared).simplices.tolist())
    )


@pytest.mark.parametrize("basis", ["lattice", "scattered"])
def test_lines_can_be_added_later_and_withdrawn(tmp_path, basis):
    lines, store = write_shapes(tmp_path / "levee.gpkg", *LEVEE_LINES), tmp_path / "store"
    before = predict_local(terrafit.fit(sample_levee(), store, crs=CRS, basis=basis), *INTERIOR_XY)
    assert "levee: 4 breakline" in run_cli("update", store, "--breaklines", lines)
    assert "already in the store" in run_cli("fit", store, "--breaklines", lines)
    lines.unlink()
    assert (
        np.abs(predict_local(terrafit.open(store), *INTERIOR_XY) - compute_levee(*INTERIOR_XY)).max() < 0.15
    )
    run_cli("withdraw", store, "levee")
    assert_array_equal(predict_local(terrafit.open(store), *INTERIOR_XY), before)


def test_updates_and_layers_respect_the_lines(tmp_path):
    lines = write_shapes(tmp_path / "levee.gpkg", *LEVEE_LINES)
    surface = terrafit.fit(sample_levee(), crs=CRS, breaklines=lines, resolution=1)
    surface.update(make_survey(compute_levee, *sample_uniform_xy(6, 300, 30, 30, 80, 70), 0.01), "more")
    assert np.abs(predict_local(surface, *INTERIOR_XY) - compute_levee(*INTERIOR_XY)).max() < 0.1
    layers = surface.to_xarray(layers="elevation,slope,uncertainty").sel(
        y=SOUTH + 50.5, x=slice(WEST + 20, WEST + 110)
    )
    z, deviations = surface.predict(layers.x, SOUTH + 50.5, uncertainty=True)
    assert_allclose([layers.elevation, layers.uncertainty], [z, deviations], atol=1e-5)
    assert layers.slope.sel(x=WEST + 57.5) == pytest.approx(27, abs=1)


def test_breaklines_added_with_survey_are_absent_from_earlier_states(tmp_path):
    u, v = sample_uniform_xy(7, 1500, -10, -10, 140, 110)
    surface = terrafit.fit(make_survey(lambda _u, v: 20 + 0.01 * v, u, v, 0.01), crs=CRS)
    first = surface.info["surveys"][0]["name"]
    surface.update(
        make_survey(compute_levee, u, v + 0.5, 0.01),
        "built",
        breaklines=write_shapes(tmp_path / "l.gpkg", *LEVEE_LINES),
    )
    assert surface.to_xarray(as_of=first).elevation.max() < 21.3
    assert predict_local(surface, 61.5, 50) == pytest.approx(23.5, abs=0.03)
    assert surface.withdraw("built").info["constraints"] == []


def sample_tracks_around_island(seed):
    """Return soundings that stop 1.5 km short of an island of radius 3 km, where the bed rises steeply."""
    rng = np.random.default_rng(seed)
    starts, directions = rng.uniform(-1e4, 1e4, (25, 2)) @ (1, 1j), np.exp(1j * rng.uniform(0, np.pi, 25))
    xy = (starts + np.outer(np.arange(-3e4, 3e4, 60), directions)).T.ravel()
    xy = xy[(np.maximum(np.abs(xy.real), np.abs(xy.imag)) < 1e4) & (np.abs(xy) > 4500)]
    return make_survey(
        lambda u, v: np.interp(np.hypot(u, v), [4500, 6000], [-20, -1520]), xy.real, xy.imag, 2
    )


ISLAND = shapely.Point(0, 0).buffer(3000)
SHORE_UV = shapely.get_coordinates(ISLAND.exterior.segmentize(70)).T


@pytest.mark.parametrize(("seed", "column", "up_sign"), [(0, "z", 1), (1, "depth", -1)])
def test_coastline_bounds_the_sea(tmp_path, seed, column, up_sign):
    points = sample_tracks_around_island(seed) * (1, 1, up_sign)
    np.savetxt(tmp_path / "tracks.csv", points, delimiter=",", header=f"x,y,{column}", comments="")
    halves = [ISLAND & shapely.box(west, -4000, west + 4000, 4000) for west in (-4000, 0)]
    land = write_shapes(tmp_path / "land.gpkg", *halves)
    surface = terrafit.fit(tmp_path / "tracks.csv", crs=CRS, coastline=land)
    u, v = np.mgrid[-6000:6000:50.0, -6000:6000:50.0]
    heights, radii = up_sign * surface.predict(WEST + u, SOUTH + v, max_gap=np.inf), np.hypot(u, v)
    assert heights[radii > 3000].max() <= 0
    assert np.abs(heights[np.abs(radii - 3000) < 20]).max() < 10
    assert_allclose(surface.predict(*SHORE_UV + np.array([[WEST], [SOUTH]]), max_gap=np.inf), 0, atol=1e-6)
    # The edge between the two polygons is no shore.
    assert np.abs(heights[(u == 0) & (radii < 2500)]).min() > 0
    withdrawn = up_sign * surface.withdraw("land").predict(WEST + u, SOUTH + v, max_gap=np.inf)
    assert withdrawn[radii > 3000].max() > 50


def test_breakline_far_from_the_points_is_fitted(tmp_path):
    surface = terrafit.fit(sample_tracks_around_island(0), crs=CRS)
    x, y = sample_disc(4500) + np.array([[WEST], [SOUTH]])
    extrapolated = surface.predict(x, y, max_gap=np.inf)
    surface.update(breaklines=write_shapes(tmp_path / "a.gpkg", shapely.force_3d(ISLAND.boundary, -10)))
    assert surface.predict(x, y, max_gap=np.inf).max() < 0.1 * extrapolated.max()


@pytest.mark.parametrize("is_3d", [True, False])
def test_contour_lines_are_interpolated_smoothly(tmp_path, is_3d):
    def compute_hill(u, v):
        return 100 + 12 * np.exp(-(u**2 + v**2) / 45**2)

    levels = np.arange(101, 112)
    rings = [shapely.Point(0, 0).buffer(45 * np.sqrt(-np.log((z - 100) / 12)), 32).exterior for z in levels]
    rings = [LineString(ring) for ring in rings]
    shapes, fields = (shapely.force_3d(rings, levels), {}) if is_3d else (rings, {"ELEV": levels})
    lines = write_shapes(tmp_path / "contours.shp", *shapes, **fields)
    surface = terrafit.fit(
        make_survey(compute_hill, *sample_uniform_xy(8, 40, -90, -90, 90, 90), 0.01),
        crs=CRS,
        contour_lines=lines,
    )
    assert np.abs(predict_local(surface, *sample_disc(70)) - compute_hill(*sample_disc(70))).max() < 0.15
    u = np.arange(15, 65, 0.25)
    assert np.abs(np.diff(predict_local(surface, u, 0 * u), 2)).max() / 0.25**2 < 0.05
    assert len(surface.withdraw("contours").info["surveys"]) == 1


def test_excluded_points_are_left_out_until_the_polygon_is_withdrawn(tmp_path):
    u, v = sample_uniform_xy(9, 10_000, -50, -50, 50, 50)
    points = make_survey(lambda u, v: 100 + 0.1 * u + np.maximum(3 - np.hypot(u, v) / 3, 0), u, v)
    surface = terrafit.fit(points, crs=CRS)
    before = predict_local(surface, *sample_disc(20))
    surface.update(exclude=write_shapes(tmp_path / "heap.gpkg", shapely.Point(0, 0).buffer(10)))
    surface.update(points[np.hypot(u, v) < 15] + (0.1, 0, 0.01), "again")
    assert_allclose(predict_local(surface, *sample_disc(20)), 100 + 0.1 * sample_disc(20)[0], atol=0.1)
    assert (
        surface.to_xarray()["count"].sel(x=slice(WEST - 5, WEST + 5), y=slice(SOUTH + 5, SOUTH - 5)).sum()
        == 0
    )
    assert_allclose(
        predict_local(surface.withdraw("again").withdraw("heap"), *sample_disc(20)), before, atol=1e-3
    )


def test_spike_in_keep_polygon_is_not_an_outlier(tmp_path):
    points = make_survey(lambda u, _v: 100 + 0.1 * u, *sample_uniform_xy(10, 10_000, -50, -50, 50, 50))
    points[:2] = (WEST, SOUTH, 104), (WEST + 30, SOUTH, 107)
    surface = terrafit.fit(
        points, crs=CRS, keep=write_shapes(tmp_path / "post.gpkg", shapely.Point(0, 0).buffer(3))
    )
    assert_allclose(predict_local(surface, [0, 30], [0, 0]), [104, 103], atol=0.05)
    assert_allclose(surface.blunders(), points[1:2])
    assert surface.info["fit"]["blunders"] == 1


def test_returns_in_keep_polygon_remain_ground(tmp_path):
    u, v = sample_uniform_xy(11, 10_000, -50, -50, 50, 50)
    points = make_survey(lambda u, v: 100 + 6 * ((np.abs(np.abs(u) - 20) < 8) & (np.abs(v) < 8)), u, v)
    keep_path = write_shapes(tmp_path / "plinth.gpkg", shapely.box(10, -10, 30, 10))
    surface = terrafit.fit(write_las(tmp_path / "raw.las", points, 1), keep=keep_path)
    assert_allclose(predict_local(surface, [-20, 20], [0, 0]), [100, 106], atol=0.15)


BOW_TIE = shapely.Polygon([(0, 0), (50, 50), (50, 0), (0, 50)])


@pytest.mark.parametrize(
    ("flag", "shape", "pattern"),
    [
        ("--water", BOW_TIE, "Feature 1 of .* not a valid geometry: Self-intersection"),
        ("--exclude", LineString([(0, 0), (9, 9)]), "contains no polygon"),
        ("--exclude", shapely.box(-50, -50, 200, 200), "leave almost no points"),
        ("--breaklines", shapely.Point(5, 5), "contains no line"),
        ("--breaklines", LineString([(9000, 0), (9000, 50)]), "misses the points"),
        ("--breaklines", LineString([(5, 5, 66), (30, 90, 69)]), "contradict the points"),
        (
            "--breaklines",
            LineString([(5, 5, 20), (5, 50, 20.5), (5, 51, -99), (5, 52, 20.5), (5, 90, 21)]),
            "it has -99",
        ),
        ("--coastline", shapely.box(-90, -50, -20, 200), "takes the land, and not the sea"),
        ("--contour-lines", LineString([(5, 5), (5, 90)]), "has no height"),
    ],
)
def test_unusable_shapes_are_refused(tmp_path, flag, shape, pattern):
    source, shapes = (
        write_las(tmp_path / "shots.las", sample_levee()),
        write_shapes(tmp_path / "bad.gpkg", shape),
    )
    assert re.search(pattern, get_cli_error(source, flag, shapes))


@pytest.mark.parametrize("keyword", ['"Feature"', '"geometry"', '"LineString"', '"coordinates"', None])
def test_misspelt_geojson_feature_is_rejected_and_null_geometry_is_skipped(tmp_path, keyword):
    line = '{"type": "Feature", "geometry": {"type": "LineString", "coordinates": [[0, 0], [1, 1]]}}'
    second = line.replace(keyword, keyword[:-2] + '"') if keyword else '{"type": "Feature", "geometry": null}'
    (path := tmp_path / "a.geojson").write_text(
        f'{{"type": "FeatureCollection", "features": [{line}, {second}, {line}]}}'
    )
    if keyword:
        with pytest.raises(TerrafitError, match="Feature 2 of"):
            read_features(path, "--breaklines")
    else:
        assert len(read_features(path, "--breaklines").extract_lines()[0]) == 2
