"""The basis for --basis scattered: its record, its term, and its fit, which solves a sum of dense blocks."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, override

import numpy as np
from threadpoolctl import threadpool_limits

from conditioning.errors import RankDeficientError
from pipeline.change.active_points import ActivePoints
from pipeline.errors import TerrafitError
from pipeline.runtime.batches import MAX_POINTS_IN_MEMORY
from pipeline.runtime.engine import Engine
from pipeline.settings import Settings
from pipeline.settings.fit import KernelName
from pipeline.spatial.boxes import Box
from pipeline.spatial.buckets import partition_plane
from pipeline.spatial.columns import XY, Z
from pipeline.spatial.sampling import compute_content_digest
from pipeline.store.arrays import read_array, write_array
from pipeline.store.files import Files
from pipeline.store.fit_record import Condition, FitParameters, FitRecord
from pipeline.store.history import encode_checked_json, read_checked_json
from pipeline.store.keys import SOLVER_VERSION, compute_key
from pipeline.store.lattice_units import box_to_lattice_units
from pipeline.store.manifest import Manifest
from pipeline.store.points import PointSet
from pipeline.store.record import Record
from pipeline.store.survey import Survey
from pipeline.surface.interface import Basis, Term
from pipeline.surface.scattered import equations
from pipeline.surface.scattered.centres import read_centres, select_centres, validate_scattered_settings
from pipeline.surface.scattered.equations import (
    COEFFICIENT,
    PROFILES,
    DenseSolution,
    RadialFunctions,
    SparseBlock,
    evaluate_surface,
)
from pipeline.surface.scattered.placement import compute_radii
from terrafit_support.resources import count_cores

# The default weight of the penalty on the centres' coefficients. A heuristic.
DEFAULT_SMOOTHING = 1e-4
# A partition is split until it has at most about this many centres, and MAX_POINTS_IN_MEMORY points. This
# heuristic bounds the memory and time of one assembly task.
CENTRES_PER_BLOCK = 500


class ScatteredFit(Record):
    """The settings and polynomial of a stored fit. Coordinates are in map units from the frame's origin."""

    key: str  # The name of its directory under tiles/.
    kernel: KernelName
    placement: str  # "rough", "even" or "file".
    polynomial: int
    smoothing: float
    unit: float  # The length that the polynomial's variables are divided by.
    trend: list[float]  # The coefficients of 1, x, y, x², xy, y², ...

    @classmethod
    def from_fit(cls, fit: FitRecord) -> ScatteredFit:
        """Parse the `choices` and `state` of `fit`."""
        return cls.model_validate(fit.choices | fit.state)

    def to_fit_fields(self) -> dict[str, Any]:
        """Return a `FitRecord`'s `choices`, which users are shown, and its `state`, which is the rest."""
        choice_fields = {"kernel", "placement", "polynomial", "smoothing"}
        return {
            "choices": self.model_dump(include=choice_fields),
            "state": self.model_dump(exclude=choice_fields),
        }

    @property
    def array_path(self) -> str:
        """The store path of the array of (x, y, radius, coefficient), with one row per centre."""
        return f"tiles/{self.key}/centres"


