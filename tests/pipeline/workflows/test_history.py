"""The surface at earlier times: by date, at points, along a line and in xarray."""

import datetime as dt

import numpy as np
import pandas as pd
import pytest
import shapely
import xarray as xr
from numpy.testing import assert_allclose

import terrafit
from terrafit import TerrafitError
from terrafit.xarray_backend import TerrafitBackend
from tests.pipeline.support import SOUTH, WEST, compute_plane, run_cli, sample_randomly, write_text

X, Y, HEIGHT = WEST + 50.5, SOUTH + 50.5, compute_plane(50.5, 50.5)
Z_OFFSETS = {"2024-01-01": 0, "2024-06-01T09:30": -2, "2025-01-01": 3}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Return a store whose updates are named after their z offsets. The middle date is ingested last."""
    path = tmp_path_factory.mktemp("history") / "store"
    surface = terrafit.fit(
        sample_randomly(compute_plane, 10_000, noise=0.01), path, crs="EPSG:32610", date="2024-01-01"
    )
    for date, z_offset in reversed(list(Z_OFFSETS.items())[1:]):
        points = sample_randomly(
            lambda u, v, z_offset=z_offset: compute_plane(u, v) + z_offset,
            10_000,
            noise=0.01,
            seed=z_offset + 9,
        )
        surface.update(points, str(z_offset), date=date)
    return path


@pytest.mark.parametrize(
    ("as_of", "z_offset"),
    [
        ("array", 0),
        ("2024-05-31", 0),
        ("2024-06-01T09:00", 0),
        (dt.date(2024, 6, 1), -2),
        ("-2", -2),
        ("2030-01-01", 3),
    ],
)
def test_predict_shows_the_surface_as_of_a_survey_or_a_date(store, as_of, z_offset):
    assert terrafit.open(store, as_of=as_of).predict(X, Y) == pytest.approx(HEIGHT + z_offset, abs=0.02)


def test_a_date_before_every_survey_is_refused(store):
    with pytest.raises(TerrafitError, match="first survey is of 2024-01-01"):
        terrafit.open(store).predict(X, Y, as_of="2023-12-31")


def test_survey_name_takes_precedence_over_numeric_level(store):
    surface = terrafit.open(store)
    assert_allclose([surface.predict(X, Y, minus=base) for base in (-2, -3)], [5, HEIGHT + 6], atol=0.03)


def test_the_command_predicts_a_change_with_its_uncertainty(store, tmp_path):
    query_path = write_text(tmp_path / "query.csv", np.array([[X, Y], [X + 500, Y]]), "x,y")
    flags = ("--as-of", "2024-06-01", "--minus", "array", "--uncertainty")
    run_cli("predict", store, query_path, "-o", tmp_path / "out.csv", *flags)
    result = pd.read_csv(tmp_path / "out.csv")
    assert_allclose(result.z, [-2, np.nan], atol=0.03)
    assert 0.005 < result.uncertainty[0] < 0.05


def test_shoal_safe_predict_matches_grid():
    surface = terrafit.fit(sample_randomly(compute_plane, 10_000, noise=0.1), resolution=2, shoal_safe=True)
    grid = surface.to_xarray().elevation
    assert_allclose(surface.predict(grid.x.values, grid.y.values[:, None]), grid, atol=1e-4)
    assert (grid > surface.predict(grid.x.values, grid.y.values[:, None], shoal_safe=False)).mean() > 0.8


def test_predict_is_clipped_as_the_grid_is(store):
    surface = terrafit.open(store, clip=shapely.Point(X, Y).buffer(5).wkt)
    assert_allclose(surface.predict([X, X + 6], Y), [HEIGHT + 3, np.nan], atol=0.02)
    assert_allclose(surface.predict([X, X + 6], Y, minus="toe"), [0, np.nan], atol=0.02)


def test_dataset_history_has_one_height_per_epoch(store):
    dataset = xr.open_dataset(store, engine=TerrafitBackend)
    assert dataset.elevation.dims == ("y", "x") and dataset.epoch.values.tolist() == ["array", "-2", "3"]
    assert (dataset.time == np.array(list(Z_OFFSETS), "datetime64")).all()
    assert_allclose(dataset.history.sel(x=X, y=Y), HEIGHT + np.array([0, -2, 3]), atol=0.02)
    surface = terrafit.open(store)
    june_heights = surface.to_xarray().history.sel(time="2024-06-01").squeeze()
    assert_allclose(june_heights, surface.to_xarray(as_of="-2").elevation, atol=1e-9)


def test_undated_surveys_use_names_as_times_and_one_survey_has_no_history():
    surface = terrafit.fit(sample_randomly(compute_plane, 1000))
    assert "time" not in surface.to_xarray().dims
    surface.update(sample_randomly(compute_plane, 1000, seed=1), "again").update(
        sample_randomly(compute_plane, 999), date="2024-06-01"
    )
    assert surface.to_xarray(layers="history").time.values.tolist() == ["array", "again", "2024-06-01"]


def test_a_profile_follows_a_line_around_its_corners(store):
    corners = np.array([[10, 10], [40, 50], [40, 250.5]]) + np.array([WEST, SOUTH])
    profile = terrafit.open(store).profile(corners, step=10, as_of="array")
    # UTM is 0.04% short on its central meridian.
    assert_allclose(profile.distance, [*range(0, 251, 10), 250.5 / 0.9996], rtol=1e-6)
    on_ground = profile[profile.y < SOUTH + 100]
    assert_allclose(on_ground.elevation, compute_plane(on_ground.x - WEST, on_ground.y - SOUTH), atol=0.02)
    assert (on_ground.uncertainty < 0.05).all() and np.isnan(profile.elevation.iloc[-1])
    wkt_profile = terrafit.open(store, as_of="array").profile(shapely.LineString(corners).wkt, 10)
    pd.testing.assert_frame_equal(wkt_profile, profile)


@pytest.mark.parametrize(
    ("line", "step"),
    [([(X, Y)], 1), ([(X, Y), (X, Y)], 1), ([(X, Y), (X, Y + 9)], 0), ([(X, Y), (X, Y + 9)], 1e-9), (7, 1)],
)
def test_invalid_profile_is_rejected(store, line, step):
    with pytest.raises(TerrafitError):
        terrafit.open(store).profile(line, step)
