"""Local fits against `lstsq`, and estimates of spacing and noise against clouds with known values."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pipeline.spatial.columns import XY, X, Y, Z
from pipeline.spatial.local_statistics import LocalStatistics, NoiseMap, compute_residuals, fit_quadratics
from pipeline.spatial.planes import compute_covariance, fit_robust_plane, solve_plane, sum_moments


def build_design(xy: np.ndarray, degree: int) -> np.ndarray:
    x, y = xy.T
    return np.column_stack([np.ones(len(x)), x, y, x * x, x * y, y * y][: 3 * degree])


def solve_weighted(points: np.ndarray, weights: np.ndarray, degree: int) -> tuple[np.ndarray, np.ndarray]:
    design, roots = build_design(points[:, XY], degree), np.sqrt(weights)
    coefficients = np.linalg.lstsq(design * roots[:, None], points[:, Z] * roots, rcond=1e-10)[0]
    return coefficients, points[:, Z] - design @ coefficients


@pytest.mark.parametrize("degree", [1, 2])
@pytest.mark.parametrize("layout", ["area", "line", "point"])
def test_residuals_match_lstsq_at_any_origin(degree, layout):
    rng = np.random.default_rng(0)
    groups, weights = rng.normal(size=(20, 17, 3)), rng.uniform(0.1, 1, (20, 17))
    if layout != "area":
        groups[..., XY] = groups[..., X, None] * (0.6, 0.8) * (layout == "line")
    expected = [solve_weighted(*group, degree)[1] for group in zip(groups, weights, strict=True)]
    residuals, ranks = compute_residuals(groups + np.array([5e5, 6e6, 1e3]), degree, weights)
    assert_allclose(residuals, expected, atol=1e-6)
    assert_array_equal(ranks, {"area": 3 * degree, "line": degree + 1, "point": 1}[layout])


@pytest.mark.parametrize("seed", range(5))
def test_plane_from_moments_matches_lstsq(seed):
    rng = np.random.default_rng(seed)
    points, weights = rng.normal(3, 2, (30, 3)), rng.uniform(0.1, 1, 30)
    coefficients, residuals = solve_weighted(points, weights, 1)
    moments = sum_moments(points, weights)
    assert_allclose(solve_plane(moments, 0.0), [*coefficients, np.average(residuals**2, weights=weights)])
    covariance = np.cov(points[:, XY].T, aweights=weights, bias=True).ravel()[[0, 1, 3]]
    assert_allclose(compute_covariance(moments), [*np.average(points[:, XY], 0, weights), *covariance])


def test_ridge_levels_a_plane_across_a_line():
    points = np.outer(np.arange(10.0), (0.6, 0.8, 2.0))
    assert_allclose(solve_plane(sum_moments(points, np.ones(10)), 1e-6)[:3], (0, 1.2, 1.6), atol=1e-5)


@pytest.mark.parametrize("seed", range(5))
def test_robust_plane_matches_lstsq_of_the_inliers(seed):
    rng = np.random.default_rng(seed)
    xy = rng.uniform(-5, 5, (60, 2))
    points = np.column_stack([xy, 2 + xy @ (0.3, -0.2) + rng.normal(0, 0.01, 60)])
    points[:10, Z] += 20
    *plane, noise = fit_robust_plane(points, 0.0)
    assert_allclose(plane, solve_weighted(points[10:], np.ones(50), 1)[0], atol=0.003)
    assert 0.005 < noise < 0.02


def test_quadratics_match_lstsq():
    rng = np.random.default_rng(0)
    points, queries = rng.uniform(-10, 10, (600, 3)), rng.uniform(-7, 7, (50, 2))
    for query, height in zip(queries, fit_quadratics(points, queries, 3).heights, strict=True):
        offsets = points - (*query, 0)
        weights = np.maximum(1 - (offsets[:, XY] ** 2).sum(axis=1) / 9, 0)
        assert height == pytest.approx(solve_weighted(offsets, weights, 2)[0][0], abs=1e-3)
    assert np.isnan(fit_quadratics(points, queries + 100, 3)).all()


@pytest.mark.parametrize("seed", range(3))
def test_spacing_and_noise_of_a_uniform_cloud(seed):
    rng = np.random.default_rng(seed)
    xy = rng.uniform(0, 200, (10_000, 2))
    points = np.column_stack([xy, xy @ (0.3, -0.2) + rng.normal(0, 0.05, len(xy))])
    statistics = LocalStatistics.from_points(points, points[:500])
    assert statistics.estimate_along_spacing() == (pytest.approx(2, rel=0.06), False)
    assert statistics.estimate_quadratic_noise() == pytest.approx(0.05, rel=0.08)
    assert np.mean(statistics.estimate_plane_noise() ** 2) == pytest.approx(0.05**2 * 14 / 17, rel=0.08)
    assert statistics.compute_collinear_fraction() == 0
    assert not statistics.is_regular_grid()
    points[0, Z] += 100
    assert LocalStatistics.from_points(points, points[:1]).estimate_plane_noise()[0] < 0.1


@pytest.mark.parametrize("line_spacing", [0.5, 20])
def test_grids_and_lines_are_recognised(line_spacing):
    points = np.zeros((3600, 3))
    points[:, X], points[:, Y] = np.indices((60, 60)).reshape(2, -1) * [[0.5], [line_spacing]]
    statistics, is_grid = LocalStatistics.from_points(points, points[::7]), line_spacing == 0.5
    assert statistics.estimate_along_spacing() == (pytest.approx(0.5, rel=0.02), not is_grid)
    assert statistics.compute_collinear_fraction() == (0 if is_grid else 1)
    assert statistics.is_regular_grid() == is_grid


def test_neighbour_count_is_limited_to_distinct_positions():
    points = np.random.default_rng(0).normal(size=(5, 3)).repeat(10, axis=0)
    statistics = LocalStatistics.from_points(points, points)
    assert statistics.neighbour_count == 5
    assert statistics.estimate_quadratic_noise() is None
    assert np.isfinite(statistics.estimate_spacings()).all()


def test_noise_map_follows_the_noise_and_ignores_a_break():
    deviations = np.where(np.arange(90) < 45, 0.02, 0.1) * np.ones((60, 1))
    residuals = deviations * np.sqrt(np.random.default_rng(0).chisquare(33, deviations.shape) / 36)
    residuals[30:33] = 5
    noise_map = NoiseMap.from_residuals(residuals, np.full(residuals.shape, 36.0), (-4, 3), 6)
    columns = np.r_[:36, 54:90]
    assert_allclose(noise_map.estimate_background(0.08)[:, columns], deviations[:, columns], rtol=0.12)
