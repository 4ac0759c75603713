"""Volumes over every kind of base, against shapes whose volumes are known."""

import csv
import json

import geopandas
import numpy as np
import pandas as pd
import pyproj
import pytest
import rasterio
import shapely
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import ndimage

import terrafit
from benchmarks.pairs import compute_cone_heights
from pipeline.products.volumes.bases import extract_oriented_rings
from pipeline.products.volumes.polygons import compute_coverage_fractions, interpolate_from_boundary
from pipeline.products.volumes.variances import add_residuals, compute_cell_variances
from terrafit import TerrafitError, TerrafitNotice
from tests.pipeline.support import (
    SOUTH,
    WEST,
    invoke_cli,
    read_heights,
    reproject_points,
    run_cli,
    sample_randomly,
    to_local_xy,
)

CRS = "EPSG:32610"
PILE_VOLUMES = np.pi / 3 * np.array([12**2 * 6, 8**2 * 3])


def compute_seabed(u, v):
    return -10 + 0.4 * np.sin(u / 20) + 0.2 * np.cos(v / 23)


def compute_stockyard(u, v):
    return (
        45
        + 0.02 * u
        + compute_cone_heights(u, v, (30, 30), 12, 6)
        + compute_cone_heights(u, v, (70, 70), 8, 3)
    )


def make_disc(u, v, radius):
    return shapely.Point(WEST + u, SOUTH + v).buffer(radius)


def make_box(west, south, east, north):
    return shapely.box(WEST + west, SOUTH + south, WEST + east, SOUTH + north)


def make_polygon_layer(**shapes):
    return geopandas.GeoDataFrame({"name": list(shapes)}, geometry=list(shapes.values()), crs=CRS)


def fit_two_epochs(before, after, count=10_000, noise=0.03, seed=0, **update_options):
    surface = terrafit.fit(sample_randomly(before, count, noise=noise, seed=seed))
    return surface.update(
        sample_randomly(after, count, noise=noise, seed=seed + 100), "after", **update_options
    )


def write_design(path, heights, crs=CRS, unit=None):
    """Write a design surface with 2 m cells that covers the stockyard."""
    transform = rasterio.Affine(2, 0, WEST, 0, -2, SOUTH + 100)
    with rasterio.open(path, "w", "GTiff", 50, 50, 1, crs, transform, "float64", np.nan) as raster:
        raster.write(np.broadcast_to(heights, (50, 50)), 1)
        raster.units = [unit] if unit else raster.units
    return path


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("yard")
    terrafit.fit(sample_randomly(compute_stockyard, 40_000, noise=0.02), directory / "store", crs=CRS)
    make_polygon_layer(big=make_disc(30, 30, 14), small=make_disc(70, 70, 10)).to_file(
        directory / "piles.gpkg"
    )
    write_design(directory / "design.tif", 45 + 0.02 * np.arange(1, 100, 2))
    return directory


@pytest.mark.parametrize(
    ("base", "base_volume"),
    [("toe", 0), ("design.tif", 0), (45, np.pi * np.array([14**2 * 0.6, 10**2 * 1.4]))],
)
def test_stockpile_volumes_match_cones(site_directory, base, base_volume, monkeypatch):
    monkeypatch.chdir(site_directory)
    rows = json.loads(invoke_cli("volume", "store", "--minus", base, "--clip", "piles.gpkg", "--json").stdout)
    assert [(row["name"], row["measured"], row["unit"]) for row in rows] == [
        (name, 1, "cubic metres") for name in ("big", "small")
    ]
    assert_allclose([row["net"] for row in rows], PILE_VOLUMES + base_volume, rtol=0.01)
    assert all(row["net"] == pytest.approx(row["fill"] - row["cut"]) and row["net_95"] < 5 for row in rows)
    change = terrafit.open("store").to_xarray(minus=base, clip="piles.gpkg")
    assert change.net == pytest.approx(sum(row["net"] for row in rows), rel=1e-3)
    assert float(change.elevation.sum()) * change.resolution**2 == pytest.approx(change.net, rel=0.01)


def test_uneven_base_widens_interval_of_toe_volume():
    def compute_uneven_stockyard(u, v):
        return compute_stockyard(u, v) + 0.03 * np.sin(u / 9) * np.cos(v / 7)

    (row,) = (
        terrafit.fit(sample_randomly(compute_uneven_stockyard, 10_000))
        .volume("toe", make_disc(30, 30, 14))
        .itertuples()
    )
    assert abs(row.net - PILE_VOLUMES[0]) < row.net_95 < 0.03 * PILE_VOLUMES[0]


