"""Selection of a fit's parameters from the data."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pipeline.errors import TerrafitError
from pipeline.ingest.statistics import CloudStatistics
from pipeline.runtime.engine import Engine
from pipeline.settings import FitSettings, Settings
from pipeline.spatial.boxes import Box
from pipeline.spatial.columns import XY, XYZ, Z
from pipeline.spatial.planes import fit_trend_plane
from pipeline.spatial.raster import round_resolution
from pipeline.spatial.sampling import hash_positions
from pipeline.store.fit_record import FitParameters
from pipeline.store.points import PointSet
from pipeline.surface.lattice.kernels import tuning
from pipeline.surface.outliers.noise import LIGHT_SMOOTHING, POWER

HALO = 32  # The minimum number of nodes that a tile solves beyond its core.
# Two centres per cell with almost no smoothing reproduce a raster's heights.
RASTER_SPACING, RASTER_SMOOTHING = 0.5, 1e-4


class FitSelectionParameters(NamedTuple):
    """The thresholds of the selection of a fit's parameters."""

    # Between survey lines the halo is this many gap radii, up to a quarter of the tile, so that a tile
    # includes the lines on both sides of every gap in its core.
    halo_gap_radii: float = 2.5
    # The settings are tuned on a few windows, which together cost about a third of a tile. Their side is in
    # units of the cell size or the point spacing, whichever is larger.
    window_side: int = 38
    min_window_side: int = 24
    max_window_points: int = 10_000
    # The fraction of the error that twice as many centres must remove. They cost little in a job of under
    # `max_small_cells` cells.
    min_refinement_gain: float = 0.025
    min_small_refinement_gain: float = 0.005
    max_small_cells: int = 200_000
    # Lattices with more centres per point spacing only cost time.
    max_refinement: int = 20
    # The variogram's cells are as wide as the gaps' radius, within these limits in point spacings. The sample
    # misses a few wide gaps, and the upper limit bounds what is read.
    gap_cell_range: tuple[float, float] = (16.0, 64.0)
    # Points along a contour show no noise, so they are assigned this fraction of the relief.
    contour_noise: float = 3e-4
    # Lines whose gaps have a radius under this many spacings start on a finer lattice, of under 30 centres
    # per point.
    max_close_line_gap: float = 12.0
    # Points with under `low_noise_ratio` of the typical noise, or over its inverse, are tuned separately if
    # they are `min_subset_fraction` of all points. Rough spots in LiDAR of open ground are usually fewer.
    low_noise_ratio: float = 0.3
    min_subset_fraction: float = 0.08


FIT_SELECTION_PARAMETERS = FitSelectionParameters()


class _TuningResult(NamedTuple):
    near: tuning.Hyperparameters  # The values tuned at the points, as opposed to in the gaps.
    gap_tension: float = tuning.Hyperparameters().tension
    noise_powers: tuple[float, float] = (POWER, POWER)


