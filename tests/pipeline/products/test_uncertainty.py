import numpy as np
import pytest
import rasterio
import xarray as xr
from numpy.testing import assert_allclose

import terrafit
from pipeline.products.uncertainty import deviations as uncertainty
from pipeline.products.uncertainty.error_model import ErrorModel
from pipeline.products.uncertainty.features import ErrorFeatures
from pipeline.spatial.columns import X, Y, Z
from terrafit import TerrafitError, TerrafitNotice
from tests.pipeline.support import (
    SOUTH,
    WEST,
    compute_plane,
    compute_waves,
    run_cli,
    sample_randomly,
    to_local_xy,
    write_text,
)

LOW_NOISE, HIGH_NOISE = 0.02, 0.1


def sample_survey(count, seed):
    """Sample `compute_waves`, with LOW_NOISE west of u = 50 and HIGH_NOISE east of it."""
    points = sample_randomly(compute_waves, count, seed=seed)
    points[:, Z] += np.random.default_rng(seed + 100).normal(
        0, np.where(to_local_xy(points)[0] < 50, LOW_NOISE, HIGH_NOISE)
    )
    return points


def is_in_void(points):
    u, v = to_local_xy(points)
    return np.hypot(u - 25, v - 50) < 10


def predict_deviations(surface, u, v):
    return surface.predict(WEST + np.asarray(u), SOUTH + np.asarray(v), uncertainty=True, max_gap=np.inf)[1]


@pytest.fixture(scope="module")
def points():
    all_points = sample_survey(10_000, seed=0)
    return all_points[~is_in_void(all_points)]


@pytest.fixture(scope="module")
def store(points, tmp_path_factory):
    terrafit.fit(points, path := tmp_path_factory.mktemp("uncertainty") / "store", crs="EPSG:32610+5703")
    return path


def test_deviations_are_calibrated_at_low_and_high_noise(store):
    check_points = sample_survey(20_000, seed=1)
    heights, sigmas = terrafit.open(store).predict(check_points[:, X], check_points[:, Y], uncertainty=True)
    is_within, u = np.abs(heights - check_points[:, Z]) < 1.96 * sigmas, to_local_xy(check_points)[0]
    assert 0.93 < is_within.mean() < 0.97
    for mask, noise in ((u < 45, LOW_NOISE), (u > 55, HIGH_NOISE)):
        assert 0.91 < is_within[mask].mean() < 0.99  # A constant deviation would give 0.90 and 1.
        assert 0.9 * noise < np.median(sigmas[mask]) < 1.5 * noise


def test_uncertainty_grows_in_voids_and_outside_survey(store):
    surface = terrafit.open(store)
    outside, boundary, centre = predict_deviations(surface, 25, [70, 57, 50])
    assert 1.5 * outside < centre and outside < boundary < centre
    assert (np.diff(predict_deviations(surface, [0, -10, -100, -1000, -1e5], 20)) > 0).all()
    assert np.isnan(predict_deviations(surface, [np.nan, np.inf, 1e300], 20)).all()
    assert predict_deviations(surface, [], []).shape == (0,)


def test_deviation_is_independent_of_query_batch(store):
    surface, (u, v) = terrafit.open(store), np.random.default_rng(0).uniform(-80, 180, (2, 12))
    individual = [predict_deviations(surface, *position) for position in zip(u, v, strict=True)]
    assert_allclose(individual, predict_deviations(surface, u, v), rtol=1e-6)


def test_uncertainty_is_independent_of_order_and_chunks(points, store):
    shuffled = terrafit.fit(np.random.default_rng(0).permutation(points), chunk_size=3000)
    u, v = np.random.default_rng(0).uniform(-50, 150, (2, 200))
    assert_allclose(
        predict_deviations(shuffled, u, v), predict_deviations(terrafit.open(store), u, v), rtol=0.01
    )


def test_uncertainty_reflects_update_and_withdrawal(points):
    surface, new_points = terrafit.fit(points), sample_survey(10_000, seed=2)
    before = predict_deviations(surface, 25, 50)
    assert (
        predict_deviations(surface.update(new_points[is_in_void(new_points)], "void"), 25, 50) < 0.6 * before
    )
    assert_allclose(predict_deviations(surface.withdraw("void"), 25, 50), before, rtol=0.05)


