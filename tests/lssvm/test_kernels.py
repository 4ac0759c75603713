import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import lssvm
from lssvm import Kernel, kernels
from lssvm.gram import KERNEL_NAMES
from tests.lssvm import reference


@pytest.mark.parametrize("name", KERNEL_NAMES)
def test_profile_matches_its_formula(name):
    profile = getattr(kernels, name.replace("wendland", "wendland_c2"))
    q = np.concatenate(([0.0, 1.0], np.linspace(0, 20, 2001), np.logspace(-12, 100, 300)[:170]))
    assert_allclose([profile(value) for value in q], reference.PROFILES[name](q), rtol=2e-13, atol=1e-95)
    assert profile(0.0) == 1.0
    assert profile(1e120) == 0.0


@pytest.mark.parametrize("name", KERNEL_NAMES)
@pytest.mark.parametrize("features", [1, 2, 3, 6, 40])
def test_matrix_is_accurate_far_from_the_origin(name, features):
    points = 5e6 + np.random.default_rng(0).random((60, features))
    kernel = Kernel(name, 0.7 * features**0.5)
    expected = reference.compute_kernel_matrix(kernel, points, points[:35])
    assert_allclose(kernel.matrix(points, points[:35]), expected, rtol=0, atol=1e-13)


@pytest.mark.parametrize(
    ("statement", "heavy_modules"),
    [
        ("import lssvm", {"sklearn", "scipy", "numba"}),
        # Numba itself imports the empty top level of SciPy to check its version.
        ("import lssvm.kernels", {"sklearn", "scipy.linalg"}),
        ("from lssvm import Budget, ExactModel, FixedSizeModel, Kernel", {"sklearn"}),
    ],
)
def test_import_does_not_load_heavy_modules(statement, heavy_modules):
    script = f"{statement}; import sys; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "lssvm" in loaded.split()
    assert not heavy_modules & set(loaded.split())


def test_lazy_names_are_listed_and_others_are_absent():
    assert set(lssvm.__all__) <= set(dir(lssvm))
    assert not hasattr(lssvm, "SVR")
