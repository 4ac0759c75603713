"""Lakes and rivers are detected and flattened, and dry land is not."""

from itertools import product

import geopandas
import laspy
import numpy as np
import pytest
import shapely
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage
from scipy.spatial import KDTree

import terrafit
from pipeline.spatial.columns import XY, X, Y, Z
from pipeline.surface.constraints.water import parameters, search, windows
from tests.pipeline.shapes import (
    CRS,
    make_basin,
    make_lake_survey,
    make_survey,
    predict_local,
    read_cells,
    sample_disc,
    sample_uniform_xy,
    write_shapes,
)
from tests.pipeline.support import SOUTH, WEST, run_cli, write_las


def get_water_levels(surface):
    return [water["level"] for water in surface.info["water"]]


def run_and_read_cells(source, *flags):
    printed = run_cli("run", source, "-o", source.with_suffix(".tif"), "--overwrite", *flags)
    return (*read_cells(source.with_suffix(".tif")), printed)


@pytest.mark.parametrize("radius", [13, 60])
def test_a_lake_without_returns_is_level_and_filled(tmp_path, radius):
    u, v, z, printed = run_and_read_cells(write_las(tmp_path / "lake.las", make_lake_survey(radius)))
    water = z[np.hypot(u, v) < radius - 3]
    assert np.ptp(water) == 0 and abs(water[0] - 100) < 0.1
    assert f"lake flattened at level {water[0]:.2f}" in printed
    # At a radius of 60, one cell on the bank is 0.451 off, and all others are within 0.41.
    errors = np.sort(np.abs(z - make_basin(radius)(u, v))[np.hypot(u, v) < radius + 20])
    assert errors[-2] < 0.45 and errors[-1] < 0.46


@pytest.mark.parametrize(
    ("return_fraction", "point_class"), [*product([0.01, 0.2, 1], [9, 1]), (0.01, 2), (0.2, 2)]
)
def test_lake_is_level_for_any_return_density_and_class(tmp_path, return_fraction, point_class):
    u, v = sample_uniform_xy(1, 14_000, -60, -60, 60, 60)
    is_wet = np.hypot(u, v) < 30
    mask = ~is_wet | (np.arange(len(u)) < return_fraction * len(u))
    points = make_survey(make_basin(30), u, v, np.where(is_wet, 0.05, 0.03))
    u, v, z, _ = run_and_read_cells(
        write_las(tmp_path / "lake.las", points[mask], np.where(is_wet, point_class, 2)[mask])
    )
    water = z[np.hypot(u, v) < 27]
    assert np.ptp(water) < 0.02 and abs(water.mean() - 100) < 0.08


def test_one_wrong_water_return_does_not_set_a_level(tmp_path):
    points = np.vstack([make_lake_survey(20), (WEST, SOUTH, 99.8)])
    source = write_las(tmp_path / "lake.las", points, np.append([2] * (len(points) - 1), 9))
    assert get_water_levels(terrafit.fit(source)) == [pytest.approx(100, abs=0.1)]


def test_a_level_pit_floor_is_not_a_lake():
    u, v = sample_uniform_xy(1, 14_000, -60, -60, 60, 60)
    assert get_water_levels(terrafit.fit(make_survey(make_basin(30), u, v))) == []


def test_water_none_disables_flattening_until_update_enables_it():
    surface = terrafit.fit(make_lake_survey(20), water="none")
    assert get_water_levels(surface) == [] and np.ptp(predict_local(surface, *sample_disc(17))) > 0.02
    assert predict_local(surface.update(water="auto"), 0, 0) == pytest.approx(100, abs=0.1)


DRY_TERRAINS = {
    "summit": lambda u, v: 100 + 20 * np.exp(-(u**2 + v**2) / 60**2),
    "slope": lambda u, _v: 100 + 0.2 * u,
    "plain": lambda u, _v: 100 + 0 * u,
    "valley": lambda u, v: 100 + 0.3 * np.hypot(u, 3) + 0.05 * v,
    "saddle": lambda u, v: 100 + (u**2 - v**2) / 200,
    "foot of a scarp": lambda u, _v: 100 + np.clip(u - 12, 0, 5),
}


@pytest.mark.parametrize("name", DRY_TERRAINS)
def test_a_void_in_dry_land_is_not_water(name):
    u, v = sample_uniform_xy(2, 10_000, -50, -50, 50, 50)
    assert (
        get_water_levels(
            terrafit.fit(make_survey(DRY_TERRAINS[name], *(axis[np.hypot(u, v) > 12] for axis in (u, v))))
        )
        == []
    )


