"""Heights that mark "no data"."""

import numpy as np
import pandas as pd
import pytest

from pipeline.settings import Settings
from pipeline.spatial.columns import Z
from pipeline.workflows.ingest import ingest_survey
from tests.pipeline.support import (
    GRID,
    assert_is_plane,
    compute_plane,
    grid_points,
    sample_randomly,
    to_local_xy,
    write_text,
)

POINTS = sample_randomly(compute_plane, 4000)
IS_IN_CORNER = np.maximum(*to_local_xy(POINTS)) < 30


def ingest_and_count_dropped(directory, points, **settings):
    return (
        ingest_survey(directory / "store", points, None, Settings.load(**settings))
        .manifest.surveys[0]
        .dropped
    )


@pytest.mark.parametrize("marker", [-999, -9999.99])
def test_corner_of_nodata_markers_is_dropped(tmp_path, marker):
    points = np.where(IS_IN_CORNER[:, None], POINTS * (1, 1, 0) + (0, 0, marker), POINTS)
    heights, cli_output = grid_points(write_text(tmp_path / "a.csv", points), *GRID, "--max-gap", "inf")
    assert_is_plane(heights)
    assert f"{IS_IN_CORNER.sum()} no data" in cli_output


@pytest.mark.parametrize("seed", range(4))
def test_markers_are_distinguished_from_depths_in_any_order_and_chunking(tmp_path, seed):
    rng, points = np.random.default_rng(seed), POINTS.copy()
    points[:, Z] = np.round(-50 - 12 * to_local_xy(points)[0])  # This crosses -999 at u = 79.
    assert (points[:, Z] == -999).any()
    points[IS_IN_CORNER, Z] = rng.choice([-999, -999.9, 9999, -99999.99], IS_IN_CORNER.sum())
    order = rng.permutation(len(points)) if seed % 2 else np.argsort(~IS_IN_CORNER)
    assert ingest_and_count_dropped(tmp_path, points[order], chunk_size=300 * (seed + 1)) == {
        "no data": IS_IN_CORNER.sum()
    }


def test_input_nodata_sets_custom_markers(tmp_path):
    points = POINTS.copy()
    points[:7, Z], points[7:10, Z] = 0, np.float32(-88.88)
    assert ingest_and_count_dropped(tmp_path, points, input_nodata="0,-88.88") == {"no data": 10}


def test_a_shoal_of_999_on_a_level_seabed_is_kept(tmp_path):
    points = sample_randomly(lambda u, _v: 0 * u - 1020, 4000, noise=1)
    points[0, Z] = -999
    assert not ingest_and_count_dropped(tmp_path, points)


def test_real_depths_of_999_are_kept(tmp_path, data):
    assert (pd.read_csv(path := data / "terrain/baja.csv.gz").iloc[:, 2] == -999).sum() == 23
    assert not ingest_and_count_dropped(tmp_path, path)
