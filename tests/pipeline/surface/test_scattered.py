"""Scattered centres, against dense least squares and through the whole pipeline."""

import json

import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

import terrafit
from pipeline.runtime import budget
from pipeline.spatial.boxes import Box
from pipeline.spatial.columns import XY, X, Y, Z
from pipeline.spatial.sampling import ThinnedPoints, thin_points
from pipeline.store.store import Store
from pipeline.surface.scattered import basis as scattered_basis
from pipeline.surface.scattered.basis import ScatteredFit
from terrafit import TerrafitError
from tests.pipeline.support import (
    GRID,
    SOUTH,
    WEST,
    assert_is_plane,
    compute_plane,
    compute_waves,
    get_cli_error,
    grid_points,
    run_cli,
    sample_randomly,
    sample_regularly,
    to_local_xy,
    write_las,
    write_npy,
)

# The profile of each kernel, and its cutoff.
KERNELS = {
    "wendland": (lambda q: (1 - q) ** 4 * (4 * q + 1), 1.0),
    "gaussian": (lambda q: np.exp(-(q**2)), 4.0),
    "matern32": (lambda q: (1 + 3**0.5 * q) * np.exp(-(3**0.5) * q), 6.8),
    "matern52": (lambda q: (1 + 5**0.5 * q + 5 * q**2 / 3) * np.exp(-(5**0.5) * q), 6.2),
}


def fit_scattered(points, store=None, **settings):
    return terrafit.fit(points, store, basis="scattered", crs="EPSG:32610", **settings)


def read_stored_centres(store):
    """Return the centres in `store` as rows of (x, y, radius), in map units."""
    manifest = Store.open(store).manifest
    return zarr.open(store / ScatteredFit.from_fit(manifest.fit).array_path)[:, :3] + (
        *manifest.frame.origin,
        0,
    )


def compute_residuals(surface, points):
    return surface.predict(points[:, X], points[:, Y]) - points[:, Z]


def compute_rms(values):
    return np.sqrt(np.mean(values**2))


@pytest.mark.parametrize(("kernel", "degree"), list(zip(KERNELS, (1, 0, 2, 3), strict=True)))
def test_fit_matches_dense_least_squares(tmp_path, monkeypatch, kernel, degree):
    monkeypatch.setattr(scattered_basis, "CENTRES_PER_BLOCK", 40)
    points, smoothing = sample_randomly(compute_waves, 3000, noise=0.05), 0.01
    settings = {"kernel": kernel, "polynomial": degree, "smoothing": smoothing, "chunk_size": 1000}
    surface = fit_scattered(points, tmp_path, centres=200, **settings)
    centres, manifest = read_stored_centres(tmp_path), Store.open(tmp_path).manifest
    profile, cutoff = KERNELS[kernel]

    def build_design_matrix(xy):
        radial = profile(cutoff * np.minimum(cdist(xy, centres[:, :2]) / centres[:, 2], 1)) - profile(cutoff)
        u, v = ((xy - manifest.frame.origin) / ScatteredFit.from_fit(manifest.fit).unit).T
        return np.column_stack(
            [radial, *(u ** (n - j) * v**j for n in range(degree + 1) for j in range(n + 1))]
        )

    matrix = build_design_matrix(points[:, XY])
    stacked = np.vstack([matrix, np.sqrt(smoothing) * np.eye(200, matrix.shape[1])])
    coefficients = np.linalg.lstsq(stacked, np.append(points[:, Z], np.zeros(200)))[0]
    xy = sample_randomly(compute_waves, 2000, side=140, seed=1)[:, :2] - 20
    assert_allclose(surface.predict(*xy.T), build_design_matrix(xy) @ coefficients, rtol=0, atol=1e-4)

    record, normal = surface.info["fit"], stacked.T @ stacked
    scale = np.abs(normal).max(axis=0) ** -0.5
    assert record["residual"] == pytest.approx(compute_rms(matrix @ coefficients - points[:, Z]), rel=0.01)
    assert record["condition"]["unscaled"] == pytest.approx(np.linalg.cond(normal), rel=0.15)
    assert record["condition"]["scaled"] == pytest.approx(
        np.linalg.cond(normal * np.outer(scale, scale)), rel=0.15
    )


