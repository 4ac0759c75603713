"""Accurate least squares for badly scaled data. Names are imported on first use, so this import is cheap."""

lazy from conditioning.cholesky import ScaledCholesky
lazy from conditioning.diagnostics import (
    AreaHistogram,
    ConditionNumbers,
    bivector_areas,
    bivector_histogram,
    condition_numbers,
)
lazy from conditioning.errors import AccuracyWarning, RankDeficientError
lazy from conditioning.estimate import ConditionEstimate, estimate_condition
lazy from conditioning.hilbert import Approximation, approximate, hilbert_matrix
lazy from conditioning.normal_equations import Fit, NormalEquations, lstsq
lazy from conditioning.orthogonal import OrthogonalFit, orthogonal_line, orthogonal_plane
lazy from conditioning.polynomials import PolynomialFit, fit_surface, polyfit
lazy from conditioning.projective import homogeneous_system, outer_product, solve_projective
lazy from conditioning.scaling import column_max, scale_columns, scale_symmetric, symmetric_scale
lazy from conditioning.stencil import stencil_to_sparse

__all__ = [
    "AccuracyWarning",
    "Approximation",
    "AreaHistogram",
    "ConditionEstimate",
    "ConditionNumbers",
    "Fit",
    "NormalEquations",
    "OrthogonalFit",
    "PolynomialFit",
    "RankDeficientError",
    "ScaledCholesky",
    "approximate",
    "bivector_areas",
    "bivector_histogram",
    "column_max",
    "condition_numbers",
    "estimate_condition",
    "fit_surface",
    "hilbert_matrix",
    "homogeneous_system",
    "lstsq",
    "orthogonal_line",
    "orthogonal_plane",
    "outer_product",
    "polyfit",
    "scale_columns",
    "scale_symmetric",
    "solve_projective",
    "stencil_to_sparse",
    "symmetric_scale",
]
