"""The SIMD kernels against NumPy references, at lengths with every remainder."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numba import njit
from numpy.testing import assert_allclose, assert_array_equal

from conditioning.stencil import compute_stencil_column_max
from pipeline.surface.lattice.kernels.assembly import Block
from pipeline.surface.lattice.kernels.multigrid import stencil_to_dense
from pipeline.surface.lattice.kernels.penalty import Penalty
from pipeline.surface.lattice.kernels.stencil import INNER, get_couplings, subtract_product
from pipeline.surface.lattice.kernels.transfers import build_refinement_matrix, coarsen_block
from terrafit_support.simd import add_weighted


@njit
def call_add_weighted(out, values, starts, weights):
    add_weighted(out, values, 1, starts, weights)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_add_weighted_writes_only_within_output_of_any_length(dtype):
    rng = np.random.default_rng(0)
    values, starts, weights = rng.random(300).astype(dtype), np.array([0, 7, 90]), dtype([2, -1, 0.5])
    for length in range(140):
        out = np.ones(length + 2, dtype)
        call_add_weighted(out[1:-1], values, starts, weights)
        sums = weights @ values[1 + starts[:, None] + np.arange(length)]
        assert_allclose(out, np.pad(sums, 1) + 1, atol=1e-5)


@given(st.integers(4, 11), st.integers(4, 75))
def test_stencil_passes_agree_with_dense_algebra(rows, columns):
    rng, block = np.random.default_rng(columns), Block.zeros(rows, columns, np.float64)
    block.add_points(rng.random((rows * columns, 4)) * (columns - 3, rows - 3, 1, 1))
    Penalty(0.1, 0.3).add_to(block.band)
    matrix, vector = stencil_to_dense(block.band), rng.random((rows, columns))
    residual, ones = np.zeros_like(block.rhs), np.ones_like(block.rhs)
    subtract_product(block.band, get_couplings(block.band), ones, block.weights, np.pad(vector, 3), residual)
    assert_allclose(-residual[INNER].ravel(), matrix @ vector.ravel(), atol=1e-12)
    assert_array_equal(compute_stencil_column_max(block.band)[INNER].ravel(), np.abs(matrix).max(axis=0))
    coarse = coarsen_block(block).band
    row_refinement, column_refinement = (
        build_refinement_matrix(range(fine), range(-1, size - 7), 2)
        for fine, size in ((rows, coarse.shape[0]), (columns, coarse.shape[3]))
    )
    prolongation = np.kron(row_refinement, column_refinement)
    assert_allclose(stencil_to_dense(coarse), prolongation.T @ matrix @ prolongation, atol=1e-12)
