"""Reference implementations in rational arithmetic, which share no code with the library."""

from fractions import Fraction

import numpy as np

to_fractions = np.frompyfunc(Fraction, 1, 1)


def solve(matrix, right):
    """Gauss-Jordan elimination, for a positive definite matrix of Fractions."""
    table = np.column_stack([matrix, right])
    for k in range(len(table)):
        table[k] /= table[k, k]
        for i in set(range(len(table))) - {k}:
            table[i] -= table[i, k] * table[k]
    return table[:, len(table) :]


def solve_least_squares(design, values, weights=None):
    """Return the coefficients, standard errors and residual, each rounded only at the end."""
    design, values = to_fractions(design), to_fractions(values)
    weights = to_fractions(np.ones(len(values)) if weights is None else weights)
    inverse = solve((design.T * weights) @ design, to_fractions(np.eye(design.shape[1])))
    coefficients = inverse @ (design.T @ (weights * values))
    residual = weights @ (values - design @ coefficients) ** 2
    variances = inverse.diagonal() * residual / int(np.count_nonzero(weights) - design.shape[1])
    return coefficients.astype(float), np.sqrt(variances.astype(float)), float(residual)


def evaluate_monomials(powers, *coordinates):
    points = to_fractions(np.column_stack(coordinates))
    return np.column_stack([np.prod(points ** np.array(power, dtype=object), axis=1) for power in powers])


def make_paper_mesh():
    """Return x and y on the 21 x 21 logarithmic mesh of Skala's examples."""
    axis = 10 ** (1 + np.arange(21) / 5)
    return np.repeat(axis, 21), np.tile(axis, 21)
