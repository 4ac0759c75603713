"""Earlier surfaces, differences and volumes."""

import json

import numpy as np
import pytest
import rasterio
from numpy.testing import assert_allclose, assert_array_equal

import terrafit
from tests.pipeline.support import (
    BOUNDS,
    CELL_U,
    CELL_V,
    GRID,
    compute_waves,
    invoke_cli,
    read_heights,
    run_cli,
    sample_randomly,
    sample_regularly,
    to_local_xy,
)

BUMP_VOLUME = 2 * np.pi * 4**2


def compute_bump(u, v, centre):
    return np.exp(-((u - centre) ** 2 + (v - 30) ** 2) / (2 * 4**2))


def compute_earthworks(u, v):
    return compute_waves(u, v) + 3 * compute_bump(u, v, 15) - compute_bump(u, v, 45)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """The second survey covers u and v up to 60, and the third up to 20 and also far to the west."""
    path = tmp_path_factory.mktemp("change") / "store"
    surface = terrafit.fit(sample_regularly(compute_waves), path, resolution=1, crs="EPSG:32610")
    surface.update(sample_randomly(compute_earthworks, 14_000, 60), "works")
    third_survey = sample_randomly(lambda u, v: compute_earthworks(u - 20, v) + 1, 6000, 40) - np.array(
        [20, 0, 0]
    )
    surface.update(third_survey[to_local_xy(third_survey)[1] < 20], "tipping")
    return path


def test_as_of_grids_earlier_surface_without_modifying_store(store, tmp_path):
    before = set(store.rglob("*"))
    run_cli("grid", store, "-o", tmp_path / "a.tif", "--as-of", "works", *GRID)
    assert_allclose(read_heights(tmp_path / "a.tif"), compute_earthworks(CELL_U, CELL_V), rtol=0, atol=0.06)
    first = terrafit.open(store).to_xarray(1, BOUNDS, as_of="array").elevation
    assert_allclose(first, compute_waves(CELL_U, CELL_V), rtol=0, atol=0.01)
    assert set(store.rglob("*")) == before and [path.name for path in tmp_path.iterdir()] == ["a.tif"]


def test_minus_gives_cut_and_fill_where_both_were_measured(store, tmp_path):
    printed = run_cli("grid", store, "-o", tmp_path / "a.tif", "--as-of", "works", "--minus", "array", *GRID)
    change = read_heights(tmp_path / "a.tif")
    assert_allclose(
        change[41:, :59],
        (compute_earthworks(CELL_U, CELL_V) - compute_waves(CELL_U, CELL_V))[41:, :59],
        atol=0.06,
        equal_nan=False,
    )
    assert np.isnan(change[:40]).all() and np.isnan(change[:, 60:]).all()
    with rasterio.open(tmp_path / "a.tif") as raster:
        volumes = [float(raster.tags()[name]) for name in ("cut", "fill", "net")]
    assert_allclose(volumes, np.array([1, 3, 2]) * BUMP_VOLUME, rtol=0.03)
    assert "cubic metres" in printed


def test_volume_excludes_area_missing_from_either_epoch(store):
    change = terrafit.open(store).to_xarray(minus="works", max_gap=np.inf)
    assert change.compared_area == pytest.approx(400, rel=0.02)
    assert change.net == pytest.approx(400, rel=0.03)


def test_the_survey_layer_names_the_latest_survey_of_each_cell(store):
    grid = terrafit.open(store).to_xarray(1, BOUNDS, layers="survey")
    names = np.array([None, *json.loads(grid.surveys)])[grid.survey.values]
    assert_array_equal(names[[10, 50, 90], [80, 40, 10]], ["array", "works", "tipping"])
    assert np.bincount(grid.survey.values.ravel()) == pytest.approx([0, 6400, 3200, 400], abs=15)


@pytest.mark.parametrize(
    ("flag", "name", "message"), [("--minus", "tipping", "earlier one"), ("--as-of", "x", "no survey")]
)
def test_invalid_minus_or_as_of_is_rejected(store, tmp_path, flag, name, message):
    result = invoke_cli("grid", store, "-o", tmp_path / "a.tif", flag, name)
    assert result.exit_code == 1 and message in result.stderr and not list(tmp_path.iterdir())
