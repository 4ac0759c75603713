"""The condition estimate that a lattice fit records."""

import subprocess
import sys

import numpy as np
import pytest

import terrafit
from conditioning import scale_symmetric
from pipeline.surface.lattice import fit
from tests.pipeline.support import compute_waves, sample_randomly


def test_estimate_matches_the_dense_condition_of_its_window(monkeypatch):
    matrices = []

    def record_and_scale(matrix):
        matrices.append(matrix)
        return scale_symmetric(matrix)

    monkeypatch.setattr(fit, "scale_symmetric", record_and_scale)
    settings = {"spacing": 2, "smoothing": 0.01, "tension": 0.01, "crs": "EPSG:32610"}
    estimate = terrafit.fit(sample_randomly(compute_waves, 20_000), **settings).info["fit"]["condition"]
    matrix = matrices[-1]
    # The basis is a partition of unity and the penalty of a constant is zero, so an interior row of `matrix`
    # sums to the point count per cell.
    assert matrix.sum(axis=1).reshape(16, 16)[4:-4, 4:-4].mean() == pytest.approx(8, rel=0.1)
    scale = np.abs(matrix).max(axis=0) ** -0.5
    assert estimate["unscaled"] == pytest.approx(np.linalg.cond(matrix), rel=0.15)
    assert estimate["scaled"] == pytest.approx(np.linalg.cond(matrix * np.outer(scale, scale)), rel=0.15)


@pytest.mark.parametrize("basis", ["lattice", "scattered"])
def test_info_prints_the_estimate_without_numba(tmp_path, basis):
    surface = terrafit.fit(sample_randomly(compute_waves, 1000), tmp_path, basis=basis, crs="EPSG:32610")
    estimate = surface.info["fit"]["condition"]
    script = "import sys; sys.modules['numba'] = None; from pipeline.cli import main; main()"
    printed = subprocess.check_output([sys.executable, "-c", script, "info", tmp_path], text=True)
    assert (
        f"{estimate['unscaled']:.2g} before scaling, {estimate['scaled']:.2g} after, for {estimate['of']}"
        in printed
    )
