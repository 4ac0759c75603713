"""Classifying point clouds, into files or an array."""

from pathlib import Path
from typing import Any

import numpy as np

from pipeline.classification.input_order import classify_sources, collect_classes, relabel_sources
from pipeline.classification.weights import read_weights
from pipeline.formats.inputs import open_sources
from pipeline.paths.outputs import get_draft_prefix, open_draft, remove_drafts
from pipeline.paths.reservation import OutputPaths, plan_file
from pipeline.products.classified import check_mergeable, list_las_files, plan_outputs, write_classified
from pipeline.runtime.engine import Engine
from pipeline.runtime.progress import PREPARE, READ, SILENT, WRITE, Progress
from pipeline.settings import Settings
from pipeline.store.files import Files
from pipeline.store.store import Store
from pipeline.surface.model import Model
from pipeline.workflows.fit import build_surface
from pipeline.workflows.reservation import (
    OutputFilter,
    list_source_files,
    reserve_workflow_paths,
)
from pipeline.workflows.store_policy import StorePolicy
from pipeline.workflows.surveys import estimate_point_count


def classify_files(
    inputs: Any,
    output: Path,
    save_model: Path | None,
    settings: Settings,
    progress: Progress = SILENT,
    *,
    adds_heights: bool = False,
    ground_only: bool = False,
) -> dict[str, Any]:
    """Write `inputs` to `output` with their classes, and return the counts and the written paths.

    `save_model` names a file for the trained weights. `adds_heights` adds the dimension HeightAboveGround.
    `ground_only` gives only ground, noise and class 1.
    """
    output = output.absolute()
    sources = open_sources(inputs, settings, OutputFilter([OutputPaths([output])]).is_output)
    outputs = plan_outputs(sources, output)
    check_mergeable(sources, outputs)
    read_weights(settings.model)
    inputs = list_source_files(sources) + [path for source in sources for path in list_las_files(source)]
    output_paths = [OutputPaths([entry.path]) for entry in outputs] + (
        [plan_file(save_model, [".npz"])] if save_model else []
    )
    with reserve_workflow_paths(settings, inputs, output_paths):
        remove_drafts([output], keep_receipts=True)
        files, ground_model = Files.create_temporary(output.parent, get_draft_prefix(output.name)), None
        try:
            with Engine.start(settings, progress, estimate_point_count(sources)) as engine:
                engine.progress.set_stages(READ, PREPARE, WRITE)
                classified = classify_sources(
                    engine,
                    files,
                    sources,
                    settings,
                    ground_only=ground_only,
                    force_training=save_model is not None,
                )
                if adds_heights:
                    with Store.open_for_writing(Files.create_temporary(files.root)) as store:
                        labelled_sources = relabel_sources(sources, classified)
                        build_surface(
                            engine,
                            store,
                            labelled_sources,
                            settings.replace(classify="never"),
                            StorePolicy.create_scratch(settings),
                        )
                    ground_model = Model.from_store(store)
                write_classified(engine, sources, classified, outputs, ground_model, settings)
        finally:
            files.remove("")
        if save_model and classified.weights:
            with open_draft(save_model) as draft:
                draft.write_bytes(classified.weights)
    return classified.counts | {"outputs": [str(entry.path) for entry in outputs]}


def classify_points(source: Any, settings: Settings, *, ground_only: bool = False) -> np.ndarray:
    """Return the LAS class of each point of `source`, in input order, with shape (n,)."""
    sources, files = open_sources(source, settings), Files.create_temporary()
    with (
        reserve_workflow_paths(settings, list_source_files(sources)),
        Engine.start(settings, SILENT, estimate_point_count(sources)) as engine,
    ):
        return collect_classes(
            engine, sources, classify_sources(engine, files, sources, settings, ground_only=ground_only)
        )
