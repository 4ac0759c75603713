"""Conversion between map units and lattice units, in which heights are relative to the trend plane."""

import numpy as np

from pipeline.spatial.boxes import Box
from pipeline.spatial.columns import XY, Z
from pipeline.store.fit_record import FitParameters


def box_to_lattice_units(parameters: FitParameters, box: Box) -> Box:
    """Convert `box` from map units to the lattice units of `parameters`."""
    return Box(*(np.subtract(box, parameters.origin * 2) / parameters.spacing).tolist())


def box_to_map_units(parameters: FitParameters, box: Box) -> Box:
    """Convert `box` from the lattice units of `parameters` to map units."""
    return Box(*(np.multiply(box, parameters.spacing) + parameters.origin * 2).tolist())


def evaluate_trend(parameters: FitParameters, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the trend plane's height at `x` and `y`, in map units from `parameters.origin`."""
    base, slope_x, slope_y = parameters.plane
    heights: np.ndarray = (base + slope_x * x) + slope_y * y
    return heights


def points_to_map_units(parameters: FitParameters, points: np.ndarray) -> np.ndarray:
    """Convert `points` (n, 3 or more) from the lattice units of `parameters` to (x, y, z) in map units."""
    xy = points[:, XY] * parameters.spacing
    return np.column_stack([xy + parameters.origin, points[:, Z] + evaluate_trend(parameters, *xy.T)])
