"""Contours of NumPy arrays: traced in blocks and partitions, joined, and smoothed."""

from dataclasses import dataclass
from types import SimpleNamespace

import contourpy
import numpy as np
import pytest
import shapely
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.ndimage import gaussian_filter, label

from pipeline.products.contours import contourer, seams
from pipeline.products.contours.contourer import Contourer, ContourLevels
from pipeline.products.contours.features import generate_contour_features, to_geodataframe
from pipeline.products.contours.tracing import LEVEL_TOLERANCE
from pipeline.runtime.local_engines import InlineEngine
from pipeline.spatial.raster import Raster
from pipeline.store.reference import Reference
from terrafit import TerrafitError
from tests.pipeline.products.support import assert_simple_and_disjoint

METRE_LEVELS = ContourLevels(1.0, 0.0, 5, ())


@dataclass
class ArrayGridder:
    """A gridder stub for an array, with cell (row, column) centred on x = column, y = -row."""

    heights: np.ndarray
    shoal_safe: bool = False
    layout = SimpleNamespace(cell_size=(1.0, 1.0))
    max_gap = np.inf
    reference = Reference()

    @property
    def raster(self):
        return Raster(-0.5, 0.5, 1.0, *self.heights.shape)

    def list_coverage_gridders(self):
        return [self]


class ReversedEngine(InlineEngine):
    def _stream(self, futures):
        return reversed(list(enumerate(futures)))


class ArrayContourer(Contourer):
    def _compute_upward_heights(self, rows, columns):
        return self.gridder.heights[np.ix_(rows, columns)]


def trace_frame(heights, engine=None, *, shoal_safe=False, **options):
    """Return the contours as a GeoDataFrame."""
    array_contourer = ArrayContourer(ArrayGridder(heights, shoal_safe), METRE_LEVELS, None, **options)
    return to_geodataframe(
        generate_contour_features(engine or InlineEngine(), array_contourer, None), None, {}
    )


def trace_contours(heights, engine=None):
    """Return the elevations and the geometries of all the lines."""
    frame = trace_frame(heights, engine, min_length=0)
    return frame.elevation.to_numpy(), frame.geometry.to_numpy()


def make_random_heights(seed, shape=(41, 50), relief=2.0, blur=1.0, nan_fraction=0.02):
    rng = np.random.default_rng(seed)
    heights = gaussian_filter(rng.normal(size=shape), blur)
    return np.where(rng.random(shape) < nan_fraction, np.nan, heights * relief / heights.std())


def use_small_blocks(monkeypatch, side):
    monkeypatch.setattr(seams, "BLOCK_SIDE", side)
    monkeypatch.setattr(contourer, "MAX_STRIP_VERTICES", 600)
    monkeypatch.setattr(seams, "VERTICES_PER_BATCH", 100)


@given(seed=st.integers(0, 10**6), side=st.integers(7, 60))
def test_blockwise_tracing_matches_contourpy(seed, side):
    heights = make_random_heights(seed)
    heights[np.abs(heights - np.round(heights)) < 1e-3] += 0.01
    generator = contourpy.contour_generator(z=heights, corner_mask=False)
    expected = sorted(
        (level, len(line), shapely.LineString(line).length)
        for level in range(-20, 20)
        for line in generator.lines(level)
    )
    with pytest.MonkeyPatch.context() as monkeypatch:
        use_small_blocks(monkeypatch, side)
        batches = list(
            seams.trace_complete_lines(
                InlineEngine(), ArrayContourer(ArrayGridder(heights), METRE_LEVELS, None, min_length=0), None
            )
        )
    actual = sorted(
        (level_index, len(line), shapely.LineString(line[:, :2]).length)
        for lines in batches
        for level_index, line in zip(
            lines.level_indices, np.split(lines.vertices, lines.offsets[1:-1]), strict=False
        )
    )
    assert_allclose(actual, expected, atol=1e-9)


@given(
    seed=st.integers(0, 10**6),
    relief=st.sampled_from([0.5, 2, 8]),
    terraces_per_metre=st.sampled_from([0, 1, 2]),
)
@example(seed=0, relief=30, terraces_per_metre=0)  # Many levels cross each edge, as on a cliff.
def test_smoothed_lines_are_disjoint_on_noise_and_terraces(seed, relief, terraces_per_metre):
    heights = make_random_heights(seed, (25, 30), relief, blur=0.5)
    assert_simple_and_disjoint(
        trace_contours(
            np.round(heights * terraces_per_metre) / terraces_per_metre if terraces_per_metre else heights
        )[1]
    )


