"""The library's exception and warning. Invalid input raises a plain ValueError."""

from collections.abc import Sequence

import numpy as np


class RankDeficientError(np.linalg.LinAlgError):
    """The data do not determine a unique solution.

    `rank` is None if the method does not compute it. `dependent` lists the columns that are linear
    combinations of the others.
    """

    def __init__(self, message: str, rank: int | None = None, dependent: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.rank = rank
        self.dependent = tuple(dependent)


class AccuracyWarning(UserWarning):
    """Rounding may have left fewer than 8 correct digits."""