def tune_fit_parameters(
    engine: Engine, points: PointSet, cloud: CloudStatistics, settings: Settings
) -> FitParameters:
    """Return the fit parameters, taken from `settings` where set and otherwise tuned.

    Tuning uses windows of `points`, whose statistics are `cloud`.
    """
    if settings.spacing and settings.spacing < cloud.spacing / FIT_SELECTION_PARAMETERS.max_refinement:
        raise TerrafitError(
            f"A lattice spacing of {settings.spacing:g} is over {FIT_SELECTION_PARAMETERS.max_refinement} "
            f"times finer than the points, {cloud.spacing:g} apart. Give a larger --spacing; --resolution "
            "may still be finer."
        )
    resolution = settings.resolution or round_resolution(cloud.spacing)
    # Lines are gridded by the step along them, which is finer than their spacing here.
    cell_size = settings.resolution or (0 if cloud.on_lines else resolution)
    unit = max(cell_size, cloud.spacing, (settings.spacing or 0) / 2)
    # The lower bound is for exact planes, whose only noise is rounding error.
    noise = max(cloud.noise, 1e-7 * float(np.quantile(np.abs(cloud.sample[:, Z]), 0.9)), 1e-12)
    start = tuning.Hyperparameters()
    if cloud.on_lines:
        noise = max(
            noise,
            FIT_SELECTION_PARAMETERS.contour_noise
            * float(np.ptp(np.quantile(cloud.sample[:, Z], (0.25, 0.75)))),
        )
        is_fine = cloud.gap < FIT_SELECTION_PARAMETERS.max_close_line_gap * unit and unit == cloud.spacing
        start = tuning.Hyperparameters(
            0.5 if is_fine else 1.0,
            tuning.TUNING_PARAMETERS.line_smoothing,
            tuning.TUNING_PARAMETERS.line_tension,
        )
    tuned = _TuningResult(start._replace(spacing=settings.spacing / unit) if settings.spacing else start)
    if None in (settings.spacing, settings.smoothing, settings.tension):
        tuned = _tune_hyperparameters(
            engine, points, cloud, unit, tuned.near, noise, is_spacing_fixed=bool(settings.spacing)
        )
    hyperparameters = tuned.near._replace(
        tension=max(tuned.near.tension, tuned.gap_tension, tuning.TUNING_PARAMETERS.min_tension)
    )
    (smoothing, tension), spacing = (
        hyperparameters.to_penalty(),
        settings.spacing or hyperparameters.spacing * unit,
    )
    halo = min(
        8 * math.ceil(FIT_SELECTION_PARAMETERS.halo_gap_radii * cloud.gap / spacing / 8),
        settings.tile_size // 4,
    )
    halo = max(halo, HALO) if cloud.on_lines else HALO
    origin = _compute_origin(Box.from_points(cloud.sample), settings.tile_size * spacing, halo * spacing)
    return FitParameters(
        origin=origin,
        plane=fit_trend_plane(cloud.sample - (*origin, 0)),
        spacing=spacing,
        smoothing=settings.smoothing or smoothing,
        step_smoothing=settings.smoothing
        or min(smoothing, tuning.Hyperparameters(hyperparameters.spacing).to_penalty().smoothing),
        tension=tension if settings.tension is None else settings.tension,
        gap_tension=tuned.gap_tension * hyperparameters.spacing**2 if settings.tension is None else None,
        noise=noise,
        noise_powers=tuned.noise_powers,
        tolerance=settings.tolerance * noise,
        tile_size=settings.tile_size,
        halo=halo,
        point_spacing=cloud.spacing,
        resolution=resolution,
        requested=settings.dump_group(FitSettings),
    )


def _compute_origin(extent: Box, tile_side: float, halo: float) -> tuple[float, float]:
    """Return the centre of tile (0, 0) that minimises the number of tiles that intersect `extent`."""
    x, y = (
        (
            low
            + high
            + tile_side * (high - low > tile_side and math.ceil((high - low + 2 * halo) / tile_side) % 2 == 0)
        )
        / 2
        for low, high in (extent[::2], extent[1::2])
    )
    return x, y


def _tune_hyperparameters(
    engine: Engine,
    points: PointSet,
    cloud: CloudStatistics,
    unit: float,
    start: tuning.Hyperparameters,
    noise: float,
    *,
    is_spacing_fixed: bool,
) -> _TuningResult:
    noise_ratios = np.maximum(cloud.deviations, 1e-3 * noise) / max(cloud.noise, 1e-3 * noise)
    typical_sample = cloud.sample[
        (noise_ratios >= FIT_SELECTION_PARAMETERS.low_noise_ratio)
        & (noise_ratios <= 1 / FIT_SELECTION_PARAMETERS.low_noise_ratio)
    ]
    if (
        mosaic := engine.map("sample", _read_mosaic, [typical_sample], points, cloud, unit, noise)[0]
    ) is None:
        return _TuningResult(start)
    is_small = cloud.points * (cloud.spacing / unit) ** 2 < FIT_SELECTION_PARAMETERS.max_small_cells
    min_refinement_gain = (
        FIT_SELECTION_PARAMETERS.min_small_refinement_gain
        if is_small
        else FIT_SELECTION_PARAMETERS.min_refinement_gain
    )
    # A small job excludes spacings wider than its cells, which would blur detail that the windows missed.
    spacings = (
        [start.spacing]
        if is_spacing_fixed
        else [spacing for spacing in tuning.TUNING_PARAMETERS.spacings if spacing <= 1 or not is_small]
    )
    tune_near = tuning.tune_on_lines if cloud.on_lines else tuning.tune_on_points
    searches: list[partial[Any]] = [
        partial(tune_near, mosaic, start, noise, spacings, min_refinement_gain),
        partial(_estimate_gap_tension, points, cloud, unit, noise),
    ]
    choice, gap_tension = engine.gather("tune", [engine.submit("tune", search) for search in searches], 2)
    # Gridded heights that gain nothing from smoothing are already a terrain model, and are reproduced
    # unchanged.
    if (
        cloud.on_grid
        and unit < 1.01 * cloud.spacing
        and choice.smoothing <= start.smoothing
        and not is_spacing_fixed
    ):
        return _TuningResult(tuning.Hyperparameters(RASTER_SPACING, RASTER_SMOOTHING), gap_tension)
    # Points with far less or far more noise get a separately tuned smoothing. Light smoothing cannot be
    # reduced.
    powers = [POWER, POWER]
    for index, is_in_subset in enumerate(
        (
            (noise_ratios < FIT_SELECTION_PARAMETERS.low_noise_ratio) & (choice.smoothing > LIGHT_SMOOTHING),
            noise_ratios > 1 / FIT_SELECTION_PARAMETERS.low_noise_ratio,
        )
    ):
        if is_in_subset.mean() >= FIT_SELECTION_PARAMETERS.min_subset_fraction:
            ratio = float(np.quantile(noise_ratios[is_in_subset], 0.75))
            (mosaic,) = engine.map(
                "sample", _read_mosaic, [cloud.sample[is_in_subset]], points, cloud, unit, ratio * noise
            )
            if mosaic:
                (subset_choice,) = engine.map(
                    "tune", tune_near, [mosaic], start, ratio * noise, spacings, min_refinement_gain
                )
                powers[index] = max(
                    0.0, math.log(subset_choice.smoothing / choice.smoothing) / math.log(ratio**2)
                )
                choice = choice._replace(spacing=min(choice.spacing, subset_choice.spacing))
    return _TuningResult(choice, gap_tension, (powers[0], powers[1]))