def test_all_outputs_agree_and_the_store_is_only_read(store, tmp_path):
    files = sorted(store.rglob("*"))
    layer = terrafit.open(store).to_xarray().uncertainty.compute()
    assert layer.units == "m"
    for name in ("out.zarr", "out.nc"):
        run_cli("grid", store, "-o", tmp_path / name)
        with xr.open_dataset(tmp_path / name) as written:
            assert_allclose(written.uncertainty, layer, rtol=1e-6)
            assert (written.uncertainty.isnull() == written.elevation.isnull()).all()
    query_path = write_text(tmp_path / "places.csv", np.column_stack([layer.x[:50], layer.y[:50]]), "x,y")
    run_cli("predict", store, query_path, "-o", tmp_path / "out.csv", "--uncertainty")
    table = np.genfromtxt(tmp_path / "out.csv", delimiter=",", names=True)
    assert_allclose(table["uncertainty"][5:], np.diag(layer)[5:50], rtol=1e-6)
    assert sorted(store.rglob("*")) == files


def test_uncertainty_uses_output_unit_and_stays_positive(store):
    metres, depths = (terrafit.open(store).to_xarray(to_crs=crs) for crs in (None, "EPSG:32610+6358"))
    assert_allclose(depths.uncertainty, metres.uncertainty * 3937 / 1200, rtol=1e-6)


def test_calibration_is_lazy(store, tmp_path, monkeypatch):
    monkeypatch.setattr(uncertainty, "get_calibration", lambda _trials: pytest.fail("calibrated"))
    assert "uncertainty" in terrafit.open(store).to_xarray()
    run_cli("grid", store, "-o", tmp_path / "out.tif")
    with rasterio.open(tmp_path / "out.tif") as raster:
        assert raster.count == 1


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("role", "expected"), [("sigma", (0.05, 0.5)), ("weight", (0.03, 0.03))])
def test_stated_sigma_raises_uncertainty(tmp_path, seed, role, expected):
    points = sample_randomly(compute_waves, 3000, 50, noise=0.03, seed=seed)
    stated = np.where(to_local_xy(points)[1] > 25, 0.5, 0.05)
    source = write_text(tmp_path / "swath.csv", np.column_stack([points, stated]), "x,y,z,tvu")
    surface = terrafit.fit(source, columns=f"{role}=tvu")
    deviations = predict_deviations(surface, np.arange(5, 45), [[15], [35]])
    assert_allclose(np.median(deviations, axis=1), expected, rtol=0.3 if role == "weight" else 0.001)


def test_stated_sigma_follows_the_source_survey_and_its_unit(tmp_path):
    surface = terrafit.fit(sample_randomly(compute_waves, 3000, 50, noise=0.02), crs="EPSG:32610", z_unit="m")
    points = sample_randomly(lambda u, v: (compute_waves(u, v) + 2) / 0.3048, 1000, 25, noise=0.1, seed=1)
    source = write_text(tmp_path / "feet.csv", np.column_stack([points, np.ones(1000)]), "x,y,z,tvu")
    inside, outside = predict_deviations(
        surface.update(source, columns="sigma=tvu", z_unit="ft"), [10, 40], [10, 40]
    )
    assert inside == pytest.approx(0.3048, rel=0.001) and outside < 0.1


def test_exact_plane_has_near_zero_uncertainty():
    assert 0 < predict_deviations(terrafit.fit(sample_randomly(compute_plane, 2000)), 50, 50) < 1e-4


def test_too_few_points_give_nan_uncertainty():
    with pytest.warns(TerrafitNotice, match="too few to calibrate"):
        assert np.isnan(predict_deviations(terrafit.fit(sample_randomly(compute_waves, 8)), 50, 50))


def test_scattered_basis_has_no_uncertainty():
    surface = terrafit.fit(sample_randomly(compute_waves, 2000), basis="scattered", centres=100)
    assert "uncertainty" not in surface.to_xarray()
    with pytest.raises(TerrafitError, match="need the lattice basis"):
        predict_deviations(surface, 50, 50)


def test_error_model_recovers_known_variance_function():
    rng = np.random.default_rng(0)
    features = ErrorFeatures(rng.uniform(1, 10, 20_000), rng.lognormal(0, 1, (20_000, 2)))
    expected = np.sqrt(0.5 + features.roughness[:, 0] + 0.05 * features.roughness[:, 1] * features.gap**3)
    model = ErrorModel.fit(features, rng.normal(0, expected), np.ones(len(expected)), 1e-6)
    assert np.quantile(np.abs(np.log(model.predict_deviations(features) / expected)), 0.95) < 0.15
