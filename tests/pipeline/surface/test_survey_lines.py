"""Survey lines, cross-sections, contours and gaps, and their typical outliers."""

from functools import partial

import numpy as np
import pytest
from scipy import sparse
from scipy.interpolate import LinearNDInterpolator
from scipy.sparse.linalg import spsolve

import terrafit
from pipeline.spatial.columns import XY, X, Z
from pipeline.surface.lattice.kernels.tuning import TUNING_PARAMETERS, estimate_gap_tension

parametrize_seeds = pytest.mark.parametrize("seed", [0, 1])


def fit_unclassified(points, **options):
    return terrafit.fit(points, classify="never", **options)


def sample_surface(compute_height, u, v, noise, seed=0):
    return np.column_stack(
        [u, v, compute_height(u, v) + np.random.default_rng(seed).normal(0, noise, len(u))]
    )


def make_line_xy(across, along):
    """Return u and v on north-south lines, with a sinusoidal offset of 1 m."""
    u, v = (axis.ravel() for axis in np.meshgrid(across, along, indexing="ij"))
    return u + np.sin(v / 30 + u), v


def compute_fit_and_tin_errors(points, compute_height, u, v):
    """Return the absolute errors at (`u`, `v`) of the fitted surface, and those of a TIN."""
    tin = LinearNDInterpolator(points[:, XY], points[:, Z])
    return (
        np.abs(heights - compute_height(u, v))
        for heights in (fit_unclassified(points).predict(u, v), tin(u, v))
    )


def compute_rms(values):
    return np.sqrt(np.mean(values**2))


@pytest.mark.parametrize(("line_spacing", "max_ratio"), [(40, 0.5), (100, 0.85)])
def test_lake_bed_between_lines_is_more_accurate_than_tin(line_spacing, max_ratio):
    def compute_bed(u, v):
        return -12 + 9 * ((u - 300) ** 2 + (v - 200) ** 2) / 360**2 + np.sin(u / 45) * np.cos(v / 60)

    points = sample_surface(
        compute_bed, *make_line_xy(np.arange(0, 601, line_spacing), np.arange(0, 400, 0.8)), 0.05
    )
    fit_errors, tin_errors = compute_fit_and_tin_errors(
        points, compute_bed, *np.mgrid[10:590:4.0, 35:365:4.0].reshape(2, -1)
    )
    assert compute_rms(fit_errors) < max_ratio * compute_rms(tin_errors)


@pytest.mark.parametrize(
    ("rotation", "line_spacing", "curvature"), [(0.5, 50, 0), (0, 30, 0), (2.0, 50, 1 / 400)]
)
def test_channel_is_preserved_between_cross_sections(rotation, line_spacing, curvature):
    def to_map_xy(along, across):
        angles = curvature * along
        positions = (
            (1j + np.exp(1j * angles) * -1j * (1 - curvature * across)) / curvature
            if curvature
            else along + 1j * across
        )
        return (positions * np.exp(1j * rotation)).real, (positions * np.exp(1j * rotation)).imag

    def compute_bed(across):
        return 30 - 3 / (1 + np.exp((np.abs(across) - 12) / 1.2))

    rng = np.random.default_rng(0)
    along, across = (
        a.ravel() + rng.normal(0, 0.15, a.size) for a in np.mgrid[0:601:line_spacing, -30:31:1.5]
    )
    points = np.column_stack(
        [*to_map_xy(along, across), compute_bed(across) + rng.normal(0, 0.02, len(along))]
    )
    along, across = np.mgrid[5:595:2.0, -8:9:1.0].reshape(2, -1)
    assert (
        np.abs(fit_unclassified(points).predict(*to_map_xy(along, across)) - compute_bed(across)).max() < 0.4
    )


def test_hill_between_contours_is_more_accurate_than_tin():
    def compute_hill(u, v):
        return 20 * np.exp(-(u**2 + (1.5 * v) ** 2) / 100**2)

    radii = 100 * np.sqrt(np.log(20 / np.arange(1.0, 20, 2)))
    positions = np.concatenate(
        [radius * np.exp(2j * np.pi * np.arange(0, 1, 0.2 / radius)) for radius in radii]
    )
    fit_errors, tin_errors = compute_fit_and_tin_errors(
        sample_surface(compute_hill, positions.real, positions.imag / 1.5, 0),
        compute_hill,
        *np.mgrid[-100:100:3.0, -70:70:3.0].reshape(2, -1),
    )
    assert compute_rms(fit_errors) < 0.5 * compute_rms(tin_errors)


