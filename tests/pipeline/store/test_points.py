"""Reading boxes and buckets of a part, against a selection from all its points."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from pipeline.spatial.boxes import Box
from pipeline.spatial.buckets import get_bucket_edges
from pipeline.store.files import Files
from pipeline.store.points import Part


def write_random_part(rng, point_count):
    part = Part(Files.create_temporary(), "surveys/0")
    return part, part.write(rng.random((point_count, 3)) ** 2, lambda rows: (rows, {}))


@given(st.integers(0, 999), st.sampled_from([100, 5000, 300_000]))
def test_a_box_gives_exactly_its_points(seed, point_count):
    rng = np.random.default_rng(seed)
    part, points = write_random_part(rng, point_count)
    box = Box(*rng.uniform(-0.2, 0.4, 2), *rng.uniform(0.4, 1.2, 2))
    assert_array_equal(np.vstack([points[:0], *part.read(box)]), points[box.contains(points)])


@given(st.integers(0, 999), st.sampled_from([100, 50_000]), st.floats(0, 1))
def test_buckets_give_exactly_their_points(seed, point_count, fraction):
    rng = np.random.default_rng(seed)
    part, points = write_random_part(rng, point_count)
    sizes = np.diff(get_bucket_edges(part.buckets))
    mask = rng.random(len(sizes)) < fraction
    mask[rng.integers(len(mask))] = True
    selected, starts = part.read_buckets(mask)
    assert_array_equal(selected, points[mask.repeat(sizes)])
    assert_array_equal(np.diff(starts), sizes * mask)