def test_level_land_is_not_water():
    u, v = sample_uniform_xy(3, 14_000, -60, -60, 60, 60)
    stockpiles = make_survey(
        lambda u, v: 100 + np.maximum(3 - 0.5 * np.hypot(u % 30 - 15, v % 30 - 15), 0), u, v
    )
    dish = make_survey(lambda u, v: make_basin(30)(u, v) + np.hypot(u, v) ** 2 / 4000, u, v)
    mound = make_survey(
        lambda u, v: 110 - 0.2 * np.hypot(u, v), *(axis[np.hypot(u, v) < 58] for axis in (u, v))
    )
    assert [get_water_levels(terrafit.fit(points)) for points in (stockpiles, dish, mound)] == [[], [], []]


def test_a_building_in_a_hollow_is_not_water(tmp_path):
    u, v = sample_uniform_xy(4, 8000, -45, -45, 45, 45)
    is_roof = np.hypot(u, v) < 15
    points = make_survey(lambda u, v: make_basin(15)(u, v) + 4 * is_roof, u, v)
    assert (
        get_water_levels(terrafit.fit(write_las(tmp_path / "hall.las", points, np.where(is_roof, 6, 2))))
        == []
    )


def test_island_and_downstream_face_of_dam_are_not_flattened():
    def compute_ground(u, v):
        radius = np.hypot(u, v)
        return np.interp(radius, [0, 8, 30, 32, 35, 55], [103, 100, 100, 101, 101, 91])

    u, v = sample_uniform_xy(5, 14_000, -60, -60, 60, 60)
    is_dry = np.abs(np.hypot(u, v) - 19) > 11
    surface = terrafit.fit(make_survey(compute_ground, u[is_dry], v[is_dry]))
    assert get_water_levels(surface) == [pytest.approx(100, abs=0.1)]
    assert np.abs(predict_local(surface, u, v) - compute_ground(u, v)).max() < 0.35


@pytest.mark.parametrize("options", [{"soundings": "yes"}, {"keep": shapely.Point(WEST, SOUTH).buffer(25)}])
def test_soundings_and_keep_polygons_are_not_flattened(options):
    surface = terrafit.fit(make_lake_survey(20), **options)
    assert get_water_levels(surface) == [] and np.ptp(predict_local(surface, *sample_disc(17))) > 0.02


def test_a_lake_cut_by_the_edge_of_the_survey_is_level():
    points = make_lake_survey(40)
    surface = terrafit.fit(points[points[:, X] > WEST + 5])
    assert_allclose(
        predict_local(surface, [5.5, 5.5, 20], [0, 30, 0]), get_water_levels(surface) * 3, rtol=0, atol=1e-9
    )


# In the second case the cells grow to 8 m, and the shore is about two of them wide.
@pytest.mark.parametrize(("max_cell_count", "radius"), [(windows.MAX_CELL_COUNT, 82), (6000, 72)])
def test_a_lake_over_many_tiles_and_blocks_is_one_level(monkeypatch, max_cell_count, radius):
    monkeypatch.setattr(search, "BLOCK", 32)
    monkeypatch.setattr(search, "HALO", 8)
    monkeypatch.setattr(windows, "MAX_CELL_COUNT", max_cell_count)
    points = make_lake_survey(90)
    surface = terrafit.fit(points[points[:, Y] < SOUTH + 83], tile_size=64)
    assert get_water_levels(surface) == [pytest.approx(100, abs=0.1)]
    assert_array_equal(predict_local(surface, *sample_disc(radius)), get_water_levels(surface)[0])


def compute_centreline(u):
    return 25 * np.sin(u / 60)