@pytest.mark.parametrize("are_contours", [True, False])
def test_open_ground_is_filled_between_contours_but_not_between_rounded_soundings(are_contours):
    u, v = make_line_xy(np.r_[0:200:20.0, 500:700:20.0], np.arange(0, 600, 2.0))
    heights = np.round(u / 20) if are_contours else np.round(v / 40)
    elevation = fit_unclassified(np.column_stack([u, v, heights]), resolution=10).to_xarray().elevation
    assert bool(elevation.sel(x=345, y=305).notnull()) == are_contours


def generate_matern_field(rng, shape, correlation_length, exponent):
    """Return a random field of unit variance. `correlation_length` is in cells."""
    ky, kx = np.meshgrid(*(2 * np.pi * np.fft.fftfreq(2 * side) for side in shape), indexing="ij")
    spectrum = (correlation_length**-2 + kx**2 + ky**2) ** (-exponent / 2)
    field = np.fft.ifft2(np.fft.fft2(rng.normal(size=kx.shape)) * spectrum).real[: shape[0], : shape[1]]
    return (field - field.mean()) / field.std()


def test_wide_gaps_in_rough_field_are_more_accurate_than_harmonic_interpolation():
    rng, shape, ratios = np.random.default_rng(0), (200, 300), []
    generate = partial(generate_matern_field, rng, shape)
    differences = [sparse.csr_array(np.diff(np.eye(side), axis=0)) for side in shape[::-1]]
    laplacian = sparse.kronsum(*(matrix.T @ matrix for matrix in differences)).tocsr()
    v, u = 10 * np.indices(shape).reshape(2, -1) + 5.0
    for _ in range(3):
        z, is_gap = (
            (50 + 2 * generate(3, 2) + 3 * generate(100, 2.2)).ravel(),
            generate(25, 2.2).ravel() > 0.6,
        )
        harmonic = spsolve(laplacian[is_gap][:, is_gap], -laplacian[is_gap][:, ~is_gap] @ z[~is_gap])
        surface = fit_unclassified(np.column_stack([u, v, z])[~is_gap], water="none")
        fitted = surface.predict(u[is_gap], v[is_gap], max_gap=np.inf)
        ratios.append(compute_rms(fitted - z[is_gap]) / compute_rms(harmonic - z[is_gap]))
    assert np.mean(ratios) < 1


@pytest.mark.parametrize(("tension", "low", "high"), [(0.0, 0, 0.003), (0.1, 0.03, 0.32), (1.0, 0.1, 1)])
def test_variogram_recovers_tension_despite_outliers(tension, low, high):
    rng, side, windows = np.random.default_rng(0), 16 * TUNING_PARAMETERS.variogram_cells, []
    squares = np.add.outer(*[(2 * np.pi * np.fft.fftfreq(2 * side)) ** 2] * 2)
    squares[0, 0] = np.inf
    for _ in range(9):
        spectrum = np.fft.fft2(rng.normal(size=squares.shape)) / np.sqrt(squares * (squares + tension))
        z = np.fft.ifft2(spectrum).real[:side, :side].ravel() + 1e3 * (rng.random(side**2) < 0.005)
        windows.append(
            np.column_stack([*np.indices((side, side)).reshape(2, -1) + 0.5, z, rng.random(side**2)])
        )
    assert low <= estimate_gap_tension(windows, 16.0, 0.0, 0.001) <= high


def test_gap_between_steep_banks_has_no_undershoot():
    """A canal 6 m wide gave no returns, and its banks fall 2 m in their last 2 m."""
    u, v = np.random.default_rng(0).uniform(-50, 50, (2, 10_000))
    bank_distance = np.abs(u - 0.2 * v) - 3
    points = sample_surface(lambda _u, _v: 50 + np.minimum(bank_distance, 2), u, v, 0.02)[bank_distance > 0]
    heights = fit_unclassified(points, water="none").predict(*np.mgrid[-20:20:0.5, -40:40.0])
    assert heights.min() > 49.75


