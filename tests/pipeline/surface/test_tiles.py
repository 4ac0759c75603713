"""The surface is independent of how the work is partitioned."""

import dask.array as da
import numpy as np
import pytest
from dask.utils import key_split
from distributed import Client, LocalCluster, get_task_stream
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.ndimage import laplace
from scipy.spatial import cKDTree

import terrafit
from pipeline.spatial.columns import X, Y, Z
from pipeline.surface.lattice.kernels.assembly import Block
from pipeline.surface.lattice.kernels.penalty import Penalty
from pipeline.surface.lattice.kernels.reducer import constrain_open_gaps
from pipeline.surface.lattice.kernels.tiling import make_tile_grid
from tests.pipeline.splitting import split_tiles
from tests.pipeline.support import SOUTH, WEST, compute_waves, sample_randomly, to_local_xy

SIDE = 300
FIXED_SETTINGS = {"spacing": 1, "smoothing": 0.01, "tension": 0.03, "tolerance": 1e-5}
U, V = np.random.default_rng(1).random((2, 60_000)) * SIDE


def compute_hills(u, v):
    return compute_waves(u, v) + 15 * np.sin(u / 47 + 1) * np.sin(v / 31)


@pytest.fixture(scope="module")
def points():
    """Voids lie across the edges and corners of tiles of 128, and one is wider than two halos."""
    points = sample_randomly(compute_hills, 90_000, SIDE, noise=0.05)
    u, v = to_local_xy(points)
    return points[(np.hypot(u - 86, v - 86) > 12) & (np.hypot(u - 214, v - 150) > 40)]


@pytest.fixture(scope="module")
def reference(points):
    return terrafit.fit(points, tile_size=128)


def predict_heights(surface):
    return surface.predict(WEST + U, SOUTH + V)


def test_tiles_equal_one_global_solve_near_data(points):
    tiled, untiled = (terrafit.fit(points, tile_size=size, **FIXED_SETTINGS) for size in (128, 512))
    assert (tiled.info["fit"]["tiles"], untiled.info["fit"]["tiles"]) == (9, 1)
    is_near_data = cKDTree(np.column_stack(to_local_xy(points))).query(np.column_stack([U, V]))[0] < 2
    assert_allclose(
        predict_heights(tiled)[is_near_data], predict_heights(untiled)[is_near_data], rtol=0, atol=0.01
    )
    assert_allclose(predict_heights(tiled), predict_heights(untiled), rtol=0, atol=0.3)


def test_surface_is_smooth_across_tiles_and_beyond_extent(reference):
    u = np.arange(-3000, 3000, 0.02)
    curvature = np.diff(reference.predict(WEST + u, SOUTH + 140 + 0.01 * u, max_gap=np.inf), 2)
    assert np.abs(curvature).max() < 0.003


@pytest.mark.slow
@pytest.mark.parametrize(
    "variant",
    [
        lambda points: (points[np.argsort(points[:, X])], {"chunk_size": 20_000}),
        lambda points: (np.random.default_rng(2).permutation(points), {"chunk_size": 7000}),
        lambda points: (da.from_array(points, chunks=(25_000, 1)), {}),
        lambda points: (np.asfortranarray(points), {"workers": 1}),
        lambda points: (points, {"workers": 2, "chunk_size": 30_000}),
    ],
    ids=["sorted", "shuffled", "dask", "one process", "two processes"],
)
def test_fit_is_independent_of_order_chunks_and_workers(points, reference, variant):
    source, options = variant(points)
    surface = terrafit.fit(source, tile_size=128, **options)
    assert surface.info["settings"] == reference.info["settings"]
    assert_allclose(predict_heights(surface), predict_heights(reference), rtol=0, atol=0.001)


def test_a_dense_tile_is_summed_from_several_blocks(points, reference, monkeypatch):
    block_counts = split_tiles(monkeypatch, 5000)
    surface = terrafit.fit(points, tile_size=128, chunk_size=10_000)
    assert max(block_counts, default=0) > 1
    assert_allclose(predict_heights(surface), predict_heights(reference), rtol=0, atol=0.001)


