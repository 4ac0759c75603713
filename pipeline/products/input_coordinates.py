"""Transform stored coordinates back to the CRSs of the inputs."""

import numpy as np

from pipeline.crs.operations import ProjOperation
from pipeline.crs.systems import get_horizontal_crs, is_same_horizontal_crs
from pipeline.spatial.columns import X, Y
from pipeline.store.manifest import Manifest
from pipeline.store.survey import Adjustment

# Decimal places in the output. Both are finer than a millimetre.
DEGREE_DECIMALS, MAP_UNIT_DECIMALS = 9, 6


def compute_input_coordinates(manifest: Manifest, points: np.ndarray) -> dict[str, np.ndarray]:
    """Return the coordinates of `points`, of shape (n, 2+), in each other input CRS of `manifest`.

    Each CRS adds two columns of shape (n,): longitude and latitude, or input_x and input_y. The names of a
    second pair of the same kind end in _2, and so on.
    """
    columns: dict[str, np.ndarray] = {}
    seen_crs = [manifest.crs]
    for adjustment in _list_adjustments(manifest):
        transformation, crs = adjustment.transformation, adjustment.from_crs
        if not (transformation and crs) or any(is_same_horizontal_crs(crs, other) for other in seen_crs):
            continue
        seen_crs.append(crs)
        operation = ProjOperation(
            transformation.pipeline, transformation.name, transformation.accuracy, epoch=transformation.epoch
        )
        x, y = operation(points[:, X], points[:, Y], direction="INVERSE")
        is_geographic = get_horizontal_crs(crs).is_geographic
        names = ("longitude", "latitude") if is_geographic else ("input_x", "input_y")
        decimals = DEGREE_DECIMALS if is_geographic else MAP_UNIT_DECIMALS
        pair_count = sum(name.startswith(names[0]) for name in columns)
        for name, values in zip(names, (x % 360 if adjustment.from_0_to_360 else x, y), strict=True):
            columns[f"{name}_{pair_count + 1}" if pair_count else name] = np.round(values, decimals)
    return columns


def _list_adjustments(manifest: Manifest) -> list[Adjustment]:
    provenances = (survey.provenance for survey in manifest.surveys)
    return [adjustment for provenance in provenances if provenance for adjustment in provenance.adjustments]