@pytest.mark.parametrize(("gradient", "return_fraction"), [(0.001, 0), (0.01, 0), (0.01, 0.1), (0.001, 1)])
def test_river_is_monotonic_downstream_and_level_across(tmp_path, gradient, return_fraction):
    centreline = shapely.LineString([(u, compute_centreline(u)) for u in np.arange(-40, 441, 4)])
    u, v = sample_uniform_xy(6, 48_000, 0, -60, 400, 60)
    positions = shapely.points(u, v)
    along, across = shapely.line_locate_point(centreline, positions), shapely.distance(centreline, positions)
    points = make_survey(lambda _u, _v: 100 - gradient * along + np.clip((across - 10) / 2, 0, 4), u, v)
    is_deck, is_wet = (np.abs(u - 200) < 6) & (across < 16), across < 10
    points[is_deck, Z] = 105
    mask = is_deck | ~is_wet | (np.arange(len(u)) < return_fraction * len(u))
    classes = np.where(is_deck, 17, np.where(is_wet, 9, 2))
    surface = terrafit.fit(write_las(tmp_path / "river.las", points[mask], classes[mask]))

    assert [water["kind"] for water in surface.info["water"]] == ["river"]
    stations = np.arange(50, centreline.length - 50, 2)
    centre, ahead = (shapely.get_coordinates(centreline.interpolate(stations + step)) for step in (0, 0.1))
    normal = (ahead - centre)[:, ::-1] * (-10, 10)
    left, level, right = (predict_local(surface, *(centre + offset * normal).T) for offset in (-6, 0, 6))
    assert np.diff(level).max() <= 1e-9
    assert_allclose(level, 100 - gradient * stations, atol=0.1)
    assert_allclose(left, right, atol=0.02 + 3 * gradient)


def test_tributary_rises_upstream_and_lake_on_river_is_level():
    def compute_level(u, v):
        return (
            100
            + 0.005 * (np.clip(u, 0, 200) + np.maximum(u - 300, 0))
            + 0.01 * np.maximum(v - 10, 0) * (u < 150)
        )

    water = shapely.union_all(
        [shapely.box(-20, -8, 420, 8), shapely.box(92, 0, 108, 200), shapely.Point(250, 0).buffer(50)]
    )
    u, v = sample_uniform_xy(7, 60_000, 0, -70, 400, 150)
    shore_distance = shapely.distance(water, shapely.points(u, v))
    surface = terrafit.fit(
        make_survey(lambda u, v: compute_level(u, v) + np.minimum(shore_distance / 2, 4), u, v)[
            shore_distance > 0
        ]
    )
    tributary_xy = np.full(140, 100), np.arange(140)
    assert np.diff(predict_local(surface, *tributary_xy)).min() > -0.001
    assert_allclose(predict_local(surface, *tributary_xy), compute_level(*tributary_xy), atol=0.16)
    u, v = sample_disc(35)
    assert np.ptp(predict_local(surface, u + 250, v)) < 0.03


def test_water_is_derived_from_active_surveys():
    points, bed = make_lake_survey(25), make_survey(lambda u, v: 97 + (u**2 + v**2) / 208, *sample_disc(25))
    is_west = points[:, X] < WEST
    surface, combined = terrafit.fit(points[is_west]).update(points[~is_west]), terrafit.fit(points)
    assert get_water_levels(surface) == [pytest.approx(get_water_levels(combined)[0], abs=0.02)]
    before = surface.info["water"]
    assert get_water_levels(surface.update(bed, "bed", soundings="yes")) == []
    assert predict_local(surface, 0, 0) == pytest.approx(97, abs=0.1)
    assert surface.withdraw("bed").info["water"] == before == surface.fold().info["water"]


def test_every_layer_and_predict_agree_on_the_water():
    surface = terrafit.fit(make_lake_survey(40), crs=CRS)
    layers = surface.to_xarray(
        layers="elevation,slope,uncertainty", bounds=(WEST - 60, SOUTH - 60, WEST + 60, SOUTH + 60)
    )
    x, y = np.meshgrid(layers.x, layers.y)
    z, deviations = surface.predict(x, y, uncertainty=True)
    assert_allclose(layers.elevation, z, atol=1e-5)
    assert_allclose(layers.uncertainty, deviations, atol=1e-5)
    is_open = np.hypot(x - WEST, y - SOUTH) < 35
    assert layers.slope.values[is_open].max() == 0
    assert np.abs(z[is_open] - 100).max() / 3 < deviations[is_open].max() < 0.1


@pytest.mark.parametrize("seed", range(3))
def test_order_and_units_do_not_change_the_water(seed):
    points = make_lake_survey(15 + 5 * seed, seed)
    shuffled = np.random.default_rng(seed).permutation(points)
    surface = terrafit.fit(points, crs=CRS)
    assert terrafit.fit(shuffled, crs=CRS, chunk_size=1000).info["water"] == surface.info["water"]
    in_feet = terrafit.fit(points / 0.3048, crs="EPSG:2992")
    assert_allclose(np.multiply(get_water_levels(in_feet), 0.3048), get_water_levels(surface), atol=0.04)


