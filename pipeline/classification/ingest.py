"""Ground classification between the two passes of ingest."""

from functools import partial

import numpy as np

from pipeline.classification.plan import plan_classification
from pipeline.errors import emit_notice
from pipeline.formats.classes import GROUND, NOISE
from pipeline.ingest.spills import EXCLUDED, RowFormat, SpilledSurvey, delete_spills
from pipeline.ingest.survey import GroundFilterResult
from pipeline.runtime.engine import Engine
from pipeline.settings import Settings
from pipeline.store.arrays import write_resident_arrays
from pipeline.store.files import PENDING
from pipeline.store.points import add_labels
lazy from pipeline.classification.stage import label_points


def find_ground(
    engine: Engine,
    survey: SpilledSurvey,
    settings: Settings,
    *,
    is_soundings: bool,
) -> GroundFilterResult | None:
    """Classify the points of `survey` that need it, and return its spills by their new classes.

    Return None if no point was classified.
    """
    if not (plan := plan_classification(engine, survey, settings, is_soundings=is_soundings)):
        return None
    write_resident_arrays(survey.files)  # The filter needs their memory.
    sink = partial(_group_by_label, row_format=survey.row_format)
    spills, counts, _ = label_points(engine, plan, sink, settings, survey.row_format)
    if not counts[1:].any():
        delete_spills(engine, survey.files, spills)
        return None
    if not plan.candidates[0].name.startswith(PENDING):  # A resumed job needs pending spills.
        delete_spills(engine, survey.files, plan.candidates)
    scope = " where the survey had no ground class" if plan.supplied else ""
    remedy = "--classify never to leave them out" if plan.supplied else "--classes all to fit every point"
    emit_notice(
        f"The ground was found by terrafit{scope}: {counts[GROUND]:,} of {counts[1:].sum():,} points. "
        f"Give {remedy}."
    )
    candidate_names = {spill.name for spill in plan.candidates}
    unchanged = [spill for spill in survey.spills if spill.name not in candidate_names]
    return GroundFilterResult(unchanged + spills, int(counts[GROUND]), int(counts[list(NOISE)].sum()))


def _group_by_label(
    rows: np.ndarray,
    labels: np.ndarray,
    point_class: int | None,
    *,
    row_format: RowFormat,
) -> dict[int | None, np.ndarray]:
    """Group `rows` by `labels`. Only rows with tags keep noise and store labels."""
    if row_format.has_tags:
        rows[:, row_format.tag_column] = add_labels(rows[:, row_format.tag_column], labels)
    groups: dict[int | None, np.ndarray] = {}
    for label in np.flatnonzero(np.bincount(labels)).tolist():
        if row_format.has_tags or label not in NOISE:
            key = EXCLUDED if label in NOISE else label or point_class
            label_rows = rows.compress(labels == label, axis=0)
            groups[key] = np.concatenate([groups[key], label_rows]) if key in groups else label_rows
    return groups