def test_summit_is_interpolated_across_gap():
    def compute_hill(u, v):
        return 100 + 20 * np.exp(-(u**2 + v**2) / 60**2)

    u, v = np.random.default_rng(0).uniform(-50, 50, (2, 10_000))
    assert (
        fit_unclassified(sample_surface(compute_hill, u, v, 0.03)[np.hypot(u, v) > 12]).predict(0, 0) > 119.75
    )


def compute_depth(u, v):
    return 9 + 0.01 * u + np.sin(u / 35) * np.cos(v / 40)


@pytest.fixture
def soundings():
    points = sample_surface(compute_depth, *make_line_xy(np.arange(0, 151, 15), np.arange(200.0)), 0.05)
    for line, start, length in (2, 60, 2), (4, 110, 5), (7, 70, 8), (9, 100, 40):
        points[200 * line + start :][:length, Z] = 0
    return points


def test_runs_of_zeros_are_dropped_and_counted(soundings):
    surface, (u, v) = fit_unclassified(soundings), np.mgrid[5:145.0, 5:195.0]
    assert surface.info["fit"]["blunders"] == 55
    assert np.abs(surface.predict(u, v) - compute_depth(u, v)).max() < 0.5


def test_shoal_safe_ignores_zero_dropouts_and_keeps_isolated_rock(soundings):
    soundings[50, Z] = 2
    soundings[:, Z] *= -1
    surface = fit_unclassified(soundings)
    for _ in range(2):
        depths = -surface.to_xarray(layers="elevation", shoal_safe=True).elevation.values
        assert np.nanmin(depths) == 2 and np.count_nonzero(depths < 7) == 1
        surface.update(soundings[-20:] + np.array([0.1, 0.1, 0]))


def test_outliers_keep_keeps_every_point(soundings):
    soundings[50, Z] += 20
    surface = fit_unclassified(soundings, outliers="keep")
    assert surface.info["fit"]["blunders"] == 0
    assert surface.predict(*soundings[200 * 9 + 120, XY]) < 1


def test_a_surveyed_shoreline_of_zeros_is_kept():
    def compute_bowl(u, v):
        return 8 * (1 - (np.hypot(u, v) / 80) ** 8)

    points = sample_surface(compute_bowl, *make_line_xy(np.arange(-75, 76, 15), np.arange(-80, 80.0)), 0.05)
    shore = 80 * np.exp(2j * np.pi * np.arange(0, 1, 0.004))
    points = np.vstack(
        [points[np.hypot(*points[:, XY].T) < 78], np.column_stack([shore.real, shore.imag, 0 * shore.real])]
    )
    assert not (np.abs(fit_unclassified(points).blunders()[:, Z]) < 1e-6).any()


@parametrize_seeds
def test_a_rock_of_two_points_and_a_thin_wall_are_kept(seed):
    u, v = np.random.default_rng(seed).uniform(0, (60, 200), (12_000, 2)).T
    u[:2], v[:2] = (10, 10.7), (50, 50.3)
    is_wall = np.abs(u - 40) < 0.25
    points = sample_surface(lambda u, _v: 2.0 * is_wall + 1.5 * (np.arange(len(u)) < 2), u, v, 0.03, seed)
    is_rejected = np.isin(u.round(6), fit_unclassified(points).blunders()[:, X].round(6))
    assert not is_rejected[:2].any()
    assert is_rejected[is_wall].mean() < 0.1


def test_urban_gaps_do_not_undershoot_lowest_ground_point(data):
    heights = terrafit.fit(data / "clouds/ign_0292_full.laz").to_xarray().elevation
    assert heights.min() > 43.3 - 0.25


@pytest.mark.parametrize("offset", [1, 8, 14])
def test_spikes_beside_straight_lines_are_removed(offset):
    u, v = np.mgrid[0:600:1.0, 0:241:40.0].reshape(2, -1)
    spikes = sample_surface(
        lambda u, _v: 0.01 * u + 50, np.arange(50.3, 600, 100), np.full(6, 120 + offset), 0
    )
    surface = fit_unclassified(np.vstack([sample_surface(lambda u, _v: 0.01 * u, u, v, 0.03), spikes]))
    assert np.abs(surface.predict(*spikes[:, XY].T) - 0.01 * spikes[:, X]).max() < 0.1