def test_measured_fraction_is_reported_per_polygon(site_directory):
    polygons = make_polygon_layer(edge=make_box(80, 10, 120, 30), far=make_box(5000, 0, 5010, 10)).to_crs(
        "EPSG:4326"
    )
    with pytest.warns(TerrafitNotice, match="'edge', 'far' was not measured"):
        rows = terrafit.open(site_directory / "store").volume(45, polygons)
    assert_allclose(rows.measured, [0.5, 0], atol=0.02)
    assert_allclose(rows.area, [800, 100], rtol=0.002)
    assert_allclose(rows.net, [400 * 1.8, 0], rtol=0.03)


def test_design_raster_in_feet_with_nodata_is_converted(site_directory, tmp_path):
    heights = np.where(np.arange(50) < 25, 44 / 0.3048, np.nan)
    design = write_design(tmp_path / "feet.tif", heights, unit="ft")
    (row,) = terrafit.open(site_directory / "store").volume(design, make_box(40, 80, 60, 90)).itertuples()
    assert (row.measured, row.net) == pytest.approx((0.5, 100 * 1.9), rel=0.03)


def test_csv_escapes_formulas_in_names(site_directory, tmp_path):
    names = ["=1+1", "@cmd", 'north, "old"', "Süd"]
    make_polygon_layer(**dict.fromkeys(names, make_disc(30, 30, 14))).to_file(tmp_path / "p.gpkg")
    run_cli(
        "volume",
        site_directory / "store",
        "--minus",
        50,
        "--clip",
        tmp_path / "p.gpkg",
        "-o",
        tmp_path / "v.csv",
    )
    rows = list(csv.DictReader((tmp_path / "v.csv").read_text("utf-8-sig").splitlines()))
    assert [row["name"] for row in rows] == ["'=1+1", "'@cmd", *names[2:]]
    assert all(float(row["net"]) < 0 for row in rows)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((), "needs a base"),
        (("--minus", "toe"), "--clip"),
        (("--minus", "desing.tif"), "no such file"),
        (("--minus", "nan"), "level of nan"),
        (("--minus", "array"), "earlier one"),
        (("--minus", "2024-01-01"), "No survey has a date"),
        (("--minus", 45, "--clip", make_box(900, 0, 910, 10).wkt), "no measured ground"),
    ],
)
def test_invalid_base_or_clip_is_rejected(site_directory, options, message):
    result = invoke_cli("volume", site_directory / "store", *options)
    assert result.exit_code == 1 and message in result.stderr


def test_layer_thinner_than_noise_has_full_volume():
    surface = terrafit.fit(
        sample_randomly(compute_seabed, 40_000, noise=0.08), date="2024-01-01", accuracy=0.08
    )
    after = sample_randomly(lambda u, v: compute_seabed(u, v) + 0.04, 40_000, noise=0.08, seed=1)
    with pytest.warns(TerrafitNotice, match=r"0\.0[34]\d higher.*--align"):
        surface.update(after, date="2024-06-01", accuracy=0.08)
    with pytest.warns(TerrafitNotice, match=r"0\.0[34]\d higher.*--align"):
        change = surface.to_xarray(minus="2024-01-01")
    assert float(change.elevation.mean()) == pytest.approx(0.04, abs=0.002)
    assert (change.fill, change.cut) == pytest.approx((400, 0), abs=20)
    assert float(change.significant.mean()) > 0.95
    # The stated accuracies may be biases, so they do not average out.
    assert change.net_95 == pytest.approx(1.96 * np.hypot(0.08, 0.08) * 10_000, rel=0.02)


def test_noise_gives_no_cut_or_fill_and_interval_matches_standard_error():
    (row,) = fit_two_epochs(compute_seabed, compute_seabed, noise=0.1).volume("array").itertuples()
    assert row.cut + row.fill < 5 and abs(row.net) < 1.5 * row.net_95
    assert row.net_95 == pytest.approx(1.96 * 0.1 * np.sqrt(2 / 10_000) * row.area, rel=0.3)


