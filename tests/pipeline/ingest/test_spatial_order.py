"""Sorting, partitioning and measuring point clouds."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy.spatial import cKDTree

import terrafit
from pipeline.spatial.boxes import Box
from pipeline.spatial.buckets import MAX_BUCKET_POINTS, get_bucket_starts, partition_plane, sort_into_buckets
from pipeline.spatial.columns import XY
from pipeline.spatial.raster import round_resolution
from pipeline.spatial.sampling import compute_content_digest, sample_by_hash


@st.composite
def draw_cloud(draw):
    """Draw up to three clusters of points with random sizes and positions."""
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    clusters = draw(
        st.lists(st.tuples(st.integers(1, 30_000), st.sampled_from([0.01, 1, 1e4])), min_size=1, max_size=3)
    )
    return np.vstack([rng.normal(rng.normal(0, 1e5, 3), spread, (count, 3)) for count, spread in clusters])


@given(draw_cloud())
def test_buckets_contain_every_point_within_their_extents(points):
    ordered, table = sort_into_buckets(points)
    assert_array_equal(ordered[np.lexsort(ordered.T)], points[np.lexsort(points.T)])
    assert table[-1, 4] == len(points)
    for start, (*extent, stop) in zip(get_bucket_starts(table), table, strict=True):
        assert 0 < stop - start <= MAX_BUCKET_POINTS
        assert Box.from_points(ordered[start : int(stop)]) == tuple(extent)


@given(draw_cloud())
def test_a_partition_puts_each_point_in_one_small_box(points):
    counts = [len(box.select(points)) for box in partition_plane(points * (1, 1, 0) + (0, 0, 1), 4000)]
    assert sum(counts) == len(points)
    assert 0 < min(counts) <= max(counts) <= 4000


@given(draw_cloud())
def test_samples_and_digests_ignore_order_and_chunking(points):
    extent, chunks = Box.from_points(points), np.array_split(np.random.default_rng(0).permutation(points), 3)
    merged = np.vstack([sample_by_hash(chunk, extent, 50) for chunk in chunks])
    assert_array_equal(sample_by_hash(merged, extent, 50), sample_by_hash(points, extent, 50))
    assert (
        sum(map(compute_content_digest, chunks)) % 2**64
        == compute_content_digest(points)
        != compute_content_digest(points + 1)
    )


@pytest.mark.parametrize("chunk_size", [100, 1000])
def test_point_spacing_comes_from_the_sixteenth_neighbour(chunk_size):
    points = np.random.default_rng(0).normal(0, (40, 9, 1), (500, 3))
    distances = cKDTree(points[:, XY]).query(points[:, XY], k=[17])[0]
    # Much sparser or denser points belong to other zones.
    ratios = distances / np.median(distances)
    distances = distances[(ratios > 0.3) & (ratios < 5)]
    point_spacing = terrafit.fit(np.vstack([points, points]), chunk_size=chunk_size).info["settings"][
        "point_spacing"
    ]
    assert point_spacing == float(f"{np.median(distances) * np.sqrt(np.pi / 16):.2g}")


def test_resolutions_are_round():
    assert [round_resolution(spacing) for spacing in (0.03, 0.68, 0.9, 1.4, 4.6, 800)] == [
        0.02,
        0.5,
        1,
        1,
        5,
        1000,
    ]