def test_command_grids_the_plane_and_describes_the_fit(tmp_path):
    source, store = write_las(tmp_path / "plane.las", sample_regularly(compute_plane)), tmp_path / "store"
    heights, _ = grid_points(source, *GRID, "--basis", "scattered", "--centres", 100, "--store", store)
    assert_is_plane(heights)
    summary = json.loads(run_cli("info", store, "--json"))
    assert (summary["settings"]["basis"], summary["fit"]["centres"]) == ("scattered", 100)
    assert "spacing" not in summary["settings"]
    assert "for the whole system" in run_cli("info", store)


def test_fit_is_independent_of_order_chunks_and_origin():
    points = sample_regularly(compute_waves)[::3]
    expected = compute_residuals(fit_scattered(points, centres=150), points)
    shuffled = np.random.default_rng(0).permutation(points)
    assert_allclose(
        compute_residuals(fit_scattered(shuffled, centres=150, chunk_size=1500), points),
        expected,
        rtol=0,
        atol=1e-6,
    )
    shifted = points - (WEST, SOUTH, 0)
    assert_allclose(
        compute_residuals(fit_scattered(shifted, centres=150), shifted), expected, rtol=0, atol=1e-4
    )


def test_automatic_centres_concentrate_on_rough_terrain(tmp_path):
    points = sample_randomly(
        lambda u, v: compute_plane(u, v) + np.sin(u / 2) * np.sin(v / 2) / (1 + np.exp(u / 2 - 12)), 12_000
    )
    rough = fit_scattered(points, tmp_path / "rough", centres=200)
    even = fit_scattered(points, tmp_path / "even", centres=200, placement="even")
    assert np.mean(to_local_xy(read_stored_centres(tmp_path / "rough"))[0] < 30) > 0.6
    assert np.mean(to_local_xy(read_stored_centres(tmp_path / "even"))[0] < 30) == pytest.approx(
        0.3, abs=0.05
    )
    assert compute_rms(compute_residuals(rough, points)) < 0.5 * compute_rms(compute_residuals(even, points))


def test_even_centres_are_independent_of_point_density(tmp_path):
    points = np.vstack(
        [sample_randomly(compute_waves, 5000), sample_randomly(compute_waves, 50_000, side=10, seed=1)]
    )
    fit_scattered(points, tmp_path, centres=100, placement="even")
    xy = read_stored_centres(tmp_path)[:, :2]
    nearest = KDTree(xy).query(xy, 2)[0][:, 1]
    assert nearest.min() > 5
    assert nearest.max() < 15


def test_surface_is_accurate_across_void():
    points = sample_randomly(
        lambda u, v: 50 * np.exp(-((u - 50) ** 2 + (v - 50) ** 2) / 50**2), 12_000, noise=0.02
    )
    is_in_void = np.hypot(*np.subtract(to_local_xy(points), 50)) < 15
    assert (
        np.abs(compute_residuals(fit_scattered(points[~is_in_void], centres=1500), points[is_in_void])).max()
        < 1
    )


def test_distant_sites_and_isolated_point_are_fitted():
    site = sample_randomly(compute_waves, 4000)
    points = np.vstack([site, np.add(site, (50_000, 0, 300)), (0, 0, 0)])
    assert compute_rms(compute_residuals(fit_scattered(points, centres=600), points[:-1])) < 0.05


def test_prediction_is_polynomial_far_away_and_nan_at_non_finite_xy():
    surface = fit_scattered(sample_randomly(compute_plane, 500), polynomial=1)
    heights = surface.predict([WEST + 1e4, np.nan, np.inf], SOUTH, max_gap=np.inf)
    assert_allclose(heights, [compute_plane(1e4, 0), np.nan, np.nan], atol=1e-3)
    assert surface.predict([], []).shape == (0,)


def test_centres_file_is_reread_for_each_fit(tmp_path):
    points, store = sample_randomly(compute_waves, 2000), tmp_path / "store"
    for count in (150, 250):
        xy = points[:count, XY]
        surface = fit_scattered(
            points, store, centres=write_npy(tmp_path / "centres.npy", np.tile(xy, (2, 1)))
        )
        assert_allclose(read_stored_centres(store)[:, :2], np.unique(xy, axis=0), rtol=0, atol=1e-6)
        assert compute_rms(compute_residuals(surface, points)) < 0.1


