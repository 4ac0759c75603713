"""Select the scattered centres of a fit: read them from a file, or place them among the points."""

import math
from pathlib import Path

import numpy as np

from pipeline.errors import TerrafitError
from pipeline.formats.inputs import open_file
from pipeline.formats.source import read_coordinates
from pipeline.runtime.budget import estimate_local_memory, get_memory_budget
from pipeline.runtime.engine import Engine
from pipeline.settings import Settings
from pipeline.settings.fit import MIN_CENTRES, check_centre_count, estimate_matrix_gigabytes
from pipeline.spatial.boxes import UNBOUNDED_BOX, Box
from pipeline.spatial.columns import XY, XYZ
from pipeline.spatial.sampling import ThinnedPoints, thin_points
from pipeline.store.fit_record import FitParameters
from pipeline.store.points import Part, PointSet
from pipeline.store.survey import Survey
lazy from pipeline.surface.scattered.placement import place_centres

# These three values are heuristics. Placement uses a sample of about this many points per centre.
SAMPLES_PER_CENTRE = 24
# Without --centres, a fit has this many centres, or fewer if each would have under this many points.
DEFAULT_CENTRE_COUNT, DEFAULT_POINTS_PER_CENTRE = 2000, 16


def validate_scattered_settings(settings: Settings) -> None:
    """Raise TerrafitError if `settings` do not suit scattered centres.

    Some settings apply only to the lattice, and the centres must fit within the memory limit.
    """
    for name in ("spacing", "tension"):
        if getattr(settings, name) is not None:
            raise TerrafitError(f"--{name} applies to the lattice only. Leave it out with --basis scattered.")
    requested = settings.centres
    centre_count = (
        len(read_centres(requested)) if isinstance(requested, Path) else requested or DEFAULT_CENTRE_COUNT
    )
    required_gigabytes = estimate_matrix_gigabytes(centre_count) + estimate_local_memory(settings, 1) / 1e9
    available_bytes = get_memory_budget(settings)
    if not settings.has_remote_workers and required_gigabytes > available_bytes / 1e9:
        raise TerrafitError(
            f"{centre_count:,} centres need {required_gigabytes:.1f} GB of memory, and there are "
            f"{available_bytes / 1e9:.1f} GB. Give fewer --centres, or use --basis lattice."
        )


def read_centres(path: Path) -> np.ndarray:
    """Return the distinct (x, y) in the file at `path`, sorted, with shape (n, 2)."""
    centres = np.empty((0, 2))
    for rows in read_coordinates(open_file(path, Settings.load(), needs_heights=False).chunks):
        xy = rows[:, XY]
        if not np.isfinite(xy).all():
            raise TerrafitError(f"A centre in {path} has an x or y that is not finite. Remove its row.")
        centres = np.unique(np.concatenate([centres, xy]), axis=0)
        if len(centres) >= MIN_CENTRES:
            _check_count(path, centres)  # Fail early if the file is a whole survey.
    _check_count(path, centres)
    return centres


def _check_count(path: Path, centres: np.ndarray) -> None:
    try:
        check_centre_count(len(centres))
    except ValueError as error:
        raise TerrafitError(f"Cannot use the centres in {path}: {error}.") from None


def select_centres(
    engine: Engine,
    points: PointSet,
    surveys: list[Survey],
    frame: FitParameters,
    centre_count: int | None,
    placement: str,
) -> np.ndarray:
    """Place `centre_count` centres, or the default number, among the `points` of `surveys`.

    `placement` is "rough" or "even". Return shape (n, 2), in map units from the origin of `frame`.
    """
    point_count, extent = (
        sum(survey.points for survey in surveys),
        Box.union(np.array([s.extent for s in surveys])),
    )
    centre_count = centre_count or max(
        min(DEFAULT_CENTRE_COUNT, point_count // DEFAULT_POINTS_PER_CENTRE), MIN_CENTRES
    )
    sample_size = SAMPLES_PER_CENTRE * centre_count
    cell_size, max_points = frame.point_spacing * math.sqrt(point_count / sample_size), 3 * sample_size
    partial_samples = engine.map(
        "sample", _sample_part, points.find_parts(UNBOUNDED_BOX), extent, cell_size, max_points
    )
    sample = thin_points(partial_samples, extent, max_points).points - (*frame.origin, 0)
    if len(sample) < centre_count:
        raise TerrafitError(
            f"The points lie at about {len(sample):,} distinct locations, too few for {centre_count:,} "
            "centres. Give fewer --centres."
        )
    return engine.map("place", place_centres, [sample], centre_count, placement == "rough")[0]


def _sample_part(part: Part, extent: Box, cell_size: float, max_points: int) -> ThinnedPoints:
    sample = ThinnedPoints(np.empty((0, 3)), cell_size)
    for batch in part.read(UNBOUNDED_BOX):
        sample = thin_points([sample, ThinnedPoints(batch[:, XYZ], cell_size)], extent, max_points)
    return sample