@pytest.mark.slow
def test_blocks_from_several_dask_workers_are_summed(points, reference, monkeypatch):
    split_tiles(monkeypatch, 5000)
    cluster = LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address=None)
    with cluster, Client(cluster, set_as_default=False) as client, get_task_stream(client) as stream:
        surface = terrafit.fit(points, tile_size=128, chunk_size=10_000, client=client)
    tasks = [task for task in stream.data if key_split(task["key"]) in ("assemble", "solve")]
    assert len({task["worker"] for task in tasks if key_split(task["key"]) == "assemble"}) == 2
    solve_steps = [step for task in tasks if key_split(task["key"]) == "solve" for step in task["startstops"]]
    assert any(step["action"] == "transfer" for step in solve_steps)
    assert_allclose(predict_heights(surface), predict_heights(reference), rtol=0, atol=0.001)


@settings(max_examples=8)
@given(st.tuples(*[st.floats(-3, 3)] * 2), st.floats(0.01, 1000), st.integers(20, 3000))
def test_any_plane_is_reproduced(slopes, side, count):
    def compute_tilted_plane(u, v):
        return 250 + slopes[0] * u + slopes[1] * v

    surface = terrafit.fit(sample_randomly(compute_tilted_plane, count, side))
    u, v = U[:500] / SIDE * side, V[:500] / SIDE * side
    assert_allclose(surface.predict(WEST + u, SOUTH + v), compute_tilted_plane(u, v), rtol=0, atol=1e-5)


def test_reported_residual_matches_rms_of_predictions(points, reference):
    residuals = reference.predict(points[:, X], points[:, Y]) - points[:, Z]
    assert reference.info["fit"]["residual"] == pytest.approx(np.sqrt(np.mean(residuals**2)), rel=0.05)


@pytest.mark.parametrize(("side", "tile_count"), [(60, 1), (170, 4), (290, 9), (420, 16)])
def test_tile_count_is_minimal(side, tile_count):
    surface = terrafit.fit(sample_randomly(compute_waves, 4000, side), spacing=1, tile_size=128)
    assert surface.info["fit"]["tiles"] == tile_count


def test_wide_gap_has_no_seam_at_the_edge_of_a_tile():
    """The gap begins at a rough shore, whose slopes each tile would extrapolate differently."""
    points = sample_randomly(
        lambda u, v: 10 * np.sin(u / 5) * np.sin(v / 7) + u**2 / 100, 40_000, SIDE, noise=0.05
    )
    u, v = to_local_xy(points)
    surface = terrafit.fit(points[np.abs(u - v) < 40], tile_size=128, spacing=1)
    u, v = np.mgrid[0:SIDE:2.0, 0:SIDE:2.0]
    heights = surface.predict(WEST + u, SOUTH + v, max_gap=np.inf)
    curvatures = np.abs(laplace(heights))[3:-3, 3:-3][np.abs(u - v)[3:-3, 3:-3] > 85]
    assert curvatures.max() < 0.4  # A seam has 0.57.


@pytest.mark.parametrize(("south", "is_pulled"), [(0, True), (20, False)])
def test_gap_at_a_cropped_side_follows_the_parent_only_if_the_tile_adjoins_another(south, is_pulled):
    x, y = np.mgrid[20:60, south:150].reshape(2, -1)
    points = np.column_stack([x, y, 0.0 * x, np.ones(len(x))])
    block = Block.zeros(180, 150)
    block.add_points(np.vstack([points, [[125, 25, 0, 1]]]))
    before = block.get_node_weights()
    constrain_open_gaps(block, Penalty(1.0, 1.0), np.zeros(before.shape), make_tile_grid(512, 32))
    assert (block.get_node_weights()[100, 130] > 0) == is_pulled
    assert_array_equal(block.get_node_weights()[20:150, 20:60], before[20:150, 20:60])
