"""Slope, aspect and hillshade describe the surface at the scale of a cell."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import terrafit
from pipeline.products.rasters import cells
from pipeline.products.rasters.cells import fit_rises, plan_quadrature
from tests.pipeline.support import SOUTH, WEST, read_heights, run_cli, sample_randomly

AMPLITUDE, WAVENUMBER, NORTH_SLOPE = 0.15, 2.1, 0.02
BOUNDS = WEST, SOUTH, WEST + 60, SOUTH + 60


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """A field with furrows 3 m apart."""
    points = sample_randomly(
        lambda u, v: NORTH_SLOPE * v + AMPLITUDE * np.sin(WAVENUMBER * u), 40_000, 60, 0.002
    )
    terrafit.fit(points, path := tmp_path_factory.mktemp("field") / "store", crs=32610)
    return path


@pytest.mark.parametrize("resolution", [0.25, 0.5, 1, 2, 3, 5, 10, 20])
def test_gradient_matches_least_squares_plane_of_cell(store, resolution):
    grid = terrafit.open(store).to_xarray(resolution, BOUNDS, np.inf)
    grid = grid.sel(x=slice(WEST + 1, WEST + 59), y=slice(SOUTH + 59, SOUTH + 1))
    # The closed form of the least-squares slope of a sine over one cell.
    phase = WAVENUMBER * resolution / 2
    attenuation = 3 * (np.sin(phase) - phase * np.cos(phase)) / phase**3
    expected = attenuation * AMPLITUDE * WAVENUMBER * np.cos(WAVENUMBER * (grid.x.values - WEST))
    steepness, aspect = np.tan(np.radians(grid.slope.values)), np.radians(grid.aspect.values)
    errors = np.array([-steepness * np.sin(aspect) - expected, -steepness * np.cos(aspect) - NORTH_SLOPE])
    assert np.sqrt(np.mean(errors**2)) < min(0.012, 0.02 / resolution)


def test_the_gradient_is_continuous_in_the_cell_size():
    def compute_slope(width):
        axis = plan_quadrature(width)
        heights = np.sin(width * axis.offsets)[:, None, None] * np.ones((1, len(axis.offsets), 1))
        return fit_rises(heights, axis, axis)[0] / width

    slopes = [compute_slope(width) for width in np.arange(0.01, 40, 0.01)]
    assert slopes[0] == pytest.approx(1, abs=1e-4) and abs(slopes[-1]) < 0.01
    assert np.abs(np.diff(slopes)).max() < 0.004


def test_nan_samples_are_ignored():
    east, north = plan_quadrature(5.3), plan_quadrature(3.1)
    heights = (2 * east.offsets[:, None] - 7 * north.offsets)[..., None]
    heights[:2] = heights[:, -1] = np.nan
    assert_allclose(
        [fit_rises(heights, east, north), fit_rises(heights.swapaxes(0, 1), north, east)], [[2], [-7]]
    )


def test_tiles_and_batches_leave_no_seams(store, tmp_path, monkeypatch):
    options = "--resolution", 1.5, "--layers", "hillshade"
    run_cli("grid", store, "-o", tmp_path / "whole.tif", *options)
    monkeypatch.setattr(cells, "BLOCK_SIDE", 40)
    run_cli("grid", store, "-o", tmp_path / "tiled.vrt", "--tiles", 16, *options)
    assert_array_equal(read_heights(tmp_path / "tiled.vrt"), read_heights(tmp_path / "whole.tif"))
