import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.conditioning import nist


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("chunk_rows", [None, 7])
@pytest.mark.parametrize("name", nist.NAMES)
def test_fit_matches_certified_values_to_twelve_digits(data, name, chunk_rows):
    certified = nist.read_dataset(data, name)
    fit = nist.fit_dataset(certified, chunk_rows)
    assert_allclose(fit.coefficients, certified.coefficients, rtol=1e-12)
    assert fit.rank == len(certified.coefficients)
    if certified.deviation:
        assert_allclose(fit.standard_errors, certified.errors, rtol=1e-12)
        assert_allclose(fit.residual_deviation, certified.deviation, rtol=1e-12)
    else:
        assert fit.residual_deviation < 1e-14 * np.abs(certified.values).max()