def test_coastal_survey_flattens_pond_and_preserves_seabed_and_rock(tmp_path):
    def compute_coast(u, v):
        return np.minimum(0.12 * (u - 80), 8) - np.clip(0.4 * (20 - np.hypot(u - 200, v - 60)), 0, 3)

    u, v = sample_uniform_xy(8, 32_000, 0, 0, 260, 120)
    points, classes, rock_distance = (
        make_survey(compute_coast, u, v),
        np.where(u < 80, 40, 2),
        np.hypot(u - 35, v - 60),
    )
    classes[np.hypot(u - 200, v - 60) < 12.5], classes[rock_distance < 6] = 9, 43
    points[:, Z] += 3 * np.maximum(1 - (rock_distance / 6) ** 2, 0)
    sea = make_survey(lambda u, _v: 0 * u, *sample_uniform_xy(9, 5000, -20, 0, 80, 120))
    coast = write_las(tmp_path / "coast.las", np.vstack([points, sea]), np.append(classes, [9] * len(sea)))
    u, v, z, _ = run_and_read_cells(coast)
    assert np.abs(z[np.hypot(u - 200, v - 60) < 11] - 5).max() < 0.2
    assert (
        u.min() > 0
        and np.nanmax(np.abs(z - compute_coast(u, v))[(u < 80) & (np.hypot(u - 35, v - 60) > 9)]) < 0.3
    )
    u, v, z, _ = run_and_read_cells(coast, "--shoal-safe")
    assert z[np.hypot(u - 35, v - 60) < 4].max() >= points[classes == 43, Z].max() - 0.001


def test_real_lake_levels_match_water_returns(data):
    cloud, surface = (
        laspy.read(data / "terrain/topography.laz"),
        terrafit.fit(data / "terrain/topography.laz"),
    )
    x, y, z = cloud.xyz[cloud.classification == 9].T
    assert len(get_water_levels(surface)) == 5 and np.mean(np.abs(surface.predict(x, y) - z) < 0.2) > 0.95
    assert surface.predict(273_454, 5_274_584) == pytest.approx(800.22, abs=0.25)


@pytest.mark.parametrize("name", ["terrain/coromandel.laz", "terrain/ign_0292.laz", "isprs/samp23.laz"])
def test_real_dry_land_has_no_water(data, name):
    assert get_water_levels(terrafit.fit(data / name)) == []


LAKE = shapely.Point(0, 0).buffer(50) - shapely.Point(0, 0).buffer(10)


def make_noisy_lake():
    def compute_ground(u, v):
        return make_basin(50)(u, v) + np.clip((10 - np.hypot(u, v)) / 3, 0, None)

    u, v = sample_uniform_xy(10, 20_000, -70, -70, 70, 70)
    return compute_ground, make_survey(
        compute_ground, u, v, np.where(shapely.contains_xy(LAKE, u, v), 0.3, 0.02)
    )


@pytest.mark.parametrize(
    ("shape", "fields", "level", "tolerance"),
    [(LAKE, {}, 100, 0.05), (LAKE, {"Level": [99.9]}, 99.9, 0), (shapely.force_3d(LAKE, 99.8), {}, 99.8, 0)],
)
def test_water_polygon_is_level_without_ringing_at_shore(tmp_path, shape, fields, level, tolerance):
    ground, points = make_noisy_lake()
    surface = terrafit.fit(points, crs=CRS, water=write_shapes(tmp_path / "lake.gpkg", shape, **fields))
    assert get_water_levels(surface) == [pytest.approx(level, abs=tolerance + 1e-9)]
    u, v = sample_disc(56, 20_000)
    z, is_wet = predict_local(surface, u, v), shapely.contains_xy(LAKE, u, v)
    assert_array_equal(z[is_wet], get_water_levels(surface)[0])
    assert z.min() > get_water_levels(surface)[0] - 0.06 and np.abs(z - ground(u, v)).max() < 0.35


def test_a_polygon_with_falling_heights_is_a_river_and_can_be_withdrawn(tmp_path):
    def compute_ground(u, v):
        return 100 - 0.01 * u + np.clip(np.abs(v) - 8, 0, 3)

    surface = terrafit.fit(
        make_survey(compute_ground, *sample_uniform_xy(11, 8000, 0, -30, 130, 30), 0.1), crs=CRS, water="none"
    )
    u, v = sample_uniform_xy(12, 500, 0, -8, 130, 8)
    before = predict_local(surface, u, v)
    river = shapely.Polygon(
        [(u, v, compute_ground(u, v)) for u, v in [(-10, -8), (140, -8), (140, 8), (-10, 8)]]
    )
    surface.update(water=write_shapes(tmp_path / "river.shp", river))
    assert_allclose(predict_local(surface, u, v), compute_ground(u, v), atol=1e-6)
    assert_array_equal(predict_local(surface.withdraw("river"), u, v), before)


