"""The report's maps, with their captions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from matplotlib import colormaps
lazy from scipy.ndimage import distance_transform_edt, uniform_filter

from pipeline.products.rasters.gridder import Gridder
from pipeline.products.report.figures import (
    NODATA_COLOUR,
    MapFigure,
    Marker,
    build_log_norm,
    build_symmetric_norm,
)
from pipeline.products.report.markup import CaptionedImage
from pipeline.products.report.overview import WATER_COLOUR, Grids, is_seabed, render_relief
from pipeline.products.summary_text import Summary, get_height_unit, get_length_unit

# The density and residual maps average over square windows of about this many points, to suppress noise.
POINTS_PER_WINDOW = 16
# A cell more than this many point spacings from every point is shown as a gap. Uniformly random points leave
# almost no such cells.
GAP_SPACINGS = 3
GAP_COLOUR = "#e8833a"


@dataclass(frozen=True)
class ReportMaps:
    """Draws the report's maps from `grids`, on the raster of `gridder`, and the store's `summary`."""

    gridder: Gridder
    grids: Grids
    summary: Summary

    @property
    def quantity(self) -> str:
        """The name of the z values: "Depth" or "Elevation"."""
        return "Depth" if self.gridder.reference.up_sign < 0 else "Elevation"

    @property
    def unit(self) -> str:
        """The display name of the z unit."""
        return get_height_unit(self.summary)

    @cached_property
    def has_height(self) -> np.ndarray:
        """The mask, of shape (rows, columns), of the cells that have a height."""
        return np.isfinite(self.grids["elevation"])

    @property
    def area(self) -> float:
        """The area of the cells that have a height, in square map units."""
        return float(self.has_height.sum()) * self.gridder.raster.resolution**2

    def draw_relief(self, markers: Sequence[Marker]) -> CaptionedImage:
        """Return the shaded relief map, with `markers` drawn on it."""
        gridder, water = self.gridder, self.grids["water"] & self.has_height
        rise = gridder.height_scale / gridder.raster.resolution
        relief = render_relief(self.grids["elevation"], rise, is_seabed=is_seabed(gridder.model), water=water)
        figure = self._create_figure(is_main=True)
        figure.draw_image(relief.colours)
        figure.add_colour_bar(relief.mappable, f"{self.quantity} ({self.unit})", is_downward=rise < 0)
        figure.draw_markers(markers)
        if water.any():
            figure.add_legend_entry(WATER_COLOUR, "Flattened water")
        exaggeration_text = f", with slopes exaggerated {relief.exaggeration} times" * (
            relief.exaggeration > 1
        )
        nodata_text = " Grey areas have no height." * self._has_empty_areas
        return CaptionedImage(
            "Relief", f"Lit from the north-west{exaggeration_text}.{nodata_text}", figure.render_png()
        )

    def draw_coverage_maps(self) -> Iterator[CaptionedImage]:
        """Yield the point density map, and the uncertainty map if the surface has uncertainty."""
        yield self._draw_density()
        if (deviations := self.grids.get("uncertainty")) is not None and np.isfinite(deviations).any():
            figure = self._create_figure()
            figure.draw_values(
                deviations, "magma_r", build_log_norm(deviations), f"Standard deviation ({self.unit})"
            )
            caption = (
                f"How far a new measurement is likely to lie from the surface, typically "
                f"{np.nanmedian(deviations):.3f} {self.unit}. About 95% should lie within twice this."
            )
            yield CaptionedImage("Uncertainty", caption, figure.render_png())

    def draw_fit_maps(self) -> Iterator[CaptionedImage]:
        """Yield the residual map, and the zone map if the fit has zones."""
        residuals, figure = self.grids["residual"], self._create_figure()
        weights = np.isfinite(residuals) * self.grids["count"]
        means = self._compute_local_ratio(np.nan_to_num(residuals) * weights, weights)
        # The minimum limit keeps pure noise pale.
        norm = build_symmetric_norm(means, min_limit=self.gridder.model.fit.residual)
        figure.draw_values(means, "RdBu_r", norm, f"Surface minus points ({self.unit})")
        caption = "The mean misfit of the fitted points. A pattern shows detail that was smoothed away."
        yield CaptionedImage("Residuals", caption, figure.render_png())
        if self.summary["zones"]:
            figure, zones = self._create_figure(), self.gridder.model.fit.zones
            zone_indices = [zone_index for zone_index, zone in enumerate(zones) if zone.level is not None]
            for position, zone_index in enumerate(zone_indices):
                colour = colormaps["Set2"](position % 8)
                figure.draw_mask(
                    self.has_height & (self.grids["zone"] == zone_index), colour, f"Zone {position + 1}"
                )
            yield CaptionedImage(
                "Zones",
                "Each zone was fitted with the settings that suit its own points.",
                figure.render_png(),
            )

    def draw_change(self, changes: np.ndarray, caption: str) -> CaptionedImage:
        """Return a map of `changes`, of shape (rows, columns), whose caption starts with `caption`.

        `changes` is in the store's sign convention. The map always shows upward change as positive.
        """
        figure, upward_changes = self._create_figure(is_main=True), self.gridder.reference.up_sign * changes
        label = f"Cut (−) and fill (+) ({self.unit})"
        figure.draw_values(upward_changes, "RdBu", build_symmetric_norm(upward_changes, 0.999), label)
        return CaptionedImage("Change", f"{caption} Red is cut, and blue is fill.", figure.render_png())

    def _draw_density(self) -> CaptionedImage:
        counts, cell_size, unit = (
            self.grids["count"],
            self.gridder.raster.resolution,
            get_length_unit(self.summary),
        )
        gap_distances = np.maximum(GAP_SPACINGS * self._point_spacings, 1.5 * cell_size)
        land = self.has_height & ~self.grids["water"]
        gaps = land & (distance_transform_edt(counts == 0) * cell_size > gap_distances[self.grids["zone"]])
        density = self._compute_local_ratio(counts, self.has_height * 1.0) / cell_size**2
        density[~land | gaps] = np.nan
        figure, norm = self._create_figure(), build_log_norm(density)
        figure.draw_values(density.clip(norm.vmin), "viridis", norm, f"Points per {format_area_unit(unit)}")
        figure.draw_mask(gaps, GAP_COLOUR, "Gap, interpolated")
        figure.draw_mask(self.has_height & ~land, WATER_COLOUR, "Water")
        if self._has_empty_areas:
            figure.add_legend_entry(NODATA_COLOUR, "No height")
        mean_density = float(f"{counts.sum() / max(self.area, cell_size**2):.3g}")
        distance_text = (
            f"{float(f'{gap_distances[0]:.2g}'):,g} {unit}"
            if len(gap_distances) == 1
            else "three local spacings"
        )
        caption = (
            f"There are {mean_density:,g} points per {format_area_unit(unit)} "
            f"on average. Gaps, which are over {distance_text} from any point, make up "
            f"{gaps.sum() / max(self.has_height.sum(), 1):.1%} of the surface."
        )
        return CaptionedImage("Density and gaps", caption, figure.render_png())

    @property
    def _has_empty_areas(self) -> bool:
        """Whether more cells are empty than an irregular boundary would explain."""
        return bool(self.has_height.mean() < 0.98)

    @cached_property
    def _point_spacings(self) -> np.ndarray:
        return np.array([zone.frame.point_spacing for zone in self.gridder.model.zones])

    def _compute_local_ratio(self, sums: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return `sums` / `weights`, each averaged over a window sized for the zone's point spacing."""
        ratios = np.full(sums.shape, np.nan)
        for zone_index, spacing in enumerate(self._point_spacings):
            window_size = int(POINTS_PER_WINDOW**0.5 * spacing / self.gridder.raster.resolution) | 1
            numerator, denominator = (
                uniform_filter(values, window_size, float, "constant") for values in (sums, weights)
            )
            # The filter's running sum leaves rounding error where the result should be 0.
            mask = self.has_height & (self.grids["zone"] == zone_index) & (denominator > 0.5 / window_size**2)
            ratios[mask] = numerator[mask].round(9) / denominator[mask]
        return ratios

    def _create_figure(self, *, is_main: bool = False) -> MapFigure:
        return MapFigure(self.gridder.raster.bounds, get_length_unit(self.summary), is_main=is_main)


def format_area_unit(unit: str) -> str:
    """Return the name of the square of the length unit `unit`, such as "m²"."""
    return f"{unit}²" if unit in ("m", "ft", "us-ft") else f"square {unit.removesuffix('s')}"