def test_outliers_do_not_raise_the_noise_of_their_neighbours():
    rng, sums = np.random.default_rng(0), np.zeros((2, 80, 80))
    residuals = rng.normal(0, 0.1, 6400) + 30 * (rng.random(6400) < 0.002)
    add_residuals(sums, np.arange(6400), residuals)
    variances, _ = compute_cell_variances(np.zeros((80, 80)), sums, (0, 0), 1.0, 1e-4)
    assert np.quantile(variances, [0.1, 0.9]) == pytest.approx(0.1**2, rel=0.6)


def test_variance_grows_to_the_middle_of_a_very_wide_gap():
    distances = np.hypot(*np.indices((200, 200)) - 100)
    heights = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(200, 200)), 6)
    variances, _ = compute_cell_variances(heights, np.array([distances > 60] * 2, float), (0, 0), 1.0, 1e-4)
    assert variances[distances < 10].mean() > variances[(distances > 30) & (distances < 40)].mean()


def test_correlated_errors_widen_interval():
    waves = np.random.default_rng(0).normal(size=(60, 3)) * (0.2, 0.2, 9)

    def compute_seabed_with_heave(u, v):
        return compute_seabed(u, v) + 0.005 * np.cos(np.column_stack([u, v, np.ones(len(u))]) @ waves.T).sum(
            axis=1
        )

    independent, correlated = (
        fit_two_epochs(compute_seabed, after, noise=0.05).volume("array").net_95[0]
        for after in (compute_seabed, compute_seabed_with_heave)
    )
    assert correlated > 2 * independent


@pytest.mark.parametrize("seed", range(2))
def test_intervals_hold_correlated_errors(tmp_path, seed):
    """Two DEMs differ only by errors that are correlated over several cells."""
    rng, (v, u) = np.random.default_rng(seed), np.indices((160, 160)).reshape(2, -1) + 0.5
    field = ndimage.gaussian_filter(rng.normal(size=(160, 160)), 3).ravel()
    before = np.column_stack([WEST + u, SOUTH + v, compute_seabed(u, v)])
    after = before + np.outer(0.1 * field / field.std() + rng.normal(0, 0.1, len(u)), (0, 0, 1))
    terrafit.fit(before, store := tmp_path / "store", crs=CRS).update(after, "after")
    squares = {
        f"{u},{v}": make_box(u, v, u + 10, v + 10) for u in range(84, 150, 13) for v in range(2, 150, 13)
    }
    make_polygon_layer(**squares).to_file(clip := tmp_path / "squares.gpkg")
    for flags in ((), ("--stable", make_box(0, 0, 80, 160).wkt)):
        result = invoke_cli("volume", store, "--minus", "array", "--clip", clip, "--json", *flags)
        rows = pd.DataFrame(json.loads(result.stdout))
        assert np.mean(rows.net.abs() < rows.net_95) > 0.84 and np.median(rows.net_95 / rows.area) < 0.25
        assert np.mean(rows.cut + rows.fill > 0) < 0.15


def test_stable_ground_separates_bias_from_change():
    surface = fit_two_epochs(compute_seabed, lambda u, v: compute_seabed(u, v) + 0.1 + (u > 20))
    stable, polygons = make_box(0, 0, 16, 100), [make_box(2, 10, 12, 90), make_box(50, 10, 60, 90)]
    with pytest.warns(TerrafitNotice, match=r"0\.(09|10)\d higher"):
        rows = surface.volume("array", polygons, stable=stable)
    assert_allclose(rows.fill, [0, 880], rtol=0.01)
    assert_allclose(rows.net_95, 1.96 * 80, rtol=0.05)
    with pytest.warns(TerrafitNotice, match="higher"):
        change = surface.to_xarray(minus="array", stable=stable, resolution=10)
    assert change.significant.sel(x=WEST + np.array([5, 55])).mean("y").values.tolist() == [0, 1]
    for base, polygon, message in (
        ("array", make_box(500, 0, 600, 9), "hold 0 cells"),
        (3, stable, "no effect"),
    ):
        with pytest.raises(TerrafitError, match=message):
            surface.volume(base, stable=polygon)