def test_river_in_rotated_strip_excludes_unsurveyed_area():
    def compute_ground(u, v):
        return 100 - 0.003 * u + np.clip((np.abs(v) - 10) / 2, 0, 4)

    u, v = sample_uniform_xy(13, 30_000, 0, -50, 300, 50)
    points, rotation = make_survey(compute_ground, u, v)[np.abs(v) > 10], np.array([(0.8, 0.6), (-0.6, 0.8)])
    points[:, XY] = (points[:, XY] - (WEST, SOUTH)) @ rotation + (WEST, SOUTH)
    surface, positions = terrafit.fit(points), np.column_stack(sample_uniform_xy(14, 500, 3, -7, 297, 7))
    assert_allclose(predict_local(surface, *(positions @ rotation).T), compute_ground(*positions.T), atol=0.1)
    assert surface.info["water"][0]["area"] == pytest.approx(6000, rel=0.1)


def test_ponds_on_each_side_of_wooded_dam_have_separate_levels(tmp_path):
    u, v = sample_uniform_xy(15, 18_000, -90, -50, 90, 50)
    shore_distance, is_tree = np.hypot(np.abs(u) - 35, v) - 28, (np.abs(u) < 12) & (np.abs(v) < 12)
    points = make_survey(
        lambda u, _v: np.minimum(100 + 2 * (u > 0) + shore_distance / 1.5, 105) + 10 * is_tree, u, v
    )
    source = write_las(
        tmp_path / "dam.las", points[shore_distance > 0], np.where(is_tree, 5, 2)[shore_distance > 0]
    )
    assert_allclose(sorted(get_water_levels(terrafit.fit(source))), [100, 102], atol=0.1)


@pytest.mark.parametrize("slope", [0.03, 3])
def test_a_lake_is_level_between_gentle_banks_or_walls(slope):
    u, v = sample_uniform_xy(16, 14_000, -60, -60, 60, 60)
    points = make_survey(lambda u, v: 100 + np.minimum(slope * (np.hypot(u, v) - 30), 3), u, v)
    water = predict_local(terrafit.fit(points[np.hypot(u, v) > 30]), *sample_disc(26))
    assert np.ptp(water) < 0.01 and abs(water[0] - 100) < 0.05 + slope / 12


def test_ponds_on_block_boundaries_are_detected_once(monkeypatch):
    u, v = sample_uniform_xy(17, 40_000, 0, 0, 200, 200)
    local_u, local_v = u % 50 - 25, v % 50 - 25
    points = make_survey(lambda _u, _v: make_basin(15)(local_u, local_v), u, v)[
        np.hypot(local_u, local_v) > 15
    ]
    surface = terrafit.fit(points)
    monkeypatch.setattr(search, "BLOCK", 20)
    monkeypatch.setattr(search, "HALO", 4)
    assert len(get_water_levels(surface)) == 16 and get_water_levels(
        terrafit.fit(points)
    ) == get_water_levels(surface)


def test_a_void_in_the_bank_beside_a_lake_is_not_levelled():
    points = make_lake_survey(40)
    surface = terrafit.fit(points[np.hypot(points[:, X] - WEST - 48, points[:, Y] - SOUTH) > 10])
    assert predict_local(surface, 0, 0) == get_water_levels(surface)[0]
    assert predict_local(surface, 52, 0) > 103


def test_quay_walls_do_not_raise_a_river(tmp_path):
    u, v = sample_uniform_xy(6, 24_000, 0, -30, 400, 30)
    u, v = u[np.abs(v) > 10], v[np.abs(v) > 10]
    banks = np.where(np.abs(u - 200) < 30, 2, np.minimum((np.abs(v) - 10) / 2, 4))
    points = make_survey(lambda u, _v: 100 - 0.005 * u + banks, u, v)
    surface, stations = terrafit.fit(write_las(tmp_path / "a.las", points)), np.arange(30.0, 370)
    assert_allclose(predict_local(surface, stations, 0 * stations), 100 - 0.005 * stations, atol=0.1)