def test_refit_covers_newly_ingested_area(tmp_path):
    points, store = sample_randomly(compute_waves, 6000), tmp_path / "store"
    is_west = to_local_xy(points)[0] < 50
    run_cli("ingest", store, write_las(tmp_path / "west.las", points[is_west]))
    run_cli("fit", store, "--basis", "scattered", "--centres", 300)
    run_cli("ingest", store, write_las(tmp_path / "east.las", points[~is_west]))
    run_cli("fit", store, "--basis", "scattered")
    assert compute_rms(compute_residuals(terrafit.open(store), points[~is_west])) < 0.03


@pytest.mark.parametrize("rise", [0.05, 5])
def test_later_survey_supersedes_earlier_for_small_and_large_changes(tmp_path, rise):
    old, new = (sample_randomly(compute_plane, 8000, seed=seed) for seed in (0, 1))
    new[:, 2] += rise
    store = tmp_path / "store"
    terrafit.fit(write_las(tmp_path / "old.las", old), store, accuracy=0.2)
    run_cli("update", store, write_las(tmp_path / "new.las", new), "--accuracy", 0.1)
    run_cli("fit", store, "--retune", "--basis", "scattered", "--centres", 100)
    surface = terrafit.open(store)
    assert np.median(compute_residuals(surface, old)) == pytest.approx(rise, rel=0.02)
    with pytest.raises(TerrafitError, match="scattered centres"):
        surface.update(sample_randomly(compute_plane, 100, seed=2))


def test_partitioned_thinning_equals_single_pass():
    points = sample_randomly(compute_waves, 5000)
    extent = Box.from_points(points)
    expected = thin_points([ThinnedPoints(points, 0.3)], extent, 400)
    partitions = [
        thin_points([ThinnedPoints(partition, 0.3)], extent, 400)
        for partition in np.split(points[::-1].copy(), [90, 2000])
    ]
    assert 100 <= len(expected.points) <= 400
    assert_array_equal(
        np.unique(thin_points(partitions, extent, 400).points, axis=0), np.unique(expected.points, axis=0)
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--centres", 100_000), "80.0 GB"),
        (("--centres", 2), "at least 4"),
        (("--centres", "lost.npy"), "neither a whole number nor the name of a file"),
        (("--centres", 501), "too few for 501 centres"),
        (("--spacing", 2), "lattice only"),
        (("--kernel", "cubic"), "wendland"),
    ],
)
def test_bad_settings_are_refused(tmp_path, flags, message):
    source = write_las(tmp_path / "few.las", sample_randomly(compute_waves, 500))
    assert message in get_cli_error(source, "--basis", "scattered", *flags)


def test_scattered_settings_are_refused_on_the_lattice():
    with pytest.raises(TerrafitError, match="Add --basis scattered"):
        terrafit.fit(sample_randomly(compute_waves, 500), centres=100)


@pytest.mark.parametrize(
    ("xy", "message"),
    [
        (sample_randomly(compute_waves, 20_001), "the limit is 20,000"),
        (np.ones((9, 2)), "at least 4"),
        (np.full((9, 2), np.nan), "not finite"),
        (sample_randomly(compute_waves, 50) - (WEST, SOUTH, 0), "away from all the points"),
    ],
)
def test_bad_files_of_centres_are_refused(tmp_path, xy, message):
    with pytest.raises(TerrafitError, match=message):
        fit_scattered(sample_randomly(compute_waves, 500), centres=write_npy(tmp_path / "centres.npy", xy))


def test_too_little_memory_is_refused_before_the_points_are_read(monkeypatch):
    monkeypatch.setattr(budget, "get_memory_limit", lambda: 2e9)
    with pytest.raises(TerrafitError, match=r"20,000 centres need 4\.1 GB"):
        fit_scattered(np.full((9, 3), np.nan), centres=20_000)


def test_underdetermined_polynomial_is_rejected():
    points = sample_regularly(compute_waves)
    two_lines = points[np.isin(to_local_xy(points)[1], (40.25, 45.25))]
    with pytest.raises(TerrafitError, match="polynomial of degree 2"):
        fit_scattered(two_lines, polynomial=2)
