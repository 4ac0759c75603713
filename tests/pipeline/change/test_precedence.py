"""Precedence among overlapping surveys, in the surface and in its other layers."""

import numpy as np
import pytest
import rasterio
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.ndimage import gaussian_filter, map_coordinates

import terrafit
from pipeline.change.kernels import supersede
from pipeline.change.kernels.change_field import subdivide_cells
from pipeline.change.kernels.precedence import SurveyStatistics
from pipeline.change.kernels.supersede import OutcomeCache, resolve_surveys
from pipeline.spatial.boxes import Box
from pipeline.spatial.columns import XY, X, Y, Z
from pipeline.surface.shards import stored_packs
from tests.pipeline.support import SOUTH, WEST, run_cli, to_local_xy, write_las, write_npy, write_text

SIDE = 100


def compute_seabed(u, v):
    return -10 + 0.4 * np.sin(u / 20) + 0.2 * np.cos(v / 23)


def compute_rippled_seabed(u, v):
    return compute_seabed(u, v) + 0.3 * np.sin(u / 1.5) * np.sin(v / 2)


def add_change(compute_height, change):
    return lambda u, v: compute_height(u, v) + (change(u, v) if callable(change) else change)


def is_in_square(u, v, low, high):
    return (np.minimum(u, v) > low) & (np.maximum(u, v) < high)