def test_a_dam_separates_two_levels_in_one_void():
    def compute_level(u):
        return np.where(u < 0, 104, 100 - 0.001 * u)

    def compute_shore_distance(u, v):
        return np.abs(v) - np.where(u < 0, 12 + 28 * np.sin(u / 150 * np.pi) ** 2, 12)

    u, v = sample_uniform_xy(18, 30_000, -150, -50, 150, 50)
    distances = compute_shore_distance(u, v)
    points = make_survey(lambda u, _v: np.minimum(compute_level(u) + distances / 3, 108), u, v)
    surface, is_wet = terrafit.fit(points[distances > 0]), (distances < -2) & (np.abs(u) > 6)
    assert_allclose(predict_local(surface, u[is_wet], v[is_wet]), compute_level(u[is_wet]), atol=0.15)


def test_ground_returns_far_under_a_lake_make_no_pit(tmp_path):
    u, v = sample_uniform_xy(19, 14_000, -60, -60, 60, 60)
    is_wet = np.hypot(u, v) < 35
    mask = ~is_wet | (np.arange(len(u)) % 20 == 0)
    spurious = np.random.default_rng(0).normal((WEST + 10, SOUTH + 5, -20), (3, 3, 1), (40, 3))
    points = np.vstack([make_survey(make_basin(35), u, v)[mask], spurious])
    surface = terrafit.fit(write_las(tmp_path / "a.las", points, np.append(2 + 7 * is_wet[mask], [2] * 40)))
    assert_allclose(predict_local(surface, *sample_disc(32)), 100, atol=0.05)


def test_a_sea_with_swell_is_level(tmp_path):
    def compute_height(u, v):
        swell = 0.5 * np.sin(u / 5 + 0.3 * np.sin(v / 20)) * np.clip(-u / 15, 0, 1)
        return 1 + np.where(u < 0, swell, 0.06 * u)

    u, v = sample_uniform_xy(20, 20_000, -120, 0, 50, 100)
    surface = terrafit.fit(write_las(tmp_path / "a.las", make_survey(compute_height, u, v), 2 + 7 * (u < 0)))
    assert_allclose(predict_local(surface, u[u < -10], v[u < -10]), 1, atol=0.1)


@pytest.mark.parametrize(("centres", "radius"), [([80], 24), ([88, -88, 88j], 20)])
def test_dry_voids_that_open_onto_a_lake_stay_dry(centres, radius):
    def compute_height(u, v):
        return 20 + 0.3 * np.maximum(np.hypot(u, v) - 72, 0)

    u, v = sample_uniform_xy(21, 40_000, -120, -120, 120, 120)
    is_kept = (np.hypot(u, v) > 72) & (np.abs((u + 1j * v)[:, None] - centres).min(axis=1) > radius)
    errors = predict_local(terrafit.fit(make_survey(compute_height, u, v)[is_kept]), u, v) - compute_height(
        u, v
    )
    assert np.sqrt(np.mean(errors**2)) < 0.1 and np.abs(errors).max() < 2


def test_translation_does_not_change_real_water(data):
    cloud = laspy.read(data / "terrain/topography.laz")
    points, shift = cloud.xyz[cloud.classification == 2], (70_000.37, -1_111_499.39, -700)
    levels, shifted_levels = (get_water_levels(terrafit.fit(rows)) for rows in (points, points + shift))
    assert len(levels) >= 2
    assert_allclose(shifted_levels, np.add(levels, shift[Z]), atol=0.03)


def test_real_waters_on_each_side_of_a_sluice_keep_their_levels(data):
    cloud = laspy.read(data / "corpus/nl_sluice.laz")
    x, y, z = cloud.xyz[cloud.classification == 9].T
    assert np.mean(np.abs(terrafit.fit(data / "corpus/nl_sluice.laz").predict(x, y) - z) > 0.4) < 0.01


def test_a_real_reservoir_without_returns_is_level_and_filled(data):
    surface = terrafit.fit(data / "corpus/fr_0897_hills.laz")
    heights = surface.to_xarray().elevation
    assert get_water_levels(surface) == [pytest.approx(377.7, abs=0.5)]
    assert heights.min() > 375 and heights.notnull().mean() > 0.97


def test_a_missed_lake_does_not_sag(monkeypatch):
    monkeypatch.setattr(parameters, "WATER_PARAMETERS", parameters.WaterParameters(min_evidence=np.inf))
    points, xy = make_lake_survey(40), sample_disc(38)
    surface, unconstrained = terrafit.fit(points), terrafit.fit(points, water="none")
    assert get_water_levels(surface) == []
    assert predict_local(unconstrained, *xy).min() < 99.5 < 99.85 < predict_local(surface, *xy).min()


