"""The ground filter: its accuracy, when it runs, and its independence of point order and tiling."""

import json
from functools import partial

import laspy
import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial import cKDTree

import terrafit
from pipeline.classification import plan
from pipeline.classification.kernels import octants
from pipeline.ingest.stacking import STACKING_PARAMETERS, compute_stacked_fraction, count_roofs
from pipeline.spatial.columns import XY, Z
from tests.pipeline.scenes import (
    compute_crown_heights,
    compute_terrain,
    make_points,
    make_village,
    make_woodland,
)
from tests.pipeline.support import (
    CELL_U,
    CELL_V,
    GRID,
    compute_waves,
    get_cli_error,
    grid_points,
    run_cli,
    sample_randomly,
    to_local_xy,
    write_las,
    write_npy,
    write_text,
)


def compute_ground_mask(points, **settings):
    return terrafit.classify(points, ground_only=True, **settings) == 2


def fit_and_get_survey_info(source, **settings):
    return terrafit.fit(source, **settings).info["surveys"][0]


@pytest.mark.parametrize(("density", "side"), [(0.2, 200), (2, 100), (60, 50)])
def test_trees_and_houses_are_removed_at_any_density(density, side):
    points, is_true_ground = make_village(side, density)
    ground_mask = compute_ground_mask(points)
    assert ground_mask[is_true_ground].mean() > 0.99 and ground_mask[~is_true_ground].mean() < 0.002


def test_crowns_without_ground_returns_are_removed():
    points, is_true_ground = make_village(penetration_rate=0)
    assert np.mean(compute_ground_mask(points) != is_true_ground) < 0.005