class SurveySimulator:
    """A generator of synthetic surveys of a known seabed, in metres from (WEST, SOUTH)."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def sample_at(self, compute_height, u, v, noise=0.03):
        return np.column_stack(
            [WEST + u, SOUTH + v, compute_height(u, v) + self.rng.normal(0, noise, len(u))]
        )

    def sample_swath(self, compute_height, density, low=0, high=SIDE, noise=0.03):
        return self.sample_at(
            compute_height, *self.rng.uniform(low, high, (2, int(density * (high - low) ** 2))), noise
        )

    def sample_lines(self, compute_height, line_spacing, low=10, high=SIDE - 10, noise=0.03):
        u, v = (
            axis.ravel()
            for axis in np.meshgrid(np.arange(low, high + 1, line_spacing), np.arange(low, high, 0.5))
        )
        return self.sample_at(compute_height, u + np.sin(v / 30 + u + self.rng.random()), v, noise)


@pytest.fixture
def simulator():
    return SurveySimulator(0)


def compute_errors(surface, compute_height, low, high):
    u, v = np.meshgrid(*[np.arange(low, high, 0.7)] * 2)
    return surface.predict(WEST + u, SOUTH + v) - compute_height(u, v)


def compute_rms(values):
    return np.sqrt(np.mean(values**2))


def write_raster(path, heights, cell_size):
    """Write the square `heights`, whose first row is the northernmost, north-east of (WEST, SOUTH)."""
    transform = rasterio.Affine(cell_size, 0, WEST, 0, -cell_size, SOUTH + len(heights) * cell_size)
    with rasterio.open(
        path, "w", "GTiff", *heights.shape, 1, "EPSG:32610", transform, "float64", -9999
    ) as file:
        file.write(heights, 1)
    return path


def iterate_before_and_after_fold(surface):
    yield surface
    yield surface.fold()


def compute_layer(surface, name, resolution=1, **settings):
    grid = surface.to_xarray(resolution, layers=name, **settings)
    return *np.meshgrid(grid.x - WEST, grid.y - SOUTH), grid[name].values


@pytest.mark.parametrize(("seed", "density", "change"), [(0, 2, 0.04), (1, 0.5, -0.04)])
def test_layer_thinner_than_noise_is_fully_recovered(seed, density, change):
    simulator = SurveySimulator(seed)
    surface = terrafit.fit(simulator.sample_swath(compute_seabed, 1, noise=0.08), accuracy=0.08)
    surface.update(
        simulator.sample_swath(add_change(compute_seabed, change), density, noise=0.08),
        method="shards",
        accuracy=0.08,
    )
    for state in iterate_before_and_after_fold(surface):
        assert abs(compute_errors(state, add_change(compute_seabed, change), 3, 97).mean()) < 0.004


@pytest.mark.parametrize(
    ("seed", "line_spacing", "silt"),
    [(0, 20, 1.0), (1, 8, 0.05), (2, 20, lambda u, v: np.exp(-((u - 50) ** 2 + (v - 50) ** 2) / 1800))],
    ids=["thick", "thin", "mound"],
)
def test_change_on_lines_is_interpolated_over_earlier_detail(seed, line_spacing, silt):
    simulator = SurveySimulator(seed)
    surface = terrafit.fit(simulator.sample_swath(compute_rippled_seabed, 3))
    surface.update(
        simulator.sample_lines(add_change(compute_rippled_seabed, silt), line_spacing), method="shards"
    )
    for state in iterate_before_and_after_fold(surface):
        assert compute_rms(compute_errors(state, add_change(compute_rippled_seabed, silt), 15, 85)) < 0.025


def test_earlier_detail_contradicted_by_later_lines_is_removed(simulator):
    surface = terrafit.fit(simulator.sample_swath(compute_rippled_seabed, 3)).update(
        simulator.sample_lines(add_change(compute_seabed, -2), 10), method="refit"
    )
    # Farther east, the lines run between the ripples and so do not sample them.
    assert compute_rms(compute_errors(surface, add_change(compute_seabed, -2), 20, 65)) < 0.03


def test_successive_line_surveys_give_latest_change(simulator):
    surface = terrafit.fit(simulator.sample_swath(compute_rippled_seabed, 3))
    for month, low in enumerate((10, 15, 12), 1):
        surface.update(simulator.sample_lines(add_change(compute_rippled_seabed, 0.05 * month), 15, low))
    assert (
        compute_rms(compute_errors(surface.fold(), add_change(compute_rippled_seabed, 0.15), 20, 80)) < 0.02
    )


def test_shards_with_change_can_be_rebuilt_and_withdrawn(simulator, tmp_path):
    surface = terrafit.fit(simulator.sample_swath(compute_rippled_seabed, 2), tmp_path)
    surface.update(
        simulator.sample_lines(add_change(compute_rippled_seabed, 1), 10, 10, 70),
        method="shards",
        date="2024-06-01",
    )
    first = compute_errors(surface, compute_rippled_seabed, 2, 98)
    surface.update(
        simulator.sample_swath(add_change(compute_rippled_seabed, 0.5), 0.05, 40, 90),
        "may",
        "shards",
        date="2024-05-01",
    )
    reader, both = terrafit.open(tmp_path), compute_errors(surface, compute_rippled_seabed, 2, 98)
    assert [survey["state"] for survey in surface.info["surveys"]] == ["in tiles", "in shards", "in shards"]
    assert_allclose(
        compute_errors(surface.withdraw("may"), compute_rippled_seabed, 2, 98), first, rtol=0, atol=1e-6
    )
    stored_packs.read_samples.cache_clear()
    assert_allclose(compute_errors(reader, compute_rippled_seabed, 2, 98), both, rtol=0, atol=1e-6)


def test_repeated_lines_supersede_earlier_lines(simulator):
    surface = terrafit.fit(simulator.sample_lines(compute_seabed, 20, 0, 200))
    surface.update(simulator.sample_lines(add_change(compute_seabed, 0.06), 20, 0, 200), method="refit")
    assert abs(compute_errors(surface, add_change(compute_seabed, 0.06), 20, 180).mean()) < 0.01


@pytest.mark.parametrize("seed", [0, 1])
def test_sparse_resurvey_is_accepted_as_change_except_for_its_outlier(seed):
    simulator = SurveySimulator(seed)
    u, v = (axis.ravel() + simulator.rng.normal(0, 0.5, 64) for axis in np.mgrid[8:93:12, 8:93:12])
    later = simulator.sample_at(add_change(compute_seabed, 2), u, v)
    later[27, Z] += 15
    surface = terrafit.fit(simulator.sample_swath(compute_seabed, 1)).update(later).fold()
    assert compute_rms(compute_errors(surface, add_change(compute_seabed, 2), 14, 86)) < 0.04
    assert len(surface.blunders()) == 1


def test_outliers_of_a_later_survey_supersede_no_earlier_points(simulator):
    earlier, later = (simulator.sample_swath(compute_seabed, 1) for _ in range(2))
    later[:50, Z] += 5
    counts = compute_layer(terrafit.fit(earlier).update(later), "count")[2]
    assert counts.sum() == len(earlier) + len(later)


def test_outliers_of_the_earlier_survey_do_not_erase_its_detail(simulator):
    earlier = simulator.sample_swath(compute_rippled_seabed, 3)
    earlier[:150, Z] += simulator.rng.uniform(5, 50, 150)
    compute_silted = add_change(compute_rippled_seabed, 1)
    surface = terrafit.fit(earlier).update(simulator.sample_lines(compute_silted, 10), method="refit")
    assert compute_rms(compute_errors(surface, compute_silted, 15, 85)) < 0.04


def test_shards_are_accurate_where_lines_replace_the_lines_between_them():
    simulator = SurveySimulator(3)  # These lines wander far enough to leave one-sided gaps.
    compute_silted = add_change(compute_seabed, 1)
    surface = terrafit.fit(simulator.sample_lines(compute_seabed, 10))
    surface.update(simulator.sample_lines(compute_silted, 10, 15), method="shards")
    # This smooth bed gets almost no tension, and a refit then has the same error, 0.051.
    assert compute_rms(compute_errors(surface, compute_silted, 20, 80)) < 0.055


@pytest.mark.parametrize(("density", "swath_side"), [(4, 40), (1, 25)])
def test_survey_of_swath_and_single_lines_carries_change_and_preserves_detail(simulator, density, swath_side):
    compute_silted = add_change(compute_rippled_seabed, 1)
    lines = simulator.sample_lines(compute_silted, 10, 0, 71)
    lines = lines[np.maximum(*to_local_xy(lines)) > swath_side]
    mixed = np.vstack([lines, simulator.sample_swath(compute_silted, density, 0, swath_side)])
    surface = terrafit.fit(simulator.sample_swath(compute_rippled_seabed, 2, 0, 70)).update(mixed)
    assert compute_rms(compute_errors(surface, compute_silted, 3, 66)) < 0.02


def test_consistent_surveys_all_contribute_and_preserve_detail(simulator):
    surface = terrafit.fit(simulator.sample_swath(compute_rippled_seabed, 3), date="2024-01-01")
    surface.update(simulator.sample_lines(compute_rippled_seabed, 20), date="2024-06-01").update(
        simulator.sample_swath(compute_rippled_seabed, 2, 20, 60)
    ).fold()
    assert compute_rms(compute_errors(surface, compute_rippled_seabed, 13, 87)) < 0.02
    assert compute_layer(surface, "count")[2].sum() == pytest.approx(surface.info["points"], rel=0.002)


@pytest.mark.parametrize("is_inaccurate_later", [True, False])
def test_accurate_lines_correct_bias_of_inaccurate_swath(simulator, is_inaccurate_later):
    accurate = simulator.sample_lines(compute_seabed, 40, 10, 170, 0.1), 0.15
    inaccurate = simulator.sample_swath(add_change(compute_seabed, 0.6), 0.25, 0, 180, 0.3), 1
    (first, accuracy), (second, second_accuracy) = (
        (accurate, inaccurate) if is_inaccurate_later else (inaccurate, accurate)
    )
    surface = terrafit.fit(first, accuracy=accuracy).update(second, accuracy=second_accuracy)
    assert abs(compute_errors(surface, compute_seabed, 15, 165).mean()) < 0.05
    u, v, survey_ids = compute_layer(surface, "survey", 2)
    assert (survey_ids[is_in_square(u, v, 15, 165)] == (1 if is_inaccurate_later else 2)).all()


def test_inaccurate_survey_applies_only_where_change_far_exceeds_its_accuracy(simulator):
    compute_dredged = add_change(compute_seabed, lambda u, v: -4.0 * is_in_square(u, v, 30, 70))
    surface = terrafit.fit(simulator.sample_swath(compute_seabed, 1), accuracy=0.05)
    with pytest.warns(terrafit.TerrafitNotice, match="gives way.*--priority 1"):
        surface.update(
            simulator.sample_swath(add_change(compute_dredged, 0.4), 1, noise=0.2),
            method="refit",
            accuracy=0.5,
        )
    assert compute_rms(compute_errors(surface, compute_seabed, 2, 22)) < 0.02
    assert compute_rms(compute_errors(surface, add_change(compute_dredged, 0.4), 38, 62)) < 0.1
    u, v, survey_ids = compute_layer(surface, "survey")
    assert (survey_ids[is_in_square(u, v, 33, 67)] == 2).all()
    assert (survey_ids[is_in_square(u, v, 2, 98) & ~is_in_square(u, v, 22, 78)] == 1).all()


def test_accuracy_defaults_to_measured_noise(simulator):
    surface = terrafit.fit(simulator.sample_swath(compute_seabed, 1)).update(
        simulator.sample_swath(add_change(compute_seabed, 0.2), 1, noise=0.3)
    )
    assert compute_rms(compute_errors(surface, compute_seabed, 3, 97)) < 0.02


@pytest.mark.parametrize(
    ("first", "second", "rise"),
    [(("--priority", 1), (), 0), (("--accuracy", 0.03), ("--accuracy", 1, "--priority", 2), 1)],
)
def test_priority_overrides_dates_and_accuracies(simulator, tmp_path, first, second, rise):
    store = tmp_path / "store"
    run_cli(
        "ingest", store, write_npy(tmp_path / "a.npy", simulator.sample_swath(compute_seabed, 0.5)), *first
    )
    run_cli("fit", store)
    run_cli(
        "update",
        store,
        write_npy(tmp_path / "b.npy", simulator.sample_swath(add_change(compute_seabed, 1), 0.5)),
        *second,
    )
    assert compute_rms(compute_errors(terrafit.open(store), add_change(compute_seabed, rise), 5, 95)) < 0.05


def test_a_later_raster_replaces_an_earlier_one_cell_for_cell(tmp_path):
    u, v = np.meshgrid(np.arange(60) + 0.5, np.arange(60)[::-1] + 0.5)
    before, after = (
        compute_rippled_seabed(u, v),
        compute_rippled_seabed(u, v) + np.random.default_rng(0).normal(0, 0.01, u.shape),
    )
    is_void = is_in_square(u, v, 20, 26) | (u > 50)
    write_raster(tmp_path / "a.tif", before, 1)
    write_raster(tmp_path / "b.tif", np.where(is_void, -9999, after), 1)
    grid = terrafit.fit(tmp_path / "a.tif").update(tmp_path / "b.tif").to_xarray(layers="elevation,count")
    assert_allclose(grid.elevation, np.where(is_void, before, after), rtol=0, atol=0.003)
    assert (grid["count"] == 1).all()


def make_rough_site(simulator, path):
    """Return a rough terrain's height function, a raster of its 5 m cell means, and random tracks over it."""
    white_noise = simulator.rng.normal(size=(SIDE, SIDE))
    heights = 100 + sum(scale**1.7 * gaussian_filter(white_noise, scale) for scale in (1, 2, 4, 8))

    def compute_height(u, v):
        return map_coordinates(heights, [v - 0.5, u - 0.5], mode="nearest")

    starts, angles = simulator.rng.uniform(0, SIDE, (2, 16, 1)), simulator.rng.uniform(0, np.pi, (16, 1))
    u, v = starts + np.array([np.cos(angles), np.sin(angles)]) * np.arange(-150, 150, 0.4)
    is_inside = is_in_square(u, v, 0, SIDE)
    tracks = simulator.sample_at(compute_height, u[is_inside], v[is_inside], 0.01)
    return (
        compute_height,
        write_raster(path, heights.reshape(20, 5, 20, 5).mean(axis=(1, 3))[::-1], 5),
        tracks,
    )