@pytest.mark.parametrize(
    "compute_change",
    [
        lambda u, _v: 0.04 * (u < 70),
        lambda u, v: 0.3 * np.exp(-((u - 50) ** 2 + (v - 50) ** 2) / 40**2),
    ],
    ids=["thin layer", "wide mound"],
)
def test_low_change_over_most_of_a_site_is_not_taken_for_error(compute_change):
    surface = fit_two_epochs(compute_seabed, lambda u, v: compute_seabed(u, v) + compute_change(u, v))
    (row,) = surface.volume("array").itertuples()
    assert row.fill == pytest.approx(compute_change(*np.mgrid[0.5:100, 0.5:100]).sum(), rel=0.05)


@pytest.mark.parametrize(("section_spacing", "offset", "depth"), [(50, 0, 0.5), (50, 25, 2)])
def test_cut_between_sections_adds_up_to_the_net(section_spacing, offset, depth):
    rng = np.random.default_rng(0)

    def sample_sections(start, dredge_depth):
        u, v = np.mgrid[start:601:section_spacing, -50:51].reshape(2, -1)
        channel = 3 * np.clip((35 - np.abs(v - 8 * np.sin(u / 80))) / 10, 0, 1)
        z = -channel - dredge_depth * np.clip((25 - np.abs(v)) / 10, 0, 1)
        return np.column_stack([WEST + u, SOUTH + v, z]) + rng.normal(0, (0.3, 0, 0.05), (len(u), 3))

    surface = terrafit.fit(sample_sections(0, 0)).update(sample_sections(offset, depth), "after")
    (row,) = surface.volume("array", make_box(25, -45, 575, 45)).itertuples()
    assert row.fill - row.cut == pytest.approx(row.net, rel=0.02)
    assert row.cut == pytest.approx(550 * 40 * depth, rel=0.05)


def test_volume_between_lines_and_earlier_swath_covers_polygon():
    v = np.tile(np.arange(0, 100, 0.5), 5)
    u = np.repeat(np.arange(10, 100, 20), 200) + np.sin(v / 30)
    lines = np.column_stack(
        [WEST + u, SOUTH + v, compute_seabed(u, v) + np.random.default_rng(0).normal(1, 0.03, len(u))]
    )
    surface = terrafit.fit(sample_randomly(compute_seabed, 20_000, noise=0.03)).update(lines)
    (row,) = surface.volume("array", make_box(15, 10, 85, 90)).itertuples()
    assert (row.measured, row.net, row.fill) == pytest.approx((1, 5600, 5600), rel=0.01)


def test_dredging_is_cut_in_a_store_of_depths_in_feet():
    def to_depth_table(points):
        return pd.DataFrame(points * (1, 1, -1 / 0.3048), columns=["x", "y", "depth"])

    before, after = (
        sample_randomly(
            lambda u, v, dredge_depth=dredge_depth: (
                compute_seabed(u, v) - compute_cone_heights(u, v, (50, 50), 20, dredge_depth)
            ),
            10_000,
            noise=0.02,
            seed=dredge_depth,
        )
        for dredge_depth in (0, 3)
    )
    surface = terrafit.fit(to_depth_table(before), crs=CRS, z_unit="ft").update(
        to_depth_table(after), crs=CRS, z_unit="ft"
    )
    first = surface.info["surveys"][0]["name"]
    (row,) = surface.volume(first).itertuples()
    assert (row.cut, row.net, row.fill) == pytest.approx((400 * np.pi, -400 * np.pi, 0), abs=20)
    centre = surface.to_xarray(minus=first).sel(x=WEST + 50, y=SOUTH + 50, method="nearest")
    assert centre.significant == -1 and centre.elevation > 8
    # A base at a depth of 40 feet lies below the seabed, so the entire volume is fill.
    (row,) = surface.volume(40, make_box(0.5, 0.5, 20.5, 20.5)).itertuples()
    u, v = np.mgrid[1:21, 1:21]
    assert row.fill == pytest.approx(np.sum(compute_seabed(u, v) + 40 * 0.3048), rel=0.01) and row.cut == 0


@pytest.mark.parametrize(
    ("crs", "metres_per_unit"), [("EPSG:3857", 1), ("+proj=utm +zone=10 +units=ft", 0.3048)]
)
def test_a_volume_is_the_same_in_any_projection(crs, metres_per_unit):
    north = (0, 6_650_000 - SOUTH, 0)
    points = reproject_points(sample_randomly(compute_stockyard, 10_000) + north, CRS, crs)
    polygon = make_polygon_layer(big=shapely.affinity.translate(make_disc(30, 30, 14), *north))
    (row,) = (
        terrafit.fit(points, crs=pyproj.CRS(crs).to_wkt(), z_unit="m").volume("toe", polygon).itertuples()
    )
    assert (row.net * metres_per_unit**3, row.area * metres_per_unit**2) == pytest.approx(
        (PILE_VOLUMES[0], np.pi * 14**2), rel=0.01
    )
    assert row.unit == ("cubic metres" if metres_per_unit == 1 else "cubic feet")


