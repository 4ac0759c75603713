"""The contour levels, and the contours of any block of an output, from the cells of its raster."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import shapely

from pipeline.errors import TerrafitError
from pipeline.products.contours.generalization import (
    compute_noise_halo,
    flag_noise_loops,
    measure_lines,
    simplify_lines,
)
from pipeline.products.contours.joining import ContourLines
from pipeline.products.contours.rounding import round_corners
from pipeline.products.contours.tracing import LEVEL_TOLERANCE, count_crossings, move_off_levels, trace_lines
from pipeline.products.rasters.gridder import Gridder
from pipeline.settings import Settings
from pipeline.settings.outputs import ContourSettings
from pipeline.spatial.columns import Z
from pipeline.spatial.raster import Raster, round_resolution
from pipeline.spatial.tiling import BLOCK_SIDE, Window
from pipeline.store.points import SAMPLE_SIZE, read_pooled_sample

# An interval that gives more levels is rejected. The limit is a heuristic, which allows 1 m on any land.
MAX_LEVEL_COUNT = 10_000
SUGGESTED_LEVEL_COUNT = 50  # About as many as a map can show.
# A block with more vertices is traced in several strips. This heuristic limits a strip's lines to 48 MB, and
# their encoded copies to a few times that.
MAX_STRIP_VERTICES = 2_000_000
# The interval is checked against a sample, trimmed by this fraction at each end to exclude outliers.
TRIMMED_FRACTION = 0.01


class ContourParameters(NamedTuple):
    """The thresholds of the contours' heuristics, which were chosen by inspecting airborne LiDAR."""

    # A plateau's tolerance moves a line by at most this fraction of the way to the next level.
    max_tolerance_fraction: float = 0.02
    # A corner gets one vertex for each turn of this many radians, so gentle bends gain none.
    turn_per_vertex: float = 0.26
    # The fraction of the distance to the next level that a corner may span. The line moves half as far.
    max_clearance_fraction: float = 0.25
    # A corner beside a segment shorter than this, in cells, is not rounded, since that would be invisible.
    min_segment_length: float = 0.02
    # A loop that spans at most this many cells is left out, unless it has relief.
    max_noise_size: int = 16
    # It has relief if its summit is this many intervals above it, the error that map standards allow,
    min_rise: float = 0.5
    # or this many above the ground all around. A pit is treated likewise.
    min_prominence: float = 1.0


CONTOUR_PARAMETERS = ContourParameters()


@dataclass(frozen=True)
class ContourLevels:
    """The contour levels, whose indices are the same in every block.

    Level k is `base + k * interval`, or else `explicit_heights[k]`, in the output's unit and sign.
    """

    interval: float
    base: float
    index_every: int
    explicit_heights: tuple[float, ...]

    @classmethod
    def from_settings(cls, settings: ContourSettings) -> ContourLevels:
        """Return the levels of `settings`, which must have exactly one of `interval` and `levels`."""
        if (settings.interval is None) == (settings.levels is None):
            raise TerrafitError(
                "Give either --interval, the height between contours, or --levels, a list of heights."
            )
        if settings.levels:
            return cls(math.nan, 0.0, 0, settings.levels)
        assert settings.interval
        return cls(settings.interval, settings.base_contour, settings.index_every, ())

    @property
    def min_step(self) -> float:
        """The minimum height difference between levels, which is infinite if there is only one."""
        return (
            float(np.diff(self.explicit_heights).min(initial=math.inf))
            if self.explicit_heights
            else self.interval
        )

    @property
    def tags(self) -> dict[str, Any]:
        """The metadata that defines the levels."""
        if self.explicit_heights:
            return {"levels": list(self.explicit_heights)}
        return {"interval": self.interval, "base_contour": self.base, "index_every": self.index_every}

    def find_indices(self, low: float, high: float) -> np.ndarray:
        """Return indices that include all levels from height `low` to `high`.

        Raise `TerrafitError` if there are more than `MAX_LEVEL_COUNT`.
        """
        if self.explicit_heights:
            return np.arange(len(self.explicit_heights))
        if (level_count := (high - low) / self.interval) > MAX_LEVEL_COUNT:
            raise TerrafitError(
                f"An interval of {self.interval:g} gives {level_count:,.0f} levels between the heights "
                f"{low:.6g} and {high:.6g}, and the limit is {MAX_LEVEL_COUNT:,}. Give a larger --interval, "
                f"such as {round_resolution((high - low) / SUGGESTED_LEVEL_COUNT):g}."
            )
        first, last = ((height - self.base) / self.interval for height in (low, high))
        return np.arange(math.floor(first), math.ceil(last) + 1)

    def compute_heights(self, level_indices: np.ndarray) -> np.ndarray:
        """Return the heights (n,) of `level_indices` (n,)."""
        if self.explicit_heights:
            return np.array(self.explicit_heights).take(level_indices)
        # Rounding turns 3 * 0.1 into exactly 0.3, and adding zero turns -0.0 into 0.0.
        heights: np.ndarray = np.round(self.base + level_indices * self.interval, 9) + 0.0
        return heights

    def is_index(self, level_indices: np.ndarray) -> np.ndarray:
        """Return a mask (n,) of the `level_indices` that are index contours."""
        return (
            level_indices % self.index_every == 0 if self.index_every else np.zeros(len(level_indices), bool)
        )