@pytest.mark.parametrize(("seed", "is_grid_later"), [(0, False), (1, True)])
def test_tracks_improve_a_background_grid(tmp_path, seed, is_grid_later):
    compute_height, grid, tracks = make_rough_site(SurveySimulator(seed), tmp_path / "grid.tif")
    first, second = (tracks, grid) if is_grid_later else (grid, tracks)
    combined = terrafit.fit(first).update(second).fold()
    errors, grid_errors = (
        compute_errors(surface, compute_height, 5, 95) for surface in (combined, terrafit.fit(grid))
    )
    assert compute_rms(errors) < 0.9 * compute_rms(grid_errors)
    assert compute_layer(combined, "count")[2].sum() > 0.99 * combined.info["points"]


def test_tracks_replace_a_background_grid_where_the_ground_changed(simulator, tmp_path):
    compute_height, grid, tracks = make_rough_site(simulator, tmp_path / "grid.tif")
    tracks[:, Z] += 10
    surface = terrafit.fit(grid).update(tracks, method="refit")
    assert abs(np.median(compute_errors(surface, add_change(compute_height, 10), 25, 75))) < 0.2


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(0, 999), st.integers(1, 60))
def test_subdivided_cells_reproduce_a_plane_in_any_order(seed, point_count):
    rng = np.random.default_rng(seed)
    cells, fine = (
        np.column_stack([xy, xy @ (0.3, -0.2), np.ones(len(xy))])
        for xy in (3.0 * np.indices((10, 10)).reshape(2, -1).T, rng.uniform(0, 12, (point_count, 2)))
    )
    points, shuffled = (
        rows[np.lexsort(rows[:, XY].T)]
        for rows in (
            subdivide_cells(cells, fine, 3),
            subdivide_cells(rng.permutation(cells), rng.permutation(fine), 3),
        )
    )
    assert_allclose(points, shuffled, atol=1e-6)
    assert_allclose(points[:, Z], 0.3 * points[:, X] - 0.2 * points[:, Y], atol=0.01)
    assert_array_equal(Box(17.5, 0, 30, 30).select(points)[:, -1], np.ones(40))
    assert (points[:, -1] == 0.25).any()