def test_each_location_uses_only_its_latest_epoch():
    surface = terrafit.fit(sample_randomly(compute_seabed, 10_000, noise=0.02))
    for name, rise, west in (("west", 1.0, 0), ("east", 2.0, 40)):
        points = sample_randomly(
            lambda u, v, rise=rise: compute_seabed(u, v) + rise, 10_000, noise=0.02, seed=west + 1
        )
        surface.update(points[np.abs(to_local_xy(points)[0] - west - 30) < 30], name)
    polygons = [make_box(10, 10, 30, 90), make_box(45, 10, 55, 90), make_box(70, 10, 90, 90)]
    for base, rises in (("array", [1, 2, 2]), ("west", [0, 1, 2])):
        rows = surface.volume(base, polygons)
        assert_allclose(rows.net / rows.area, rises, atol=0.005)
    assert rows.name.tolist() == ["1", "2", "3"] and rows.measured.tolist() == [0, 1, 1]


def test_two_rasters_are_compared_in_every_cell(data):
    paths = [data / f"st_helens/{date}.tif" for date in ("2000-09-25", "2005-04-19")]
    before, after = map(read_heights, paths)
    (row,) = terrafit.fit(paths[0]).update(paths[1]).volume("2000-09-25").itertuples()
    assert (row.net, row.area) == pytest.approx((100 * np.sum(after - before), 100 * after.size), rel=0.005)


def test_blocks_do_not_change_a_volume(monkeypatch):
    surface = fit_two_epochs(
        compute_seabed, lambda u, v: compute_seabed(u, v) + compute_cone_heights(u, v, (50, 50), 25, 0.3)
    )
    expected = surface.volume("array", make_disc(50, 50, 40))
    monkeypatch.setattr("pipeline.products.volumes.comparison.BLOCK_SIDE", 37)
    columns = ["cut", "fill", "net", "net_95", "measured"]
    assert_allclose(
        surface.volume("array", make_disc(50, 50, 40))[columns], expected[columns], rtol=1e-3, atol=1e-3
    )


def test_in_memory_polygons_must_be_shapely_geometries(site_directory):
    with pytest.raises(TerrafitError, match="Shapely"):
        terrafit.open(site_directory / "store").volume(45, [(0, 0), (1, 1)])


def make_random_polygon(seed):
    """Return a concave polygon, which often has a hole or several parts."""
    discs = shapely.buffer(
        shapely.points(np.random.default_rng(seed).uniform(3, 9, (5, 2))), 2.5, quad_segs=2
    )
    return shapely.union_all(discs[:4]).difference(discs[4].buffer(-1.5))


@given(st.integers(0, 1000))
def test_cell_coverage_fractions_match_exact_intersections(seed):
    polygon, (rows, columns) = make_random_polygon(seed), np.mgrid[:12, :13]
    edges = np.concatenate([np.hstack([ring[:-1], ring[1:]]) for ring in extract_oriented_rings(polygon)])
    expected = shapely.area(shapely.intersection(polygon, shapely.box(columns, rows, columns + 1, rows + 1)))
    assert_allclose(compute_coverage_fractions(edges, (12, 13)), expected, atol=1e-8)


@given(st.integers(0, 1000))
def test_toe_interpolation_reproduces_plane(seed):
    rings = [
        np.column_stack([ring, ring @ (0.3, -0.2)])
        for ring in extract_oriented_rings(make_random_polygon(seed))
    ]
    edges = np.concatenate([np.hstack([ring[:-1], ring[1:]]) for ring in rings])
    xy = np.vstack([np.random.default_rng(seed).uniform(0, 12, (200, 2)), rings[0][:, :2]])
    xy = xy[shapely.intersects_xy(make_random_polygon(seed), *xy.T)]
    assert_allclose(interpolate_from_boundary(edges, *xy.T.copy()), xy @ (0.3, -0.2), atol=1e-8)