@dataclass(frozen=True)
class ScatteredCentres(Term):
    """The term that evaluates the stored `fit` in `files`."""

    files: Files
    fit: ScatteredFit

    @override
    def evaluate(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        fit, table = self.fit, _read_centres(self.files.root, self.fit.array_path)
        functions = RadialFunctions(
            table[:, :COEFFICIENT].copy(), PROFILES[fit.kernel], fit.polynomial, fit.unit
        )
        return evaluate_surface(functions, np.concatenate([table[:, COEFFICIENT], fit.trend]), x, y)


class ScatteredBasis(Basis):
    """Radial basis functions on scattered centres, plus a polynomial."""

    description = "scattered centres"

    @override
    def validate_settings(self, settings: Settings) -> None:
        validate_scattered_settings(settings)

    @override
    def fit(
        self, engine: Engine, files: Files, manifest: Manifest, region: Box | None, output_files: Files
    ) -> FitRecord:
        return fit_scattered(engine, files, manifest, output_files)

    @override
    def load_terms(self, files: Files, manifest: Manifest) -> list[Term]:
        return [ScatteredCentres(files, ScatteredFit.from_fit(manifest.lattice[1]))]

    @override
    def list_referenced_paths(self, files: Files, fits: Iterable[FitRecord]) -> set[str]:
        return {f"tiles/{ScatteredFit.from_fit(fit).key}" for fit in fits}


@lru_cache(maxsize=8)
def _read_centres(root: Path, array_path: str) -> np.ndarray:
    return read_array(Files(root), array_path)


def fit_scattered(engine: Engine, files: Files, manifest: Manifest, output_files: Files) -> FitRecord:
    """Fit all surveys of `manifest`, whose points are in `files`, and return the record to commit.

    The result is written to `output_files`. An identical fit that is already there is reused.
    """
    frame, surveys = manifest.frame, manifest.surveys
    assert frame is not None
    requested, survey_ids = frame.requested, [survey.id for survey in surveys]
    file_centres = read_centres(Path(requested["centres"])) if isinstance(requested["centres"], str) else None
    members = [member[:3] for member in ActivePoints.from_manifest(files, manifest).members]
    digest = None if file_centres is None else compute_content_digest(file_centres)
    key = compute_key(SOLVER_VERSION, frame.model_dump(), survey_ids, members, digest)
    if output_files.exists(record_path := f"tiles/{key}/fit.json"):
        return FitRecord.model_validate(read_checked_json(output_files, record_path))

    kernel: KernelName = requested["kernel"] or "wendland"
    smoothing = requested["smoothing"] or DEFAULT_SMOOTHING
    placement = (requested["placement"] or "rough") if file_centres is None else "file"
    if file_centres is None:
        points = PointSet.from_fitted(files, surveys)
        centre_xy = select_centres(engine, points, surveys, frame, requested["centres"], placement)
    else:
        _check_overlap(file_centres, surveys, requested["centres"])
        centre_xy = file_centres - frame.origin
    basis = RadialFunctions(
        np.column_stack([centre_xy, compute_radii(centre_xy, PROFILES[kernel].support)]),
        PROFILES[kernel],
        degree=1 if requested["polynomial"] is None else requested["polynomial"],
        unit=Box.from_points(centre_xy).longer_side / 2,
    )
    solution = _assemble_and_solve(engine, files, manifest, frame, basis, smoothing)
    coefficients, trend = np.split(solution.coefficients, [len(centre_xy)])
    trend[0] += frame.plane[0]
    fit = FitRecord(
        basis="scattered",
        surveys=survey_ids,
        top_level=0,
        pages={},
        tiles=1,
        centres=len(centre_xy),
        iterations=0,
        residual=float(f"{solution.residual:.3g}"),
        condition=Condition.from_estimates(
            solution.condition.unscaled, solution.condition.symmetric, "the whole system"
        ),
        **ScatteredFit(
            key=key,
            kernel=kernel,
            placement=placement,
            polynomial=basis.degree,
            smoothing=smoothing,
            unit=basis.unit,
            trend=trend.tolist(),
        ).to_fit_fields(),
    )
    draft = output_files.get_draft_path()
    write_array(output_files, f"{draft}/centres", np.column_stack([basis.centres, coefficients]))
    output_files.write_directory(
        draft, {"fit.json": encode_checked_json(fit.model_dump(mode="json")).encode()}
    )
    output_files.publish(draft, f"tiles/{key}")
    return fit


def _check_overlap(centres: np.ndarray, surveys: list[Survey], path: str) -> None:
    if (
        not (extent := Box.from_points(centres))
        .intersects(np.array([survey.extent for survey in surveys]))
        .any()
    ):
        raise TerrafitError(
            f"The centres in {path} lie away from all the points, within "
            f"{' '.join(f'{edge:.10g}' for edge in extent)}. Give them in the surface's coordinate system."
        )


def _assemble_and_solve(
    engine: Engine,
    files: Files,
    manifest: Manifest,
    frame: FitParameters,
    basis: RadialFunctions,
    smoothing: float,
) -> DenseSolution:
    centre_count, extent = len(basis.centres), box_to_lattice_units(frame, Box(*manifest.extent)).buffer(1)
    weighted_centres = np.column_stack([basis.centres[:, XY] / frame.spacing, np.ones(centre_count)])
    max_centres, blocks = min(CENTRES_PER_BLOCK, centre_count * MAX_POINTS_IN_MEMORY / manifest.points), []
    for partition_box in partition_plane(weighted_centres, max_centres):
        if partition_box.intersects(np.array([extent]))[0]:
            box = Box(*np.clip(partition_box, extent[:2] * 2, extent[2:] * 2).tolist())
            blocks.append(
                engine.submit(
                    "assemble", _assemble_block, box, ActivePoints.from_manifest(files, manifest, box), basis
                )
            )
    solved = engine.submit("solve", _solve_blocks, basis, smoothing, engine.thread_count, *blocks)
    solution: DenseSolution = engine.gather("fit", [solved], 1)[0]
    return solution


def _assemble_block(box: Box, active_points: ActivePoints, basis: RadialFunctions) -> SparseBlock:
    spacing, slopes = active_points.frame.spacing, active_points.frame.plane[1:]

    def read_batches() -> Iterator[np.ndarray]:
        """Yield the points in map units, with the trend plane's slope restored for the polynomial to fit."""
        for rows in active_points.read_batches(box):
            rows[:, XY] *= spacing
            rows[:, Z] += rows[:, XY] @ slopes
            yield rows

    return equations.assemble_block(basis, Box(*(edge * spacing for edge in box)), read_batches())


def _solve_blocks(
    basis: RadialFunctions, smoothing: float, thread_count: int, *blocks: SparseBlock
) -> DenseSolution:
    try:
        # No other task of the fit runs concurrently, so BLAS may use all their cores.
        with threadpool_limits(min(thread_count, count_cores()), user_api="blas"):
            return equations.reduce_and_solve(basis, blocks, smoothing)
    except RankDeficientError:
        raise TerrafitError(
            f"The points do not determine a polynomial of degree {basis.degree} beside "
            f"{len(basis.centres):,} centres. Give a lower --polynomial or a larger --smoothing."
        ) from None