@pytest.mark.parametrize("date", ["2015-01-01", "2025-01-01"])
def test_water_returns_never_supersede_soundings(simulator, tmp_path, date):
    def compute_height(u, _v):
        return np.where(u < 70, -0.12 * np.abs(u - 70) ** (2 / 3), 0.04 * (u - 70))

    lidar = simulator.sample_swath(lambda u, v: np.maximum(compute_height(u, v), 0), 0.6)
    path = write_las(tmp_path / "coast.las", lidar, np.where(to_local_xy(lidar)[0] < 70, 9, 2))
    surface = terrafit.fit(path, date="2020-01-01")
    u, v = (axis.ravel() for axis in np.meshgrid(np.arange(0, 45.0), np.arange(0, SIDE + 1, 20.0)))
    surface.update(simulator.sample_at(compute_height, u, v), "boat", date=date, soundings="yes")
    assert np.abs(compute_errors(surface, compute_height, 3, 97)).max() < 0.3
    u, v, shoals = compute_layer(surface, "elevation", shoal_safe=True)
    assert np.nanmax(shoals[u < 45]) < -0.7
    assert np.abs(compute_errors(surface.withdraw("boat"), lambda *_: 0, 5, 60)).max() < 0.05


@pytest.mark.parametrize(
    ("method", "compute_depth"),
    [
        ("shards", lambda u, v: 3 * np.maximum(1 - np.hypot(u, v) / 12, 0)),
        ("refit", lambda u, v: 3 * np.maximum(1 - np.hypot(u, v) / 12, 0)),
        ("shards", lambda u, v: 2 * np.clip((12 - np.maximum(abs(u), abs(v))) / 3, 0, 1)),
    ],
    ids=["cone-shards", "cone-refit", "trench-shards"],
)
def test_new_pit_in_smooth_seabed_is_as_accurate_as_separate_fit(simulator, method, compute_depth):
    compute_dredged = add_change(compute_seabed, lambda u, v: -compute_depth(u - 50, v - 50))
    later = simulator.sample_swath(compute_dredged, 1, 20, 80)
    surface = terrafit.fit(simulator.sample_swath(compute_seabed, 1)).update(later, method=method)
    assert compute_rms(compute_errors(surface, compute_dredged, 34, 66)) < 1.2 * compute_rms(
        compute_errors(terrafit.fit(later), compute_dredged, 34, 66)
    )


