"""LAS class codes, and the selection of the classes that a surface is fitted to."""

from collections.abc import Collection
from typing import Literal

import numpy as np

from pipeline.errors import TerrafitError

OBJECT = 1  # "Unclassified", which the ground filter assigns to whatever is neither ground nor noise.
NOISE = LOW_NOISE, HIGH_NOISE = 7, 18
GROUND, KEY_POINT, WATER, ROAD, IGNORED_GROUND, SEABED, SUBMERGED = 2, 8, 9, 11, 20, 40, 43
UNCLASSIFIED = {0, OBJECT}
VEGETATION_AND_BUILDINGS = LOW_VEGETATION, MEDIUM_VEGETATION, HIGH_VEGETATION, BUILDING = range(3, 7)
BRIDGE = 17
# Any of these shows that a survey's ground was classified. Key points are only a sample of it.
COMPLETE_GROUND_CLASSES = {GROUND, SEABED, SUBMERGED}
GROUND_CLASSES = COMPLETE_GROUND_CLASSES | {KEY_POINT}
BATHYMETRIC = range(40, 46)  # The seabed, the water surface and column, and submerged objects.


def compute_class_mask(classes: np.ndarray, codes: Collection[int]) -> np.ndarray:
    """Return a mask of the `classes`, of shape (N,), that are in `codes`.

    For a few codes, this is ten times as fast as `np.isin`.
    """
    mask = np.zeros(len(classes), bool)
    for code in codes:
        mask |= classes == code
    return mask


def get_terrain_classes(*, is_legacy: bool) -> set[int]:
    """Return the LAS classes that lie on the terrain.

    `is_legacy` means point formats 0 to 5, which have no road class. Water is included, since without it the
    surface of a lake is metres too low.
    """
    return GROUND_CLASSES | {WATER, IGNORED_GROUND} | (set() if is_legacy else {ROAD})


def select_classes(
    present: Collection[int], requested: Collection[int] | Literal["all"] | None, *, is_legacy: bool = False
) -> set[int]:
    """Return the classes to fit, out of those `present` after noise and withheld points are removed.

    `requested` is the value of --classes. `is_legacy` means LAS point formats 0 to 5.
    """
    present = set(present)
    if not present or isinstance(requested, str):
        return present
    listing = ", ".join(map(str, sorted(present)))
    if requested is not None:
        if present.isdisjoint(requested):
            remedy = ", or leave it out to have the ground found" if present & UNCLASSIFIED else ""
            raise TerrafitError(
                f"No usable point is in the classes asked for ({', '.join(map(str, requested))}). The input "
                f"has classes {listing}; noise and withheld points are always left out. Change "
                f"--classes{remedy}."
            )
        return present.intersection(requested)
    if present & GROUND_CLASSES:
        return present & get_terrain_classes(is_legacy=is_legacy)
    if present <= UNCLASSIFIED:
        return present
    raise TerrafitError(
        f"The input has classes {listing} but no ground (2, 8 or 40). Name the classes to fit with --classes."
    )
