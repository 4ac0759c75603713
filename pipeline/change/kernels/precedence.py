"""The statistics of a whole survey, and which of two surveys takes precedence."""

import math
from typing import NamedTuple

from pipeline.spatial.local_statistics import is_on_lines

# The lengths below are in lattice spacings, and are heuristics that bound the cost of a comparison. Points
# farther apart than this are isolated.
MAX_SPACING = 512.0
# A dense survey is compared in cells no finer than this, unless at most MAX_CELLS_PER_SIDE of them span it.
MIN_CELL_SIZE, MAX_CELLS_PER_SIDE = 0.5, 2048
# The coarsest comparison cells are 4 to 16 spacings wide, and as near this size as possible.
COARSEST_CELL_SIZE, MIN_LEVEL_COUNT, MAX_LEVEL_COUNT = 32.0, 3, 5
# A footprint's cells are at least this fraction of the distance across its lines, which bounds their number,
# and still puts its edge within 4% of that distance.
MIN_CELL_FRACTION = 1 / 24
BOUNDARY_CELLS = 3  # A footprint's buffer, plus the rounding to cells on both sides of it.


class PrecedenceParameters(NamedTuple):
    """The thresholds of a survey's rank and footprint."""

    # A survey this many times less accurate than another is outranked by it, unless it is later and differs
    # from it by this many times its own accuracy.
    accuracy_ratio: float = 3.0
    # A survey with this many times the spacing of another, so a quarter of its points, misses its detail.
    sparse_spacing_ratio: float = 2.0
    # A footprint includes the gaps that a disc cannot enter. This radius, in line spacings, spans a few
    # missing lines.
    across_gap_radius: float = 2.5
    # This radius, in point spacings, spans the sparser parts of a uniform cloud.
    uniform_gap_radius: float = 4.0
    # This radius, in point spacings, spans the gaps under trees and behind rocks.
    occlusion_gap_radius: float = 12.0
    # The limit of `occlusion_gap_radius`, in lattice spacings.
    max_occlusion_gap_radius: float = 16.0


PRECEDENCE_PARAMETERS = PrecedenceParameters()


class SurveyStatistics(NamedTuple):
    """A survey's length scales, accuracy and priority. Lengths are in lattice spacings."""

    along: float  # The spacing of neighbouring points.
    across: float  # The spacing of lines, which equals `along` in a uniform cloud.
    cell_size: float  # The size of the smallest cells in which it is compared with another survey.
    noise: float  # The deviation of its heights, including relief too fine for its spacing.
    accuracy: float | None = None  # As stated, or else as measured if possible.
    is_accuracy_stated: bool = False
    is_on_grid: bool = False  # True for a raster, and for points at the nodes of a regular grid.
    is_raster: bool = False
    is_contours: bool = False
    priority: int = 0
    is_mixed_swath: bool = False  # True for the swaths of a mixed survey, which follow its single lines.
    mask_key: int = 0  # A hash of any --exclude and --keep polygons over it, for the keys of derived data.

    @property
    def has_lines(self) -> bool:
        """Whether the points lie on widely spaced lines."""
        return is_on_lines(self.along, self.across)

    @property
    def level_count(self) -> int:
        """The number of cell sizes in which it is compared, each twice the last."""
        count = int(math.log2(COARSEST_CELL_SIZE / self.cell_size)) + 1
        return min(max(count, MIN_LEVEL_COUNT), MAX_LEVEL_COUNT)

    @property
    def gap_radius(self) -> float:
        """The radius of the widest gap that is part of its footprint."""
        radii = PRECEDENCE_PARAMETERS
        occlusion = min(radii.occlusion_gap_radius * self.along, radii.max_occlusion_gap_radius)
        return max(radii.across_gap_radius * self.across, radii.uniform_gap_radius * self.along, occlusion)

    @property
    def boundary_width(self) -> float:
        """The distance outside its extent within which it may supersede a point."""
        return BOUNDARY_CELLS * self.cell_size

    @property
    def halo(self) -> float:
        """The maximum distance at which its points affect the outcome of another survey's point.

        The terms are the widest window, the noise window, and the wider of a closing and a patch of the
        change field.
        """
        halo: float = self.cell_size * (2**self.level_count + 8) + max(2 * self.gap_radius, 10 * self.across)
        return halo

    def get_footprint_cell_size(self, query_spacing: float) -> float:
        """Return the cell size of its footprint, for testing points that are `query_spacing` apart."""
        return max(min(self.cell_size, query_spacing), MIN_CELL_FRACTION * self.across)

    def is_sparser(self, other: SurveyStatistics) -> bool:
        """Return whether this survey misses detail that `other` has."""
        return self.across > PRECEDENCE_PARAMETERS.sparse_spacing_ratio * other.across

    def is_accuracy_comparable(self, other: SurveyStatistics) -> bool:
        """Return whether `accuracy` is comparable with that of `other`.

        The measured noise of sparse points may be relief. That of a raster is an error, since its cells are
        means, which omit such relief.
        """
        return self.is_accuracy_stated or self.is_raster or not self.has_longer_steps(other)

    def has_longer_steps(self, other: SurveyStatistics) -> bool:
        """Return whether this survey's points are much farther apart than consecutive points of `other`."""
        return self.along > PRECEDENCE_PARAMETERS.sparse_spacing_ratio * other.along

    def is_background_of(self, other: SurveyStatistics) -> bool:
        """Return whether this is a grid of cell means, and `other` has finer points of equal priority."""
        return self.is_on_grid and self.priority == other.priority and self.has_longer_steps(other)

    def gains_detail_from(self, other: SurveyStatistics) -> bool:
        """Return whether this is a background grid of `other`, and has the larger error."""
        return self.is_background_of(other) and (self.accuracy or self.noise) > (
            other.accuracy or other.noise
        )

    def outranks(self, other: SurveyStatistics) -> bool:
        """Return whether this survey supersedes `other` even where the two agree."""
        if self.priority != other.priority:
            return self.priority > other.priority
        # Grids and contours are smooth because they were interpolated, which says nothing of their accuracy.
        is_trusted = self.is_accuracy_stated or not (self.is_on_grid or self.is_contours)
        if not (is_trusted and self.accuracy and other.accuracy):
            return False
        return other.accuracy >= PRECEDENCE_PARAMETERS.accuracy_ratio * self.accuracy * (1 - 1e-9)