@pytest.mark.parametrize("sign", [1, -1], ids=["heights", "depths"])
def test_superseded_soundings_are_excluded_from_point_layers(simulator, tmp_path, sign):
    before, after = (
        simulator.sample_swath(compute_seabed, 1),
        simulator.sample_swath(add_change(compute_seabed, -4), 2, 30, 70),
    )
    after[0] = WEST + 50.5, SOUTH + 50.5, -5  # The fit rejects this point as an outlier.
    header = "x,y,z" if sign > 0 else "x,y,depth"
    first, second = (
        write_text(tmp_path / f"{n}.csv", p * (1, 1, sign), header) for n, p in enumerate([before, after])
    )
    surface = terrafit.fit(first).update(second)
    u, v, shoal = compute_layer(surface, "elevation", shoal_safe=True)
    is_dredged, is_outlier = is_in_square(u, v, 34, 66), (u == 50.5) & (v == 50.5)
    assert sign * shoal[is_outlier] == pytest.approx(-5)
    for heights in shoal, compute_layer(surface, "highest")[2], compute_layer(surface, "lowest")[2]:
        assert np.nanmax((sign * heights - compute_seabed(u, v))[is_dredged & ~is_outlier]) < -3.5
    assert (
        compute_layer(surface, "count")[2][is_dredged].sum()
        == is_in_square(*to_local_xy(after), 34, 66).sum()
    )