def test_lines_are_independent_of_block_size_and_task_order(monkeypatch):
    _, single_block = trace_contours(heights := make_random_heights(1))
    use_small_blocks(monkeypatch, 12)
    (_, forward), (_, backward) = trace_contours(heights), trace_contours(heights, ReversedEngine())
    assert shapely.equals_exact(forward, backward).all()
    assert_allclose(np.sort(shapely.length(forward)), np.sort(shapely.length(single_block)), atol=1e-9)


def test_small_hill_has_smooth_clockwise_rings():
    x, y = np.mgrid[-8:9, -8:9]
    levels, lines = trace_contours(4.5 - np.hypot(x - 0.3, y - 0.1))
    for level in (1, 2, 3):
        (ring,) = lines[levels == level]
        points = shapely.get_coordinates(ring) @ (1, 1j) - (8.1 - 8.3j)
        steps = np.diff(points)
        assert ring.is_closed and not shapely.is_ccw(ring)
        assert np.abs(np.abs(points) - (4.5 - level)).max() < 0.2
        # Without smoothing, the smallest ring turns by over 45 degrees at a vertex.
        assert np.abs(np.angle(steps / np.roll(steps, 1), deg=True)).max() < 25


@pytest.mark.parametrize("noise", [0, 1e-13, 1e-5])
def test_water_at_contour_level_has_one_shoreline(noise):
    radius = np.hypot(*np.mgrid[-40:41, -40:41])
    heights = (
        100 + np.clip((radius - 20.3) / 4, 0, None) + np.random.default_rng(0).normal(0, noise, radius.shape)
    )
    levels, lines = trace_contours(heights)
    (shore,) = lines[levels == 100]
    assert shore.is_closed
    assert np.abs(np.hypot(*(shapely.get_coordinates(shore) - (40, -40)).T) - 20.3).max() < 1.1
    assert_simple_and_disjoint(lines)


def test_steps_of_terraces_get_no_invisible_vertices():
    _, lines = trace_contours(np.round(make_random_heights(0, blur=4, nan_fraction=0)))
    steps = [np.hypot(*np.diff(shapely.get_coordinates(line), axis=0).T) for line in lines]
    assert np.concatenate(steps).min() > LEVEL_TOLERANCE / 2


def test_lines_end_at_empty_cells():
    heights = np.tile(np.arange(20.0)[:, None] / 4 + 0.1, 30)
    heights[:, 10:15] = np.nan
    levels, lines = trace_contours(heights)
    assert_allclose(sorted(shapely.bounds(lines[levels == 2])[:, ::2].tolist()), [[0, 9], [15, 29]])


@pytest.mark.parametrize("heights", [np.full((5, 5), np.nan), np.full((5, 5), 3.0), np.arange(9.0)[None]])
def test_degenerate_array_has_no_lines(heights):
    assert len(trace_contours(heights)[1]) == 0


def test_block_rejects_too_many_levels():
    with pytest.raises(TerrafitError, match="1,000,000 levels"):
        trace_contours(np.array([[0, 0], [0, 1e6]]))


def make_bump(height, radius, centre=(20.3, 20.1)):
    """Return a paraboloid of `height` and `radius` at `centre`, as (row, column), on 41 x 41 nodes."""
    rows, columns = np.indices((41, 41))
    return height * np.clip(1 - ((rows - centre[0]) ** 2 + (columns - centre[1]) ** 2) / radius**2, 0, None)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("ground", "height", "radius", "loop_count"),
    [
        (-0.1, 0.3, 3, 0),  # Small in size and relief.
        (-0.1, 0.3, 15, 1),  # Low, but wide.
        (-0.1, 0.8, 3, 1),  # Narrow, but over half an interval above its loop.
        (-0.95, 1.1, 3, 1),  # Just above its loop, but an interval above its surroundings.
        (-0.5, 3.6, 9, 4),  # The top loop of a hill.
    ],
)
def test_only_loops_small_in_size_and_relief_are_left_out(sign, ground, height, radius, loop_count):
    frame = trace_frame(sign * (ground + make_bump(height, radius)))
    assert list(frame.depression) == [sign < 0] * loop_count