def test_a_pond_whose_shore_is_hidden_keeps_its_own_level(tmp_path):
    u, v = sample_uniform_xy(22, 24_000, -60, -60, 140, 60)
    radius, lower_radius = np.hypot(u, v), np.hypot(u - 100, v)
    points = make_survey(
        lambda u, v: np.where(u < 60, make_basin(24)(u, v), make_basin(20)(u - 100, v) - 30), u, v
    )
    is_tree, is_kept = radius < 26, (radius > 16) & (lower_radius > 20)
    points[is_tree, Z] += 10
    surface = terrafit.fit(write_las(tmp_path / "a.las", points[is_kept], np.where(is_tree, 5, 2)[is_kept]))
    assert_allclose(sorted(get_water_levels(surface)), [70, 101], atol=0.3)


@pytest.mark.parametrize(("count", "offset"), [(4, -8)])
def test_a_few_false_water_returns_do_not_move_a_lake(tmp_path, count, offset):
    points = make_lake_survey(25)
    false = make_survey(lambda u, _v: 100 + offset + 0 * u, *sample_uniform_xy(23, count, -12, -12, 12, 12))
    source = write_las(
        tmp_path / "a.las", np.vstack([points, false]), np.repeat([2, 9], [len(points), count])
    )
    assert_allclose(predict_local(terrafit.fit(source), *sample_disc(20)), 100, atol=0.1)


def test_a_polygon_without_a_level_leaves_the_detected_lake(tmp_path):
    polygon = write_shapes(tmp_path / "middle.gpkg", shapely.Point(0, 0).buffer(10))
    with pytest.warns(terrafit.TerrafitNotice, match="No level"):
        surface = terrafit.fit(make_lake_survey(30), crs=CRS, water=polygon)
    assert get_water_levels(surface) == [pytest.approx(100, abs=0.1)]


def make_island_lake():
    u, v = sample_uniform_xy(24, 10_000, -50, -50, 50, 50)
    points = make_survey(lambda u, v: 100 + np.clip((np.abs(np.hypot(u, v) - 22) - 14) / 2, 0, 4), u, v)
    return points[np.abs(np.hypot(u, v) - 22) > 14]


def make_dammed_river():
    """Return the banks of a reservoir, and of a river 4 m below it that has a tributary."""
    water = shapely.box(-120, -20, -1, 20) | shapely.box(-5, -9, 120, 9) | shapely.box(40, 0, 56, 80)
    u, v = sample_uniform_xy(25, 20_000, -100, -35, 100, 65)
    distances = shapely.distance(water, shapely.points(u, v))
    levels = np.where(u < 0, 104, 100 - 0.005 * u + 0.01 * np.maximum(v - 9, 0))
    return make_survey(lambda _u, _v: np.minimum(levels + distances / 3, 108), u, v)[distances > 0]


@pytest.mark.parametrize(
    ("make_points", "suffix", "kinds"),
    [
        (make_island_lake, "geojson", ["lake"]),
        (make_island_lake, "dxf", ["lake"]),
        (make_dammed_river, "gpkg", ["river", "river"]),
    ],
)
def test_written_water_gives_the_same_surface(tmp_path, make_points, suffix, kinds):
    points, output = make_points(), tmp_path / f"water.{suffix}"
    surface = terrafit.fit(points, tmp_path / "store", crs=CRS)
    assert f"Wrote {len(kinds)} water polygon" in run_cli("water", tmp_path / "store", "-o", output)
    frame, expected = surface.water(), surface.to_xarray().elevation
    assert sorted(frame.kind) == kinds and frame.is_valid.all() and frame.has_z.all()
    assert frame.area.sum() == pytest.approx(sum(water["area"] for water in surface.info["water"]), rel=0.1)
    restored = terrafit.fit(points, crs=CRS, water=output)
    assert [water["source"] for water in restored.info["water"]] == ["water"] * len(kinds)
    errors = np.abs(restored.to_xarray().elevation - expected)
    assert errors.max() < 0.1 and errors.quantile(0.99) < 0.03
    errors = np.abs(terrafit.fit(points, crs=CRS, water=["none", output]).to_xarray().elevation - expected)
    assert errors.quantile(0.99) < 0.15


