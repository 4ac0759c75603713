"""Surfaces of a subset of a store's surveys: those up to a given time, or a single epoch.

An epoch is the surveys of one date. An undated survey is a separate epoch. The store is not modified.
"""

from collections.abc import Sequence
from itertools import groupby

from pipeline.errors import DamagedStoreError, TerrafitError
from pipeline.ingest.statistics import measure_cloud
from pipeline.runtime.engine import Engine
from pipeline.settings import Settings
from pipeline.spatial.boxes import Box
from pipeline.store.files import Files
from pipeline.store.manifest import Manifest
from pipeline.store.points import PointSet
from pipeline.store.survey import Survey
from pipeline.surface.bases import fit_surveys
from pipeline.surface.frame import tune_fit_parameters
from pipeline.surface.model import Model


def group_by_epoch(surveys: Sequence[Survey]) -> list[list[Survey]]:
    """Group `surveys`, which are in date order, into epochs."""
    return [list(epoch) for _, epoch in groupby(surveys, lambda survey: survey.date or survey.id)]


def select_surveys(manifest: Manifest, surveys: Sequence[Survey]) -> Manifest:
    """Return `manifest` restricted to `surveys`, with its full coordinate reference preserved."""
    survey_ids = {survey.id for survey in surveys}
    *others, last = (survey for survey in manifest.surveys if survey.id in survey_ids)
    return manifest.replace(surveys=[*others, last.replace(reference=manifest.reference)])


def select_epoch_parameters(engine: Engine, full_model: Model, epoch: Sequence[Survey]) -> Manifest:
    """Return a manifest of the surveys in `epoch`, with fit parameters selected for their points alone."""
    files, manifest = full_model.points.files, select_surveys(full_model.manifest, epoch)
    digests = [survey.digest for survey in epoch]
    if sorted(digests) == sorted(manifest.framed_for):
        return manifest
    try:
        cloud = measure_cloud(engine, files, epoch)
        frame = tune_fit_parameters(
            engine, PointSet.from_fitted(files, epoch), cloud, Settings.load(**full_model.frame.requested)
        )
    except DamagedStoreError:
        raise
    except TerrafitError:
        # A few points or a single line cannot determine fit parameters, so the store's are used.
        return manifest
    accuracy = max(epoch, key=lambda survey: survey.points).accuracy or frame.noise
    return manifest.replace(frame=frame, framed_for=digests, unit_accuracy=accuracy, fit=None)


def fit_subset(
    engine: Engine, full_model: Model, subset: Manifest, region: Box | None, scratch: Files
) -> Model:
    """Return the surface of `subset`, a manifest of some surveys of `full_model`.

    The fit is written to `scratch`. If `region`, a box in map units, is given, it is valid only there.
    """
    if len(subset.surveys) == len(full_model.manifest.surveys):
        return full_model
    files = full_model.points.files
    return Model.from_manifest(files, fit_surveys(engine, files, subset, region, scratch), scratch)