def test_a_wreck_between_later_lines_stays_until_it_is_measured_again(simulator):
    def compute_wreck(u, v):
        return 3.0 * ((np.abs(u - 40) < 3) & (np.abs(v - 50) < 7))

    def measure_wreck_heights():
        u, v, heights = compute_layer(surface, "elevation", shoal_safe=True)
        return (heights - compute_seabed(u, v))[(np.abs(u - 40) < 2) & (np.abs(v - 50) < 6)]

    surface = terrafit.fit(simulator.sample_swath(add_change(compute_seabed, compute_wreck), 3)).update(
        simulator.sample_lines(add_change(compute_seabed, -0.5), 20)
    )
    assert measure_wreck_heights().min() > 2.4
    surface.update(simulator.sample_swath(add_change(compute_seabed, -0.5), 3, 25, 75))
    assert measure_wreck_heights().max() < 0


def test_the_survey_layer_has_solid_footprints(simulator):
    surface = terrafit.fit(simulator.sample_swath(compute_seabed, 1)).update(
        simulator.sample_lines(add_change(compute_seabed, 1), 20, 10, 70)
    )
    u, v, survey_ids = compute_layer(
        surface.update(simulator.sample_swath(compute_seabed, 0.05, 60, 100)), "survey"
    )
    assert (survey_ids[is_in_square(u, v, 13, 58)] == 2).all() and (
        survey_ids[is_in_square(u, v, 68, 93)] == 3
    ).all()
    assert (survey_ids[(u > 2) & (u < 55) & (v > 73) & (v < 98)] == 1).all()


def test_uncertainty_includes_each_surveys_stated_accuracy(simulator):
    u, v = (axis.ravel() for axis in np.mgrid[-455:600:100, -455:600:100])
    surface = terrafit.fit(simulator.sample_swath(compute_seabed, 1, noise=0.05), accuracy=0.05)
    surface.update(simulator.sample_at(lambda u, _v: 0 * u - 9, u, v, 0), accuracy=2)
    u, v, deviations = compute_layer(surface, "uncertainty", 5, max_gap=np.inf)
    assert 0.05 <= np.median(deviations[is_in_square(u, v, 10, 90)]) < 0.1
    assert 2 <= np.median(deviations[is_in_square(u, v, -400, -100)]) < 4