@pytest.mark.parametrize(
    "relief",
    [
        lambda u, v: 10 * (u + 0.3 * v > 70),
        lambda u, v: np.clip(4 - 0.5 * (np.abs(u - 0.2 * v - 40) - 2), 0, 4),
        lambda u, v: 6 * np.clip(np.hypot(u - 60, v - 60) // 15, 0, 3),
    ],
    ids=["cliff", "levee", "quarry"],
)
def test_bare_earth_relief_is_classified_as_ground(relief):
    points = sample_randomly(lambda u, v: compute_terrain(u, v) + relief(u, v), 20_000, 120, 0.03)
    assert compute_ground_mask(points).mean() > 0.99


@pytest.mark.parametrize("seed", range(2))
def test_closed_canopy_with_sloping_edges_is_removed(seed):
    points, rng = sample_randomly(compute_terrain, 30_000, noise=0.04, seed=seed), np.random.default_rng(seed)
    xy = np.column_stack(to_local_xy(points)) - 50
    distances, nearest = cKDTree(rng.uniform(-35, 35, (450, 2))).query(xy, 3)
    crowns = (rng.uniform(9, 13, 450)[nearest] * (1 - 0.3 * (distances / 4) ** 2)).max(axis=1)
    heights = np.clip((35 - np.hypot(*xy.T)) / 4, 0, 1) * np.maximum(crowns, 7)
    ground_mask = compute_ground_mask(points + np.outer(heights, [0, 0, 1]))
    assert ground_mask[heights > 1.5].mean() < 0.001 and ground_mask[heights == 0].mean() > 0.99


@pytest.mark.parametrize("seed", range(2))
def test_embankment_that_the_edges_cut_is_ground(seed):
    u, v, noise = np.random.default_rng(seed).random((3, 7000)) * [[320], [110], [0.25]]
    heights = np.clip(7 - 1.3 * (np.abs(0.7 * (u + v) - 80) - 4), 0, 7)
    assert compute_ground_mask(make_points(u, v, 100 + heights + noise))[heights > 0].mean() > 0.98


@pytest.mark.parametrize("seed", range(2))
def test_small_cone_and_pile_in_walled_bay_keep_their_volumes(seed):
    def compute_piles(u, v):
        bay = np.where((np.abs(u - 15) < 5) & (v < 30), np.clip((v - 18) * 0.7, 0, 3), 0)
        return bay + np.clip(2 - 0.8 * np.hypot(u - 32, v - 25), 0, None)

    points = sample_randomly(compute_piles, 25_000, 40, 0.02, seed)
    u, v = to_local_xy(points)
    points[(np.abs(u - 15) < 5.6) & (v > 18) & (v < 30.6) & ((np.abs(u - 15) > 5) | (v > 30)), Z] = 3.2
    surface = terrafit.fit(points, classify="always")
    for west, south, east, north in (10.1, 17, 19.9, 29.9), (28, 21, 36, 29):
        u, v = np.mgrid[west:east:0.1, south:north:0.1].reshape(2, -1)
        actual = surface.predict(*make_points(u, v, 0)[:, XY].T)
        assert actual.sum() == pytest.approx(compute_piles(u, v).sum(), rel=0.05)


def test_warehouse_spanning_four_tiles_is_removed(monkeypatch):
    monkeypatch.setattr(plan, "MAX_TILE_SIZE", 200)
    points = sample_randomly(lambda u, _v: 50 + 0.005 * u, 90_000, 300, 0.03)
    is_roof = (np.abs(np.array(to_local_xy(points)) - [[170], [140]]) < 75).all(axis=0)
    points[is_roof, Z] = 60
    ground_mask = compute_ground_mask(points)
    assert not ground_mask[is_roof].any() and ground_mask[~is_roof].mean() > 0.995


def test_bridge_is_removed_and_road_is_ground():
    points = sample_randomly(lambda u, _v: 100 - np.clip(12 - 0.6 * np.abs(u - 60), 0, 7), 25_000, 120, 0.03)
    v = to_local_xy(points)[1]
    is_deck = (np.abs(v - 60) < 5) & (points[:, Z] < 99.9)
    is_high = is_deck & (points[:, Z] < 97)
    points[is_deck, Z] = 100
    ground_mask = compute_ground_mask(points)
    assert ground_mask[is_high].mean() < 0.02 and ground_mask[~is_deck].mean() > 0.99


@pytest.mark.parametrize(("density", "side"), [(2, 100), (100, 30)])
def test_low_and_high_noise_get_classes_7_and_18(density, side):
    points, rng = sample_randomly(compute_terrain, density * side**2, side, 0.02), np.random.default_rng(1)
    low_noise_count = len(points) // 200
    points[:low_noise_count, Z] -= rng.uniform(3, 20, low_noise_count)
    points[low_noise_count : low_noise_count + 3, Z] += [60, 100, 140]
    classes = terrafit.classify(points)
    assert (
        np.mean(classes[:low_noise_count] == 7) > 0.98
        and (classes[low_noise_count : low_noise_count + 3] == 18).all()
    )
    assert np.mean(classes[low_noise_count + 3 :] == 2) > 0.99


def test_classes_are_independent_of_unit():
    points, _ = make_village()
    in_feet = compute_ground_mask(points / 0.3048, crs="EPSG:2992")
    assert np.mean(in_feet != compute_ground_mask(points)) < 0.001


@pytest.mark.parametrize("seed", range(2))
def test_classes_are_independent_of_order_and_chunks(seed, monkeypatch):
    monkeypatch.setattr(plan, "MAX_TILE_SIZE", 64)
    rng, points = np.random.default_rng(seed), make_village(seed=seed)[0].round(1)
    order, chunk_size = rng.permutation(len(points)), int(rng.integers(500, 5000))
    assert_array_equal(
        terrafit.classify(points[order], chunk_size=chunk_size), terrafit.classify(points)[order]
    )


def test_tiles_leave_no_seams(data, monkeypatch):
    points = laspy.read(data / "terrain/topography.laz").xyz
    untiled = compute_ground_mask(points)
    monkeypatch.setattr(plan, "MAX_TILE_SIZE", 150)
    assert np.mean(compute_ground_mask(points) != untiled) < 0.01


def test_unclassified_cloud_gives_bare_earth_and_stores_original_classes(tmp_path):
    points, is_true_ground = make_village()
    heights, printed = grid_points(
        write_las(tmp_path / "a.laz", points, 0), *GRID, "--max-gap", "inf", "--store", tmp_path / "store"
    )
    assert_allclose(heights, compute_terrain(CELL_U, CELL_V), atol=0.25)
    (survey,) = json.loads(run_cli("info", tmp_path / "store", "--json"))["surveys"]
    assert survey["found_ground"] == pytest.approx(is_true_ground.sum(), rel=0.01)
    assert f"{survey['found_ground']:,} points found to be ground" in printed
    (part,) = tmp_path.glob("store/surveys/*/fitted/0")
    assert not zarr.open(part / "returns", mode="r")[:, 0].any()
    assert (zarr.open(part / "labels", mode="r")[:] == 2).all()


@pytest.mark.parametrize("flags", [("--classes", "all"), ("--classify", "never"), ("--soundings", "yes")])
def test_the_filter_can_be_turned_off(tmp_path, flags):
    printed = run_cli(
        "ingest", tmp_path / "store", write_las(tmp_path / "a.las", make_village()[0], 1), *flags
    )
    assert "20,000 used" in printed and "found by terrafit" not in printed


def test_tables_are_classified_only_if_points_overlap_vertically(tmp_path):
    points, is_true_ground = make_woodland()
    assert fit_and_get_survey_info(write_text(tmp_path / "a.csv", points))["points"] == pytest.approx(
        is_true_ground.sum(), rel=0.01
    )
    cliff = sample_randomly(lambda u, _v: 100 + 10 * (u > 50), 5000)
    blunders = sample_randomly(compute_waves, 10_000)
    blunders[:400, Z] += np.tile([10, -10], 200)
    for bare_earth in (
        points[is_true_ground],
        cliff,
        blunders,
        sample_randomly(compute_waves, 5000, noise=2),
    ):
        printed = run_cli(
            "ingest", tmp_path / f"{bare_earth.sum()}", write_npy(tmp_path / "b.npy", bare_earth)
        )
        assert "found by terrafit" not in printed
    assert fit_and_get_survey_info(cliff, classify="always")["found_ground"] > 4900


def test_symmetric_scatter_of_vegetation_is_not_taken_for_noise():
    """Returns fill a thicket uniformly, and scattered trees leave some patches bare."""
    rng = np.random.default_rng(0)
    thicket, scattered_trees = rng.uniform(0, (3, 3, 15), (2, 256, 48, 3))
    scattered_trees[..., Z] = rng.normal(0, rng.choice([0.03, 4, 4], (256, 1)), (256, 48))
    for patches in thicket, scattered_trees:
        assert compute_stacked_fraction(patches) > STACKING_PARAMETERS.min_stacked_fraction


def test_soundings_are_distinguished_from_land_below_datum(tmp_path):
    def is_soundings(name, points, classes=1, *flags):
        printed = run_cli("ingest", tmp_path / name, write_las(tmp_path / "a.las", points, classes), *flags)
        assert ("Soundings" in printed) != ("found by terrafit" in printed)
        return "Soundings" in printed

    points, is_true_ground = make_woodland()
    low = points - [0, 0, 130]
    assert is_soundings("seabed", low[is_true_ground]) and is_soundings("class", points, 40)
    assert not is_soundings("woods", low) and not is_soundings(
        "told", low[is_true_ground], 1, "--soundings", "no"
    )
    cloud = laspy.read(write_las(tmp_path / "a.las", low[is_true_ground], 2))
    cloud.number_of_returns[::50] = 2
    assert not fit_and_get_survey_info(cloud)["soundings"]


def make_hamlet(seed, corners=((10, 12), (60, 20), (25, 70), (70, 75))):
    """Return treeless points with a flat roof at each of `corners`, and their ground mask."""
    points = sample_randomly(compute_terrain, 20_000, noise=0.03, seed=seed)
    offsets = np.column_stack(to_local_xy(points))[:, None] - corners
    is_roof = ((offsets > 0) & (offsets < (16, 11))).all(axis=2).any(axis=1)
    return points + np.outer(is_roof, [0, 0, 6]), ~is_roof


@pytest.mark.parametrize(
    ("write", "name", "shift"), [(write_npy, "a.npy", 0), (partial(write_las, classes=0), "a.las", -130)]
)
def test_buildings_show_that_a_table_or_a_site_below_zero_is_land(tmp_path, write, name, shift):
    points, is_true_ground = make_hamlet(seed=abs(shift))
    survey = fit_and_get_survey_info(write(tmp_path / name, points + np.array([0, 0, shift])))
    assert not survey["soundings"] and survey["points"] == pytest.approx(is_true_ground.sum(), rel=0.005)


def test_seabed_with_wrecks_is_not_classified(tmp_path):
    points = make_hamlet(0, [(10, 12), (60, 20)])[0] - (0, 0, 130)
    printed = run_cli("ingest", tmp_path / "store", write_las(tmp_path / "a.las", points, 0))
    assert "Soundings" in printed and "20,000 used" in printed


@pytest.mark.parametrize(
    ("profile", "expected"),
    [
        ([0, 0, 5, 5, 5, 5, 5, 5, 5, 5], 4),
        ([5, 5, 0, 0, 0, 0, 0, 0, 0, 0], 0),
        ([0, 1.5, 3, 4.5, 6, 6, 6, 6, 6, 6], 0),
        ([0, 0, 0, 0, 0, 0, 0, 0, 5, 5], 0),
    ],
    ids=["roofs", "pits", "piles", "containers"],
)
def test_only_wide_surfaces_above_walls_are_roofs(profile, expected):
    heights = np.tile(np.r_[profile, profile[::-1]], 2).astype(np.float32)
    assert count_roofs(np.minimum.outer(heights, heights), wall_height=2) == expected


def test_key_points_do_not_make_a_file_classified(tmp_path):
    points, is_true_ground = make_hamlet(0)
    classes = np.where(is_true_ground, np.where(np.arange(len(points)) % 200, 1, 8), 6)
    path = write_las(tmp_path / "a.las", points, classes)
    assert fit_and_get_survey_info(path)["points"] == pytest.approx(is_true_ground.sum(), rel=0.005)
    assert_array_equal(terrafit.classify(path)[classes != 1], classes[classes != 1])


def test_unclassified_area_follows_supplied_classification(tmp_path):
    """Tussocks 0.6 m high are ground in the unclassified area only if they are in the supplied classes."""
    points, rng = sample_randomly(compute_terrain, 60_000, 150, 0.02), np.random.default_rng(1)
    u, v = to_local_xy(points)
    points[:, Z] += (trees := compute_crown_heights(u, v) * (rng.random(len(u)) < 0.7))
    is_tussock = (rng.random(len(u)) < 0.1) & (trees == 0)
    points[is_tussock, Z] += 0.6
    for is_tussock_ground in (True, False):
        supplied = np.where((trees == 0) & (u < 90) & (is_tussock_ground | ~is_tussock), 2, 1)
        classes = terrafit.classify(write_las(tmp_path / "a.las", points, supplied), ground_only=True)
        assert_array_equal(classes[u < 90], supplied[u < 90])
        assert np.mean(classes[(u > 93) & (trees == 0) & ~is_tussock] == 2) > 0.99
        assert np.mean((classes[(u > 93) & is_tussock] == 2) == is_tussock_ground) > 0.9
        assert not (classes[trees > 0] == 2).any()


def test_wide_roof_or_lake_in_classified_survey_is_not_reclassified(tmp_path):
    points = sample_randomly(lambda u, _v: 50 + 0 * u, 40_000, 200, 0.02)
    is_inside = (np.abs(np.array(to_local_xy(points)) - 100) < 45).all(axis=0)
    roof_path = write_las(
        tmp_path / "a.las", points + np.outer(is_inside, [0, 0, 9]), np.where(is_inside, 0, 2)
    )
    assert_array_equal(terrafit.classify(roof_path), np.where(is_inside, 0, 2))
    mask = ~is_inside | (np.arange(len(points)) % 20 == 0)
    lake_path = write_las(tmp_path / "b.las", points[mask], np.where(is_inside, 1, 2)[mask])
    assert_array_equal(terrafit.classify(lake_path), np.where(is_inside, 1, 2)[mask])


@pytest.mark.parametrize("count", [1, 2, 5, 40])
def test_very_few_points_are_classified(count):
    assert compute_ground_mask(sample_randomly(compute_terrain, count, 10)).any()


def test_isolated_point_and_nan_row_preserve_accuracy_and_row_order():
    points, is_true_ground = make_village(60)
    classes = terrafit.classify(np.vstack([[0, 0, 0], make_points(1, 1, np.nan), points]))
    assert classes[1] == 1 and np.mean((classes[2:] == 2) != is_true_ground) < 0.01


def test_bad_classes_and_models_are_refused(tmp_path):
    path = write_las(tmp_path / "a.las", make_village(30)[0], 1)
    assert "such as 2,9, or all" in get_cli_error(path, "--classes", "ground")
    assert "no model file" in get_cli_error(path, "--model", tmp_path / "missing.npz")
    assert "is not a ground model" in get_cli_error(path, "--model", path)


@pytest.mark.parametrize("seed", range(3))
def test_octant_neighbours_match_brute_force(seed):
    rng = np.random.default_rng(seed)
    raster = rng.random((23, 31))
    cells = np.argwhere(raster < 0.7)
    index, members = np.full(raster.shape, -1, np.int32), rng.random(len(cells)) < 0.4
    index[tuple(cells.T)] = np.arange(len(cells))
    neighbours, offsets = octants.find_octant_neighbours(index, members), cells[None] - cells[:, None]
    sectors = np.floor(np.arctan2(offsets[..., 0], offsets[..., 1]) / (np.pi / 4) + 1e-9) % 8
    distances = np.linalg.norm(offsets, axis=-1)
    for k in range(8):
        nearest = np.where((sectors == k) & members & (distances > 0), distances, np.inf).min(axis=1)
        actual = np.where(neighbours[:, k] < 0, np.inf, distances[np.arange(len(cells)), neighbours[:, k]])
        # A sweep keeps one candidate per cell, so its neighbour may be slightly farther than the nearest.
        assert (actual >= nearest).all() and (actual <= 1.3 * nearest).all()
