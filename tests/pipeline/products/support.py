"""Assertions that the tests of contours share."""

import numpy as np
import shapely


def assert_simple_and_disjoint(lines):
    """Assert that none of `lines` intersects itself or another, or repeats a vertex."""
    assert shapely.is_simple(lines).all()
    first, second = shapely.STRtree(lines).query(lines, "intersects")
    assert (first == second).all()
    assert all(np.diff(shapely.get_coordinates(line), axis=0).any(axis=1).all() for line in lines)
