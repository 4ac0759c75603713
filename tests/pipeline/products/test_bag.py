"""A BAG's units and metadata follow its specification."""

import re

import numpy as np
import pytest
import rasterio
from numpy.testing import assert_allclose

import terrafit
from tests.pipeline.support import (
    compute_plane,
    invoke_cli,
    reproject_points,
    run_cli,
    sample_randomly,
    to_local_xy,
)

US_FOOT = 1200 / 3937


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """A store of a plane whose horizontal and vertical units are US survey feet."""
    points = reproject_points(sample_randomly(compute_plane, 3000), 26910, 2227) / (1, 1, US_FOOT)
    terrafit.fit(points, path := tmp_path_factory.mktemp("feet") / "store", crs=2227)
    return path


@pytest.mark.parametrize(
    ("options", "unit"), [((), "US survey foot"), (("--to-crs", 2222), "foot"), (("--to-crs", 4807), "grad")]
)
def test_bag_rejects_units_other_than_metres_and_degrees(store, tmp_path, options, unit):
    result = invoke_cli("grid", store, "-o", tmp_path / "a.bag", *options)
    assert result.exit_code == 1 and f"is the {unit}. Give --to-crs" in result.stderr
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("epsg_code", [26910, 4269])
def test_bag_converts_feet_to_metres_and_declares_unknown_uncertainty_type(store, tmp_path, epsg_code):
    run_cli("grid", store, "-o", tmp_path / "a.bag", "--to-crs", epsg_code)
    with rasterio.open(tmp_path / "a.bag") as bag:
        heights = bag.read(1, masked=True)
        centres = reproject_points(np.column_stack(bag.xy(*np.nonzero(~heights.mask))), epsg_code, 26910)
        metadata = str(bag.tags(ns="xml:BAG"))
    assert_allclose(heights.compressed(), compute_plane(*to_local_xy(centres)), atol=0.01)
    assert re.findall(r">(\w+)</bag:BAG_VertUncertCode>", metadata) == ["unknown"]
    assert "The uncertainty is one standard deviation." in metadata
