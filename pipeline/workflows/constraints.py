"""Adding water polygons, lines, land and override polygons to a store's manifest."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pipeline.errors import TerrafitError, emit_notice
from pipeline.formats.source import Source
from pipeline.runtime.batches import split_rows
from pipeline.runtime.engine import Engine
from pipeline.settings import Settings
from pipeline.settings.constraints import FINDS_WATER
from pipeline.spatial.boxes import Box
from pipeline.store.manifest import Manifest
from pipeline.store.regions import write_constraint
from pipeline.store.store import Store
from pipeline.surface.constraints.checks import (
    check_coastline_sides,
    check_overlaps_surveys,
    check_points_remain,
    compare_with_points,
)
from pipeline.workflows.ingest import read_survey
lazy from pipeline.surface.constraints.reading import (
    VectorLayer,
    VectorLayerKind,
    read_vector_layer,
    sample_contour_lines,
)

type VectorLayers = list[VectorLayer]  # A NamedTuple evaluates its annotations, which would import Shapely.


class ConstraintInputs(NamedTuple):
    """The constraints that a job's settings add to a store."""

    finds_water: bool | None
    layers: VectorLayers

    def __bool__(self) -> bool:
        return self.finds_water is not None or bool(self.layers)


def read_constraints(settings: Settings, name: str | None = None) -> ConstraintInputs:
    """Read and check the vector files that `settings` name. With `name`, there must be exactly one."""
    water = settings.water or ()
    paths_by_kind: dict[VectorLayerKind, Sequence[str] | None] = {
        "contour-lines": settings.contour_lines,
        "breaklines": settings.breaklines,
        "coastline": settings.coastline,
        "water": [value for value in water if value not in FINDS_WATER],
        "exclude": settings.exclude,
        "keep": settings.keep,
    }
    layers = []
    for kind, values in paths_by_kind.items():
        for value in values or ():
            layers.append(read_vector_layer(kind, value, settings.height_field))
    if name and len(layers) != 1:
        raise TerrafitError(f"--name is for one file, and {len(layers)} were given. Add them one at a time.")
    finds_water = next((FINDS_WATER[word] for word in water if word in FINDS_WATER), None)
    return ConstraintInputs(finds_water, [layers[0]._replace(name=name)] if name else layers)


def add_constraints(
    engine: Engine, store: Store, manifest: Manifest, constraints: ConstraintInputs, since: str | None = None
) -> Manifest:
    """Write `constraints` to `store` without committing them, and return `manifest` with them added.

    The result needs a fit. `since` is the ID of the later survey that they came with, whose breaklines apply
    from that survey on.
    """
    original, checked = manifest, []
    if constraints.layers and not manifest.surveys:
        raise TerrafitError(f"The store {store.files.root} has no points yet. Ingest a survey first.")
    for layer in constraints.layers:
        source, vertices = layer.shapes.source, layer.compute_vertices(manifest.reference)
        # Soundings may stop short of the coast.
        margin = Box(*manifest.extent).longer_side if layer.kind == "coastline" else 0.0
        check_overlaps_surveys(source, vertices, manifest, margin)
        checked.append((layer, vertices, compare_with_points(source, vertices, store.files, manifest)))
    for layer, vertices, spacing in checked:
        name = manifest.make_unique_name(layer.name)
        if layer.kind == "contour-lines":
            manifest = _add_contour_survey(engine, store, manifest, layer, name, vertices)
            continue
        constraint = write_constraint(store.files, layer.kind, name, layer.shapes.source, vertices, spacing)
        if duplicate := next(
            (
                existing
                for existing in manifest.constraints
                if (existing.kind, existing.digest) == (constraint.kind, constraint.digest)
            ),
            None,
        ):
            emit_notice(
                f"{constraint.source} is already in the store, as {duplicate.name!r}. Nothing was added."
            )
        else:
            constraint = constraint.replace(since=since if constraint.kind == "breaklines" else None)
            manifest = manifest.replace(constraints=[*manifest.constraints, constraint])
    if constraints.layers:
        check_points_remain(store.files, manifest)
        check_coastline_sides(store.files, manifest)
    if constraints.finds_water is not None:
        manifest = manifest.replace(finds_water=constraints.finds_water)
    return original if manifest == original else manifest.replace(has_new_constraints=True)


def remove_constraint(manifest: Manifest, name: str) -> Manifest | None:
    """Return `manifest` without the constraint called `name`, or None if there is no such constraint.

    The result needs a new fit.
    """
    if len(
        remaining := [constraint for constraint in manifest.constraints if constraint.name != name]
    ) == len(manifest.constraints):
        return None
    return manifest.replace(
        constraints=remaining,
        has_new_constraints=True,
        water=[water for water in manifest.water if not (water.polygon and water.polygon[0] == name)],
        withdrawn=sorted({*manifest.withdrawn, name}),
    )


def _add_contour_survey(
    engine: Engine, store: Store, manifest: Manifest, layer: VectorLayer, name: str, vertices: np.ndarray
) -> Manifest:
    """Add contour lines as a survey, so that they are fitted, weighted and withdrawn like any other."""
    points, settings = sample_contour_lines(vertices), Settings.load()
    chunks = [points[start:stop] for start, stop in split_rows(len(points), settings.chunk_size)]
    source = Source(layer.shapes.source, chunks, manifest.reference, row_count=len(points))
    survey = read_survey(engine, store, [source], settings, name, is_standalone=True)
    if any(other.id == survey.id for other in manifest.surveys):
        emit_notice(f"{source.name} is already in the store, as {survey.name!r}. Nothing was added.")
        return manifest
    return manifest.replace(
        surveys=[*manifest.surveys, survey.replace(is_contours=True, reference=manifest.reference)]
    )
