"""The trend of heights over all epochs."""

import numpy as np
import pytest
import rasterio
from numpy.testing import assert_allclose

import terrafit
from pipeline.products.rasters.trend import EpochHeights, fit_trend
from terrafit import TerrafitError, TerrafitNotice
from tests.pipeline.support import SOUTH, WEST, compute_waves, run_cli, sample_randomly


@pytest.mark.parametrize("seed", range(3))
def test_trend_matches_polyfit(seed):
    rng = np.random.default_rng(seed)
    years, deviations = rng.uniform(2000, 2020, 5), rng.uniform(0.1, 1, (5, 40))
    heights = np.where(rng.random((5, 40)) < 0.4, np.nan, rng.normal(4000, 2 * deviations))
    rates, errors = fit_trend(map(EpochHeights, years, heights, deviations, strict=True), (40,))
    for z, sigmas, rate, error in zip(heights.T, deviations.T, rates, errors, strict=True):
        if (mask := np.isfinite(z)).sum() < 2:
            assert np.isnan([rate, error]).all()
            continue
        t, z, weights = years[mask] - 2010, z[mask], 1 / sigmas[mask]
        line, covariance = np.polyfit(t, z, 1, w=weights, cov="unscaled")
        scatter = np.sum((weights * (np.polyval(line, t) - z)) ** 2) / max(len(t) - 2, 1)
        assert_allclose([rate, error], [line[0], np.sqrt(covariance[0, 0] * max(scatter, 1))], rtol=1e-6)


def test_rate_recovers_subsidence_where_two_epochs_measured(tmp_path):
    def sample_epoch(years, side):
        return sample_randomly(
            lambda u, v: compute_waves(u, v) - 0.002 * u * years, side**2, side, 0.03, years
        )

    surface = terrafit.fit(
        sample_epoch(0, 50), store := tmp_path / "store", crs="EPSG:32610+5703", date="2020-01-01"
    )
    with pytest.raises(TerrafitError, match="two dates"):
        surface.to_xarray(layers="rate")
    surface.update(sample_epoch(1, 40), "second", date="2021-01-01")
    surface.update(sample_epoch(4, 30), "third", date="2024-01-01")
    layers = surface.to_xarray(layers="rate,rate_uncertainty", resolution=2).compute()
    assert layers.rate.units == "m year-1"
    errors = layers.rate + 0.002 * (layers.x - WEST)
    distances = np.maximum(layers.x - WEST, layers.y - SOUTH)
    assert errors.where(distances > 44).isnull().all() and errors.where(distances < 38, 0).notnull().all()
    for mask, expected in (
        (distances < 28, 0.03 / 8.67**0.5),
        ((distances > 33) & (distances < 38), 0.03 * 2**0.5),
    ):
        assert layers.rate_uncertainty.where(mask).median() == pytest.approx(expected, rel=0.3)
        assert errors.where(mask).std() < expected

    surface.update(sample_epoch(9, 20), "undated")
    run_cli(
        "grid", store, "-o", tmp_path / "rate.tif", "--layers", "rate", "--resolution", 2, "--as-of", "third"
    )
    with rasterio.open(tmp_path / "rate.tif") as raster:
        assert_allclose(raster.read(1), layers.rate, atol=1e-3)
    with pytest.warns(TerrafitNotice, match="without a date: 'undated'"):
        surface.to_xarray(layers="rate")