@pytest.mark.parametrize(("silt", "is_growth_expected"), [(1, True), (0, False)])
def test_uncertainty_grows_between_lines_only_after_change(simulator, silt, is_growth_expected):
    surface = terrafit.fit(simulator.sample_swath(compute_seabed, 2)).update(
        simulator.sample_lines(add_change(compute_seabed, silt), 20)
    )
    u, v, deviations = compute_layer(surface, "uncertainty")
    on_lines, between = (
        np.median(deviations[(np.abs(u - offset) < 1) & is_in_square(u, v, 20, 80)]) for offset in (50, 60)
    )
    assert (between > 2 * on_lines) == is_growth_expected


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(0, 999), st.sampled_from([1.0, 4.0]), st.sampled_from([0.0, 0.05, 2.0]))
def test_resolution_is_independent_of_order_and_points_beyond_halo(seed, spacing, change):
    simulator, box = SurveySimulator(seed), Box(20, 20, 40, 40)
    compute_dredged = add_change(compute_seabed, lambda u, v: -change * (np.hypot(u - 35, v - 30) < 20))
    surveys = [
        simulator.sample_swath(compute_seabed, 1, 0, 160),
        simulator.sample_swath(compute_dredged, spacing**-2, 0, 160),
    ]
    surveys = [
        np.column_stack([*to_local_xy(points), points[:, Z], np.ones(len(points))]) for points in surveys
    ]
    statistics = [SurveyStatistics(step, step, step, 0.03) for step in (1.0, spacing)]

    def select_retained_rows(surveys):
        resolved = resolve_surveys(surveys, statistics, 0.001)
        rows = box.select(np.column_stack([resolved.rows, resolved.max_smoothings])[resolved.is_kept])
        return rows[np.argsort(rows[:, 0])]

    nearby = [simulator.rng.permutation(box.buffer(statistics[1].halo).select(rows)) for rows in surveys]
    assert_allclose(select_retained_rows(nearby), select_retained_rows(surveys), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("is_contours", [True, False])
def test_contours_do_not_supersede_spot_heights(simulator, is_contours):
    surveys = [
        simulator.sample_swath(add_change(compute_seabed, 2), 0.01),
        simulator.sample_swath(compute_seabed, 1),
    ]
    surveys = [
        np.column_stack([*to_local_xy(points), points[:, Z], np.ones(len(points))]) for points in surveys
    ]
    statistics = [
        SurveyStatistics(10, 10, 10, 0.03),
        SurveyStatistics(1, 1, 1, 0.03, is_contours=is_contours),
    ]
    assert resolve_surveys(surveys, statistics, 0.001).is_kept.all() == is_contours


def test_inaccurate_points_beside_accurate_survey_gain_no_weight(simulator):
    surveys = [
        simulator.sample_swath(add_change(compute_seabed, 2), 0.01, -50, 150),
        simulator.sample_swath(compute_seabed, 1),
    ]
    surveys = [
        np.column_stack([*to_local_xy(points), points[:, Z], np.ones(len(points))]) for points in surveys
    ]
    resolved = resolve_surveys(
        surveys,
        [
            SurveyStatistics(10, 10, 10, 0.1, 1.0, is_accuracy_stated=True),
            SurveyStatistics(1, 1, 1, 0.03, 0.05, is_accuracy_stated=True),
        ],
        0.001,
    )
    assert not resolved.is_kept.all()
    assert np.isinf(resolved.max_smoothings[resolved.survey_indices == 0]).all()


def test_blockwise_resolution_equals_single_block(simulator, monkeypatch):
    compute_dredged = add_change(
        compute_seabed, lambda u, v: -2 * np.maximum(1 - np.hypot(u - 60, v - 60) / 20, 0)
    )
    surveys = [
        simulator.sample_swath(compute_seabed, 1, 0, 200),
        simulator.sample_swath(compute_dredged, 1, 0, 200),
    ]
    surveys = [
        np.column_stack([*to_local_xy(points), points[:, Z], np.ones(len(points))]) for points in surveys
    ]
    single_block = resolve_surveys(surveys, [SurveyStatistics(1, 1, 1, 0.03)] * 2, 0.001)
    monkeypatch.setattr(supersede, "MAX_CELLS_PER_SIDE", 128)
    monkeypatch.setattr(supersede, "_outcome_cache", OutcomeCache())
    blockwise = resolve_surveys(surveys, [SurveyStatistics(1, 1, 1, 0.03)] * 2, 0.001)
    assert not single_block.is_kept.all()
    assert_array_equal(blockwise.is_kept, single_block.is_kept)
    assert_allclose(blockwise.max_smoothings, single_block.max_smoothings)
