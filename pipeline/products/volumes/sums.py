"""The cut, fill and net volume of each polygon: summing a comparison, and tabulating the sums."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely

from pipeline.change.kernels.significance import SIGNIFICANCE_PARAMETERS
from pipeline.crs.projections import compute_ground_scale
from pipeline.crs.systems import get_horizontal_unit
from pipeline.formats.csv_output import write_csv
from pipeline.products.summary_text import format_table
from pipeline.products.uncertainty.error_model import Z95
from pipeline.products.volumes.bases import DesignCells, DesignTin, Site, extract_oriented_rings
from pipeline.products.volumes.comparison import ChangeCells, Comparison, find_window
from pipeline.products.volumes.polygons import compute_coverage_fractions
from pipeline.products.volumes.sides import ComparisonSide
from pipeline.runtime.engine import Engine
from pipeline.spatial.boxes import Box
from pipeline.spatial.cell_counts import COUNT, CellCounts
from pipeline.spatial.columns import XY
from pipeline.spatial.raster import Raster, select_grid_xy
from pipeline.spatial.tiling import Window
from pipeline.store.manifest import Manifest
from pipeline.store.reference import find_z_unit

# A site's shape is reduced to this many squares, over whose pairs the variogram is integrated.
MAX_SHAPE_SQUARES = 256

Row = Mapping[str, Any]
VOLUME_UNITS = {"m": "cubic metres", "ft": "cubic feet", "us-ft": "cubic US survey feet"}
UNIT_SYMBOLS = {"cubic metres": "m", "cubic feet": "ft", "cubic US survey feet": "ftUS"}
# Each printed column's heading, which takes the unit's symbol, and the format of its numbers.
COLUMNS = {
    "cut": ("Cut {}³", ",.1f"),
    "fill": ("Fill {}³", ",.1f"),
    "net": ("Net {}³", "+,.1f"),
    "net_95": ("±95% {}³", ",.1f"),
    "area": ("Area {}²", ",.1f"),
    "measured": ("Measured", ".1%"),
}


def compute_bias_variance(manifest: Manifest, survey_areas: np.ndarray) -> float:
    """Return the variance that the stated accuracies in `manifest` add to a volume.

    `survey_areas` is the volume's gain per unit rise of each survey, by date. A stated accuracy may be a
    bias, so it does not average out over an area. An aligned survey instead has the bias of its reference
    survey, which cancels between the two, and the error of its shift.
    """
    areas = {
        survey.id: area for survey, area in zip(manifest.sort_surveys_by_date(), survey_areas, strict=True)
    }
    variance = 0.0
    # A survey is aligned onto one that arrived before it, so this order passes each area down its chain.
    for survey in reversed(manifest.surveys):
        shift = survey.provenance and survey.provenance.shift
        if shift and shift.onto in areas:
            areas[shift.onto] += areas[survey.id]
            variance += (areas[survey.id] * shift.z_deviation) ** 2
        else:
            variance += (areas[survey.id] * (survey.accuracy or 0.0)) ** 2
    return float(variance)


class Volume(NamedTuple):
    """The volumes and area of one site, measured on the ground in the map's unit.

    Fill and a positive net are added material.
    """

    name: str
    cut: float
    fill: float
    net: float
    net_95: float  # The half-width of the 95% interval of `net`.
    area: float
    measured: float  # The fraction of the area that the volumes cover.


class _BlockSums(NamedTuple):
    """The sums of one site in one block, which are additive over blocks."""

    cut: float
    fill: float
    net: float
    variance: float
    area: float  # The measured ground area.
    cells: float  # The number of measured cells.
    survey_areas: np.ndarray  # The gain in `net` if each survey's heights rise by one map unit.
    shape: CellCounts | None  # The measured area in each of a few squares, which merge instead of adding.


def compute_site_volumes(engine: Engine, comparison: Comparison, sites: Sequence[Site]) -> list[Volume]:
    """Return the volumes of `comparison` in each of `sites`, computing each touched block once."""
    if isinstance(comparison.base, DesignTin):
        comparison = replace(comparison, base=DesignCells(comparison.base, comparison.raster.resolution))
    by_block = defaultdict(list)
    for index, site in enumerate(sites):
        for block in _find_blocks(comparison, site.polygon):
            by_block[block].append(index)
    tasks = [(block, [sites[index] for index in indices]) for block, indices in by_block.items()]
    site_sums: list[list[_BlockSums]] = [[] for _ in sites]
    for indices, sums in zip(
        by_block.values(), engine.map("volume", _sum_block, tasks, comparison), strict=True
    ):
        for index, block_sums in zip(indices, sums, strict=True):
            site_sums[index].append(block_sums)
    return [_combine_blocks(comparison, site, sums) for site, sums in zip(sites, site_sums, strict=True)]


def create_unmeasured_volume(site: Site, crs: str | None) -> Volume:
    """Return a zero volume for `site`, with its ground area in `crs`."""
    return Volume(
        site.name, 0.0, 0.0, 0.0, 0.0, _compute_ground_area(site.polygon, crs) if site.polygon else 0.0, 0.0
    )


def _combine_blocks(comparison: Comparison, site: Site, blocks: list[_BlockSums]) -> Volume:
    if not any(sums.cells for sums in blocks):
        return create_unmeasured_volume(site, comparison.manifest.crs)
    total = _BlockSums._make([*map(sum, zip(*(sums[:-1] for sums in blocks), strict=True)), None])
    cell_size, errors = comparison.raster.resolution, comparison.shared_errors
    side, squares = CellCounts.merge([sums.shape for sums in blocks if sums.shape], MAX_SHAPE_SQUARES)
    constant, factor = errors.compute_variance_terms((squares[:, XY] // side + 0.5) * side, squares[:, COUNT])
    variance = (1 + factor) * total.variance + constant * (comparison.height_scale * total.area) ** 2
    bias_variance = (errors.bias * comparison.height_scale * total.area) ** 2
    cut, fill = max(total.cut, 0.0), max(total.fill, 0.0)
    # The site is the widest window of the test, in which the remaining cells may be significant together.
    remainder = total.net - fill + cut
    test_variance = variance - (1 - errors.nugget) * total.variance + bias_variance
    if remainder**2 > SIGNIFICANCE_PARAMETERS.clip_deviations**2 * test_variance:
        cut, fill = cut + max(-remainder, 0.0), fill + max(remainder, 0.0)
    if site.toe:
        # A survey's bias moves the toe with the pile, and cancels.
        variance += (site.toe.deviation * comparison.height_scale * total.area) ** 2
    else:
        stated_variance = compute_bias_variance(
            comparison.manifest, total.survey_areas * abs(comparison.height_scale)
        )
        variance += max(stated_variance, bias_variance)
    area, measured_fraction = total.area, 1.0
    if site.polygon:
        area = _compute_ground_area(site.polygon, comparison.manifest.crs)
        measured_fraction = float(f"{total.cells * cell_size**2 / site.polygon.area:.6g}")
    return Volume(site.name, cut + 0.0, fill, total.net, Z95 * math.sqrt(variance), area, measured_fraction)


def _compute_ground_area(polygon: Any, crs: str | None) -> float:
    return float(polygon.area * compute_ground_scale(crs, polygon.centroid.x, polygon.centroid.y).area)


def _find_blocks(comparison: Comparison, polygon: Any | None) -> list[Window]:
    raster, tiles = comparison.raster, comparison.tiles
    return [
        block
        for block in map(tiles.get_window, tiles.find_tiles(find_window(raster, polygon).pad(0, -1)))
        if polygon is None or polygon.intersects(shapely.box(*raster.crop(*block.ranges).bounds))
    ]


def _sum_block(task: tuple[Window, list[Site]], comparison: Comparison) -> list[_BlockSums]:
    block, sites = task
    windows = [find_window(comparison.raster, site.polygon).intersection(block) for site in sites]
    outer = Window(*map(int, Box.union(np.array(windows))))
    change, signs = (
        comparison.compute_change_and_signs(outer)
        if isinstance(comparison.base, ComparisonSide)
        else (comparison.compute_change(outer), None)
    )
    sums = []
    for site, window in zip(sites, windows, strict=True):
        slices, block_raster = window.get_slices(outer), comparison.raster.crop(*window.ranges)
        sums.append(
            _sum_site(
                comparison, site, block_raster, change.crop(slices), None if signs is None else signs[slices]
            )
        )
    return sums


def _sum_site(
    comparison: Comparison, site: Site, block_raster: Raster, change: ChangeCells, signs: np.ndarray | None
) -> _BlockSums:
    """Sum the `change` in the cells of `site` that lie in `block_raster`.

    If `signs` is None, every cell counts as cut or as fill.
    """
    fractions = _rasterize_coverage(block_raster, site.polygon)
    mask = (fractions > 0) & np.isfinite(change.difference)
    x, y = select_grid_xy(
        block_raster.compute_x(range(block_raster.columns)),
        block_raster.compute_y(range(block_raster.rows)),
        mask,
    )
    difference, fractions = change.difference[mask], fractions[mask]
    if isinstance(comparison.base, DesignCells):
        # The lesser fraction is exact for a polygon that follows the design's outline.
        fractions = np.minimum(fractions, comparison.base.measure_cells(x, y)[1])
    if site.toe:
        difference = difference - site.toe(x, y)
        fractions, difference = fractions * np.isfinite(difference), np.nan_to_num(difference)
    areas = fractions * block_raster.resolution**2 * compute_ground_scale(comparison.manifest.crs, x, y).area
    gains = difference * comparison.height_scale * areas
    gain_signs = np.sign(gains) if signs is None else signs[mask] * np.sign(comparison.height_scale)
    survey_count = len(comparison.manifest.surveys)
    later_areas, *base_areas = (np.bincount(surveys[mask], areas, survey_count) for surveys in change.surveys)
    shape = CellCounts(
        block_raster.resolution, np.column_stack([x, y, fractions * block_raster.resolution**2])
    )
    return _BlockSums(
        cut=-float(gains[gain_signs < 0].sum()),
        fill=float(gains[gain_signs > 0].sum()),
        net=float(gains.sum()),
        variance=float(change.variances[0, mask] @ (areas * comparison.height_scale) ** 2),
        area=float(areas.sum()),
        cells=float(fractions.sum()),
        survey_areas=later_areas - sum(base_areas),
        shape=CellCounts.merge([shape], MAX_SHAPE_SQUARES) if fractions.any() else None,
    )


def _rasterize_coverage(raster: Raster, polygon: Any | None) -> np.ndarray:
    if polygon is None:
        return np.ones(raster.shape)
    rings = extract_oriented_rings(polygon.intersection(shapely.box(*raster.bounds)))
    corners = [(ring - (raster.west, raster.north)) * (1, -1) / raster.resolution for ring in rings]
    edges = np.concatenate([np.empty((0, 4)), *(np.hstack([ring[:-1], ring[1:]]) for ring in corners)])
    return compute_coverage_fractions(edges, raster.shape)


def get_volume_unit(crs: str | None) -> str:
    """Return the name of the cube of the horizontal unit of `crs`."""
    metres = get_horizontal_unit(crs)
    return VOLUME_UNITS.get((metres and find_z_unit(metres)) or "", "cubic map units")


def build_volume_rows(volumes: Sequence[Volume], crs: str | None) -> list[dict[str, Any]]:
    """Return a dictionary for each of `volumes`, with the volume unit of `crs`."""
    return [volume._asdict() | {"unit": get_volume_unit(crs)} for volume in volumes]


def build_volume_tags(volumes: Sequence[Volume], crs: str | None) -> dict[str, Any]:
    """Return the totals of the disjoint `volumes`, in the unit of `crs`, for a change map's metadata."""
    return {
        **{name: sum(getattr(row, name) for row in volumes) for name in ("cut", "fill", "net")},
        "net_95": math.hypot(*(row.net_95 for row in volumes)),
        "compared_area": sum(row.area * row.measured for row in volumes),
        "volume_unit": get_volume_unit(crs),
    }


def write_table(path: Path, rows: Sequence[Row]) -> None:
    """Write `rows` to the CSV file `path`."""
    write_csv(path, list(rows[0]), [[[row[key] for row in rows] for key in rows[0]]])


def format_volume_table(rows: Sequence[Row], base: str) -> str:
    """Format `rows`, measured from `base`, as text.

    The total has no interval, since the polygons' errors may be correlated.
    """
    symbol = UNIT_SYMBOLS.get(rows[0]["unit"], "units")
    lines = [["Name", *(heading.format(symbol) for heading, _ in COLUMNS.values())]]
    total = {"name": "Total"} | {key: sum(row[key] for row in rows) for key in ("cut", "fill", "net", "area")}
    for row in [*rows, total] if len(rows) > 1 else rows:
        lines.append(
            [
                row["name"],
                *(
                    format(row[key], format_spec) if key in row else ""
                    for key, (_, format_spec) in COLUMNS.items()
                ),
            ]
        )
    return f"{format_table(lines)}\nFill is material above the base ({base}), and cut is space below it."
