"""A raster's interpolated reprojection against PROJ's own, position by position."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pipeline.crs.view import View
from pipeline.spatial.boxes import Box
from pipeline.store.reference import Reference


@pytest.mark.parametrize(
    ("stored_crs", "centre", "output_crs", "cell_sizes"),
    [
        ("EPSG:32610", (500_000, 4_000_000), "EPSG:32611", (1, 1)),
        ("EPSG:32610", (500_000, 4_000_000), "EPSG:4326", (1, 1e-5)),
        ("EPSG:32610", (500_000, 4_000_000), "EPSG:4326", (2000, 0.02)),
        ("EPSG:32601", (166_021, 0), "EPSG:4326", (1, 1e-5)),
        ("EPSG:3031", (0, 0), "EPSG:4326", (1, 1e-5)),
    ],
    ids=["next zone", "degrees", "coarse cells", "antimeridian", "pole"],
)
def test_interpolated_positions_are_within_a_thousandth_of_a_cell(stored_crs, centre, output_crs, cell_sizes):
    points = centre + cell_sizes[0] * np.random.default_rng(0).uniform(-60, 60, (5000, 2))
    exact = View.from_reference(Reference(crs=stored_crs), output_crs, extent=Box.from_points(points))
    view, expected = replace(exact, cell_sizes=cell_sizes), exact.convert_xy(points)
    assert_allclose(view.convert_xy(points), expected, rtol=0, atol=1e-3 * cell_sizes[1])
    assert_allclose(np.transpose(view.to_store(*expected.T)), points, rtol=0, atol=1e-3 * cell_sizes[0])
    assert_array_equal(view.convert_xy(points[:7]), view.convert_xy(points)[:7])
    assert np.isnan(view.convert_xy(np.full((1, 2), np.nan))).all() and not len(view.convert_xy(points[:0]))