def test_a_job_writes_given_and_detected_water(tmp_path):
    points = make_lake_survey(20)
    write_las(tmp_path / "a.las", points)
    write_shapes(tmp_path / "pond.gpkg", shapely.box(35, 35, 45, 45), level=[104.5])
    (tmp_path / "job.toml").write_text(
        f'crs = "{CRS}"\nwater = "pond.gpkg"\n[[survey]]\ninputs = "a.las"\n'
        '[[output]]\npath = "water.shp"\nwater = true\n'
    )
    run_cli("run", tmp_path / "job.toml")
    frame = geopandas.read_file(tmp_path / "water.shp")
    assert_allclose(frame.upstream, [100, 104.5], atol=0.1)
    assert_allclose(frame.area, [np.pi * 20**2, 100], rtol=0.1)
    with pytest.warns(terrafit.TerrafitNotice, match="no flattened water"):
        assert geopandas.read_file(terrafit.fit(points, water="none").water(tmp_path / "none.gpkg")).empty


def test_a_polygon_does_not_change_the_channel_beside_it(tmp_path):
    lake = shapely.Point(0, 0).buffer(30)
    u, v = sample_uniform_xy(26, 15_000, -50, -50, 100, 50)
    distances = shapely.distance(lake | shapely.box(0, -7, 90, 7), shapely.points(u, v))
    points = make_survey(lambda _u, _v: 100 + np.minimum(distances / 2, 4), u, v)[distances > 0]
    surface = terrafit.fit(points, crs=CRS, water=write_shapes(tmp_path / "lake.gpkg", lake, level=[100.0]))
    assert_allclose(predict_local(surface, np.arange(20, 85), np.zeros(65)), 100, atol=0.08)
    areas = [water["area"] for water in surface.info["water"]]
    assert_allclose(areas, [60 * 14, lake.area], rtol=0.15)


def make_building_cloud(path, roughness, roof_class):
    """Write a mound whose top, within 12 m, is hidden by a cover with the given vertical `roughness`."""
    u, v = sample_uniform_xy(27, 14_000, -40, -40, 40, 40)
    is_cover = np.maximum(np.abs(u), np.abs(v)) < 12
    points = make_survey(lambda u, v: 100 - (u**2 + v**2) / 100, u, v)
    points[is_cover, Z] = 108 - 0.3 * np.abs(u[is_cover]) + roughness * (np.sin(u * v * 7)[is_cover] + 1)
    return write_las(path, points, np.where(is_cover, roof_class, 2) if roof_class else 1)


@pytest.mark.parametrize(
    ("roughness", "roof_class", "expected"), [(0, 6, 98.2), (0, 1, 98.2), (0, None, 98.2), (5, 5, 100)]
)
def test_the_ground_stays_within_the_rim_under_a_roof_but_not_under_trees(
    tmp_path, roughness, roof_class, expected
):
    surface = terrafit.fit(make_building_cloud(tmp_path / "a.las", roughness, roof_class))
    assert predict_local(surface, 0, 0) == pytest.approx(expected, abs=0.4)
    assert surface.info["water"] == []


def test_a_pad_follows_updates_and_yields_to_a_breakline(tmp_path):
    u, v = sample_uniform_xy(28, 7000, 40, -40, 80, 40)
    surface = terrafit.fit(make_survey(lambda u, v: 100 - (u**2 + v**2) / 100, u, v), crs=CRS, water="none")
    surface.update(make_building_cloud(tmp_path / "a.las", 0, 6))
    assert predict_local(surface, 0, 0) == pytest.approx(98.2, abs=0.4)
    surface.update(
        breaklines=write_shapes(tmp_path / "a.gpkg", shapely.LineString([(-3, 0, 97), (3, 0, 97)]))
    )
    assert predict_local(surface, 0, 0) == pytest.approx(97, abs=1e-3)


def test_the_ground_under_real_buildings_stays_within_its_rim(data):
    cloud = laspy.read(data / "corpus/fr_0792_town.laz")
    ground = cloud.xyz[cloud.classification == 2]
    raster = terrafit.fit(data / "corpus/fr_0792_town.laz").to_xarray(0.5).elevation
    xy, z = np.dstack(np.meshgrid(raster.x, raster.y)), raster.values
    labels, _ = ndimage.label(
        np.isfinite(z) & (KDTree(ground[:, XY]).query(xy, distance_upper_bound=2)[0] > 2)
    )
    voids = [labels == label for label in np.flatnonzero(np.bincount(labels.ravel()) > 200)[1:]]
    assert len(voids) > 5
    for void in voids:
        is_rim = KDTree(xy[void]).query(ground[:, XY], distance_upper_bound=4)[0] < 4
        assert z[void].max() < ground[is_rim, Z].max() + 0.3