def test_secondary_bump_on_a_summit_is_left_out():
    heights = np.minimum(make_bump(9, 9), 1.9) + make_bump(0.3, 2, (20, 17)) + make_bump(0.2, 2, (20, 23))
    (top,) = trace_frame(heights).query("elevation == 2").geometry
    assert top.centroid.x == pytest.approx(17, abs=0.1)


@settings(max_examples=10)
@given(seed=st.integers(0, 10**6), side=st.integers(9, 40))
def test_the_same_loops_are_left_out_in_any_blocks(seed, side):
    heights = make_random_heights(seed, (70, 80), relief=0.4, nan_fraction=0.005)
    expected = trace_frame(heights)
    with pytest.MonkeyPatch.context() as monkeypatch:
        use_small_blocks(monkeypatch, side)
        actual = trace_frame(heights)
    assert len(expected) < len(trace_frame(heights, min_length=0))
    assert_allclose(np.sort(actual.length), np.sort(expected.length), atol=1e-9)
    assert actual.depression.sum() == expected.depression.sum() > 0


def test_min_length_leaves_out_exactly_the_shorter_lines(monkeypatch):
    use_small_blocks(monkeypatch, 12)
    heights = make_random_heights(2)
    lengths = np.sort(trace_frame(heights, min_length=0).length)
    assert_allclose(np.sort(trace_frame(heights, min_length=9).length), lengths[lengths >= 9])


@pytest.mark.parametrize("options", [{}, {"min_length": 30}, {"min_length": 30, "max_deviation": 3}])
def test_shoal_safe_lines_keep_a_loop_around_every_shoal(monkeypatch, options):
    use_small_blocks(monkeypatch, 25)
    heights = np.pad(make_random_heights(3, relief=0.2, nan_fraction=0), 1, constant_values=-0.5)
    frame = trace_frame(heights, shoal_safe=True, **options)
    all_lines = trace_frame(heights, shoal_safe=True, min_length=0)
    assert frame.depression.sum() < all_lines.depression.sum()
    assert (
        (~frame.depression).sum() == (~all_lines.depression).sum() >= label(heights > 0, np.ones((3, 3)))[1]
    )


@settings(max_examples=20)
@given(
    seed=st.integers(0, 10**6),
    side=st.integers(15, 60),
    max_deviation=st.sampled_from([0.3, 2, 1000]),
    terraces_per_metre=st.sampled_from([0, 1]),
)
def test_simplified_lines_are_disjoint_and_within_tolerance(seed, side, max_deviation, terraces_per_metre):
    heights = make_random_heights(seed, (35, 40), blur=2, nan_fraction=0.005)
    heights = np.round(heights) if terraces_per_metre else heights
    with pytest.MonkeyPatch.context() as monkeypatch:
        use_small_blocks(monkeypatch, side)
        exact, simplified = (
            trace_frame(heights, min_length=0, max_deviation=value) for value in (1e-12, max_deviation)
        )
    assert_simple_and_disjoint(simplified.geometry.to_numpy())
    assert simplified.depression.equals(exact.depression)
    assert simplified.hausdorff_distance(exact).max() <= max_deviation
    assert simplified.count_coordinates().sum() < 0.8 * exact.count_coordinates().sum()


@settings(max_examples=10)
@given(seed=st.integers(0, 10**6), side=st.integers(9, 60))
def test_shoal_safe_simplification_moves_lines_only_to_deep_water(seed, side):
    heights = np.pad(make_random_heights(seed, blur=2, nan_fraction=0), 1, constant_values=-9)
    with pytest.MonkeyPatch.context() as monkeypatch:
        use_small_blocks(monkeypatch, side)
        exact, simplified = (
            trace_frame(heights, shoal_safe=True, min_length=0, max_deviation=value) for value in (1e-12, 2)
        )
    before, after = (np.array([*map(shapely.Polygon, frame.geometry)]) for frame in (exact, simplified))
    lost_shoals = np.where(
        exact.depression, shapely.difference(after, before), shapely.difference(before, after)
    )
    assert shapely.area(lost_shoals).max() < 1e-9
    assert simplified.count_coordinates().sum() < 0.8 * exact.count_coordinates().sum()
    assert_simple_and_disjoint(simplified.geometry.to_numpy())