@dataclass(frozen=True)
class Contourer:
    """Traces `levels` between nodes, which are the centres of the cells of `gridder`."""

    gridder: Gridder
    levels: ContourLevels
    outline: bytes | None  # The polygon that lines are clipped to, as WKB.
    tolerance: float = LEVEL_TOLERANCE  # A height within this distance of a level is on it.
    min_length: float | None = None  # In the store's map units. None leaves out the loops of noise instead.
    max_deviation: float = 0.0  # How far simplification may move a line, in the store's map units.

    @classmethod
    def plan(cls, gridder: Gridder, settings: Settings) -> Contourer:
        """Return the contourer for the levels, the outline and the generalization in `settings`."""
        levels = ContourLevels.from_settings(settings)
        _check_interval(gridder, levels)
        raster, clip = gridder.raster, gridder.layout.clip
        # The fit determines heights only to its own tolerance, so smaller ripples on a plateau mean nothing.
        fit_tolerance = abs(gridder.layout.view.z_scale) * gridder.model.frame.tolerance
        max_tolerance = CONTOUR_PARAMETERS.max_tolerance_fraction * levels.min_step
        tolerance = max(min(fit_tolerance, max_tolerance), LEVEL_TOLERANCE)
        contourer = cls(gridder, levels, None, tolerance, settings.min_length, settings.simplify or 0.0)
        if not (settings.bounds or settings.like or clip):
            return contourer
        # Lines are traced beyond the outline, so that they can be cut exactly at it, and neighbouring sheets
        # leave out the same ones.
        length_cells = math.ceil((settings.min_length or 0) / min(gridder.layout.cell_size))
        margin = 1 + contourer.halo + min(length_cells, BLOCK_SIDE)
        outline = shapely.box(*raster.bounds)
        if clip:
            # A buffer of 0 drops the degenerate edges that remain where a polygon only touches the bounds.
            outline = outline.intersection(shapely.from_wkb(clip)).buffer(0)
            clip = outline.buffer(2 * margin * max(raster.resolution, raster.cell_height), quad_segs=2).wkb
        padded_gridder = _replace_layout(
            gridder, raster=raster.crop(*raster.window.buffer(margin).ranges), clip=clip
        )
        return replace(contourer, gridder=padded_gridder, outline=outline.wkb)

    @property
    def halo(self) -> int:
        """The nodes around a block that decide which loops are noise, or 0 if no loop counts as noise."""
        has_rule = self.min_length is None and self.levels.min_step < math.inf
        return compute_noise_halo(CONTOUR_PARAMETERS.max_noise_size) if has_rule else 0

    @property
    def raster(self) -> Raster:
        """The grid whose cell centres are the nodes."""
        return self.gridder.raster

    @property
    def tags(self) -> dict[str, Any]:
        """The metadata that describes the levels, the grid and the height reference."""
        reference = self.gridder.reference
        return self.levels.tags | {
            "resolution": self.raster.resolution,
            "min_length": self.min_length,
            "simplify": self.max_deviation or None,
            "shoal_safe": int(self.gridder.shoal_safe),
            "z_unit": reference.z_unit,
            "positive": reference.positive or "up",
            "vertical_datum": reference.datum,
        }

    def trace_block(self, block: Window) -> tuple[ContourLines | None, Window | None]:
        """Return the lines in as many of the first rows of `block` as fit in memory, and any nodes left over.

        The lines are None if the block has no heights.
        """
        gridder, outer = self.gridder, block.buffer(self.halo).intersection(self.raster.window)
        up, heights = gridder.reference.up_sign, self._compute_upward_heights(*outer.ranges)
        if np.isnan(low := np.fmin.reduce(heights, None)):
            return None, None
        height_range = sorted([up * low, up * np.fmax.reduce(heights, None)])
        level_indices = self.levels.find_indices(*height_range)[::up]
        levels, min_step = up * self.levels.compute_heights(level_indices), self.levels.min_step
        # A sounding exactly on a level belongs on the shoal side of its contour.
        bands = move_off_levels(heights, levels, 1.0 if gridder.shoal_safe else -1.0, self.tolerance)
        window, origin = block.translate(-outer.column_start, -outer.row_start), outer[1::-1]
        vertex_counts = count_crossings(bands, window).cumsum()
        row_count = max(int(vertex_counts.searchsorted(MAX_STRIP_VERTICES, "right")), 2)
        strip = window._replace(row_stop=window.row_start + row_count)
        lines, starts = trace_lines(
            heights, bands, strip, levels, level_indices, min_step, origin, self.raster.columns
        )
        if self.halo:
            is_noise = flag_noise_loops(
                heights,
                starts,
                up * self.levels.compute_heights(lines.level_indices),
                CONTOUR_PARAMETERS.max_noise_size,
                CONTOUR_PARAMETERS.min_rise * min_step,
                CONTOUR_PARAMETERS.min_prominence * min_step,
                gridder.shoal_safe,
            )
            lines = lines.select(~is_noise)
        if self.max_deviation:
            # A loop that will be left out must not hold other lines back.
            lines = lines.select(~(lines.is_closed & self._classify_lines(lines)[0]))
            lines = simplify_lines(
                lines, self._cell_size, self.max_deviation, only_downhill=gridder.shoal_safe
            )
        remainder = block._replace(row_start=block.row_start + row_count - 1)
        return lines, remainder if len(remainder.rows) > 1 else None

    def finish_lines(self, lines: ContourLines) -> tuple[ContourLines, np.ndarray]:
        """Return the complete `lines` smoothed and without the short ones, and a mask of the depressions."""
        if not self.max_deviation:
            vertices, offsets = round_corners(
                lines.vertices,
                lines.offsets,
                lines.is_closed,
                CONTOUR_PARAMETERS.turn_per_vertex,
                CONTOUR_PARAMETERS.max_clearance_fraction,
                CONTOUR_PARAMETERS.min_segment_length,
                self.gridder.shoal_safe,
            )
            lines = lines._replace(vertices=vertices, offsets=offsets)
        is_short, is_depression = self._classify_lines(lines)
        return lines.select(~is_short), is_depression[~is_short]

    def _classify_lines(self, lines: ContourLines) -> tuple[np.ndarray, np.ndarray]:
        """Return masks of the `lines` that `min_length` leaves out, and of the depressions."""
        lengths, is_depression = measure_lines(lines.vertices, lines.offsets, self._cell_size)
        is_optional = is_depression | (not self.gridder.shoal_safe)
        return is_optional & (lengths < (self.min_length or 0)), is_depression

    @property
    def _cell_size(self) -> tuple[float, float]:
        width, height = self.gridder.layout.cell_size
        return float(width), float(height)

    def _compute_upward_heights(self, rows: range, columns: range) -> np.ndarray:
        """Return the heights at a block's nodes, with depths negated."""
        gridder, raster, up = self.gridder, self.raster, self.gridder.reference.up_sign
        heights: np.ndarray = up * gridder.compute_layers(["elevation"], rows, columns)[0]
        if not gridder.shoal_safe:
            return heights
        # A shoal-safe cell is as high as its own soundings, but a line is interpolated between cells, and
        # could pass on the shoal side of one. So all four nodes around each sounding are raised to it.
        staggered_raster = raster._replace(
            west=raster.west - raster.resolution / 2,
            north=raster.north + raster.cell_height / 2,
            rows=raster.rows + 1,
            columns=raster.columns + 1,
        )
        staggered_ranges = (range(nodes.start, nodes.stop + 1) for nodes in (rows, columns))
        staggered_gridder = _replace_layout(gridder, raster=staggered_raster)
        highest: np.ndarray = up * staggered_gridder.compute_layers(["highest"], *staggered_ranges)[0]
        highest = np.fmax(highest[1:], highest[:-1])
        highest = np.fmax(highest[:, 1:], highest[:, :-1])
        return np.where(highest > heights, highest, heights)


def _replace_layout(gridder: Gridder, **changes: Any) -> Gridder:
    return replace(gridder, layout=replace(gridder.layout, **changes))


def _check_interval(gridder: Gridder, levels: ContourLevels) -> None:
    """Reject `levels` that are too many for a sample of the points. Each block is checked again later."""
    model = gridder.model
    sample = read_pooled_sample(model.points.files, model.manifest.surveys, SAMPLE_SIZE)
    sample = gridder.raster.bounds.select(gridder.layout.view.from_store(sample))
    # A difference of two surfaces does not span the heights of their points.
    if len(sample) and not gridder.is_difference:
        levels.find_indices(
            *np.quantile(sample[:, Z], [TRIMMED_FRACTION, 1 - TRIMMED_FRACTION], method="nearest")
        )
