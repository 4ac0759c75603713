import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import conditioning
from conditioning import column_max, estimate_condition, scale_columns, scale_symmetric, stencil_to_sparse
from pipeline.surface.lattice.kernels.stencil import PAD
from tests.conditioning import reference

INTERIOR = np.s_[PAD:-PAD, PAD:-PAD]


def make_lattice_matrix(height, width, seed):
    """Return one positive definite matrix in two forms: dense, and as a stencil."""
    rng = np.random.default_rng(seed)
    nodes = np.array(list(np.ndindex(height, width)))
    is_coupled = np.abs(nodes[:, None] - nodes).max(axis=2) <= 3
    dense, units = rng.normal(size=is_coupled.shape) * is_coupled, 10 ** rng.uniform(-1, 1, len(nodes))
    dense = (dense + dense.T + 30 * np.eye(len(nodes))) * np.outer(units, units)
    band = np.zeros((height + 2 * PAD, 4, 7, width + 2 * PAD))
    for i, j in np.argwhere(is_coupled):
        (y, x), (dy, dx) = nodes[i], nodes[j] - nodes[i]
        if dy >= 0:
            band[PAD + y, dy, 3 + dx, PAD + x] = dense[i, j]
    return dense, band


def test_q_is_the_largest_magnitude_and_one_for_zeros():
    matrix = np.array([[1, 0, -128], [-5, 0, 2]], dtype="i1")
    for form in matrix, matrix.tolist(), sparse.coo_array(matrix), sparse.csc_matrix(matrix):
        assert_array_equal(column_max(form), [5, 1, 128])


@given(st.integers(1, 9), st.integers(1, 9), st.integers(0, 99))
def test_dense_sparse_and_stencil_forms_scale_identically(height, width, seed):
    dense, band = make_lattice_matrix(height, width, seed)
    q, compressed = np.abs(dense).max(axis=0), sparse.csr_array(dense)
    assert_array_equal(column_max(band)[INTERIOR].ravel(), q)
    column_scaled = [
        scale_columns(dense)[0],
        *(scale_columns(form)[0].toarray() for form in (compressed, band)),
    ]
    assert_array_equal(column_scaled, [dense / q] * 3)
    symmetric_scaled = [
        scale_symmetric(dense)[0],
        scale_symmetric(compressed)[0].toarray(),
        stencil_to_sparse(scale_symmetric(band)[0]).toarray(),
    ]
    assert_allclose(symmetric_scaled, [dense / np.sqrt(np.outer(q, q))] * 3, rtol=1e-14)
    assert_array_equal([compressed.toarray(), stencil_to_sparse(band).toarray()], [dense] * 2)


def test_a_stencil_has_the_condition_of_its_matrix():
    dense, band = make_lattice_matrix(5, 6, 0)
    assert estimate_condition(band).symmetric == pytest.approx(
        np.linalg.cond(scale_symmetric(dense)[0]), rel=0.05
    )


def test_scaling_prevents_truncation_of_small_singular_values():
    x, y = reference.make_paper_mesh()
    design, expected = np.column_stack([x**0, x, y, x * y]), np.array([3, 2e-3, -1e-3, 4e-8])
    matrix, right = design.T @ design, design.T @ design @ expected
    (column_scaled, q), (symmetric_scaled, scale) = scale_columns(matrix), scale_symmetric(matrix)
    assert abs(np.linalg.lstsq(matrix, right)[0][0] - 3) > 1
    assert_allclose(np.linalg.lstsq(column_scaled, right)[0] / q, expected, rtol=1e-5)
    assert_allclose(np.linalg.lstsq(symmetric_scaled, scale * right)[0] * scale, expected, rtol=1e-5)
    assert_allclose(np.linalg.solve(matrix, right), expected, rtol=1e-5)


def test_invalid_input_raises():
    with pytest.raises(ValueError, match=r"shape \(3,\)"):
        column_max(np.ones(3))
    with pytest.raises(ValueError, match="square"):
        scale_symmetric(np.ones((1, 3)))


def test_submodules_are_imported_lazily():
    code = "import sys, conditioning.scaling; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    submodules = {name.partition(".")[2] for name in loaded if name.startswith("conditioning.")}
    assert submodules == {"scaling", "stencil"}
    assert not {"dask", "scipy.linalg", "scipy.sparse"} & set(loaded)
    assert all(getattr(conditioning, name).__name__ == name for name in conditioning.__all__)
    assert not hasattr(conditioning, "missing")