def _read_mosaic(
    sample: np.ndarray, points: PointSet, cloud: CloudStatistics, unit: float, noise: float
) -> tuning.Mosaic | None:
    max_side = math.sqrt(FIT_SELECTION_PARAMETERS.max_window_points) * cloud.spacing
    side = max(
        min(FIT_SELECTION_PARAMETERS.window_side * unit, max_side),
        FIT_SELECTION_PARAMETERS.min_window_side * unit,
    )
    fraction = min(1.0, (max_side / side) ** 2)
    mosaic = tuning.Mosaic.from_windows(
        [_read_window(box, points, unit, fraction) for box in _select_windows(sample, side, unit)],
        side / unit,
    )
    return mosaic and mosaic.remove_outliers(cloud.spacing / unit, noise)


def _estimate_gap_tension(points: PointSet, cloud: CloudStatistics, unit: float, noise: float) -> float:
    """Return the tension, for a lattice of spacing `unit`, from the variogram at the width of the gaps."""
    cell_size = max(
        cloud.spacing * float(np.clip(cloud.gap / cloud.spacing, *FIT_SELECTION_PARAMETERS.gap_cell_range)),
        tuning.TUNING_PARAMETERS.variogram_cell_ratio * unit,
    )
    side = tuning.TUNING_PARAMETERS.variogram_cells * cell_size
    fraction = min(1.0, FIT_SELECTION_PARAMETERS.max_window_points * (cloud.spacing / side) ** 2)
    windows = [_read_window(box, points, unit, fraction) for box in _select_windows(cloud.sample, side, unit)]
    default = (
        tuning.TUNING_PARAMETERS.line_gap_tension if cloud.on_lines else tuning.Hyperparameters().tension
    )
    return tuning.estimate_gap_tension(windows, cell_size / unit, noise, default)


def _select_windows(sample: np.ndarray, side: float, unit: float) -> list[Box]:
    """Return windows around the first few points of `sample` that leave little overlap."""
    centres = np.empty((0, 2))
    for xy in sample[:, XY]:
        if (
            len(centres) < tuning.TUNING_PARAMETERS.max_windows
            and (np.abs(xy - centres).max(axis=1) > 0.7 * side).all()
        ):
            centres = np.vstack([centres, xy])
    # An irrational shift keeps gridded points off the window's edges, where rounding error would select them.
    return [Box(x, y, x, y).buffer(side / 2 + unit * math.pi / 1000) for x, y in centres]


def _read_window(box: Box, points: PointSet, unit: float, fraction: float) -> np.ndarray:
    """Return `fraction` of the `points` in `box`, as rows of (x, y, z, hash) for `tuning.Mosaic`."""
    sampled = np.concatenate(
        [batch[hash_positions(batch, box) < fraction, XYZ] for batch in points.read(box)]
    )
    return np.column_stack(
        [(sampled[:, XY] - box[:2]) / unit, sampled[:, Z], hash_positions(sampled, box) / fraction]
    )
