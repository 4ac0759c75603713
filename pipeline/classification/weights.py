"""Serialization of the classifier's weights, for the shipped model and for those that users save."""

import io
import zipfile
from functools import lru_cache
from pathlib import Path

import numpy as np

from lssvm import FixedSizeModel
from pipeline.classification.kernels.classifier import KERNEL, C, ClassifierRound, GroundClassifier
from pipeline.errors import TerrafitError
from pipeline.paths.presence import is_file

DEFAULT_WEIGHTS_PATH = Path(__file__).with_name("weights.npz")
FEATURES_VERSION = 1  # Increment this when a feature changes, so that older files are rejected.
STATE_KEYS = ("centres", "offset", "moments", "history")


def serialize_classifier(classifier: GroundClassifier) -> bytes:
    """Return `classifier` as the contents of an .npz file, with the normal equations for further training."""
    rounds = [*classifier.minima_rounds, classifier.point_round]
    arrays = {"version": np.array(FEATURES_VERSION), "rounds": np.array(len(rounds))}
    for round_index, (projection, model) in enumerate([*rounds, *classifier.object_rounds]):
        state = model.state() | {"projection": projection}
        arrays |= {f"{name}_{round_index}": values for name, values in state.items()}
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **arrays)  # type: ignore[arg-type]
    return buffer.getvalue()


@lru_cache(maxsize=2)
def deserialize_classifier(contents: bytes) -> GroundClassifier:
    """Return the classifier in `contents`, the bytes of an .npz file."""
    with np.load(io.BytesIO(contents), allow_pickle=False) as arrays:
        if arrays["version"] != FEATURES_VERSION:
            raise ValueError("it was made for another version of terrafit")
        rounds = [
            ClassifierRound(
                np.ascontiguousarray(arrays[f"projection_{round_index}"], np.float32),
                FixedSizeModel.restore(
                    KERNEL, C, {name: arrays[f"{name}_{round_index}"] for name in STATE_KEYS}
                ),
            )
            for round_index in range(sum(name.startswith("projection_") for name in arrays))
        ]
        ground_round_count = int(arrays["rounds"])
    *minima_rounds, point_round = rounds[:ground_round_count]
    return GroundClassifier(tuple(minima_rounds), point_round, tuple(rounds[ground_round_count:]))


def read_weights(path: Path | None) -> bytes:
    """Return the validated contents of the model file `path`, or of the shipped model if it is None."""
    if path and not is_file(path):
        raise TerrafitError(f"There is no model file {path}. Leave out --model to use the built-in one.")
    contents = (path or DEFAULT_WEIGHTS_PATH).read_bytes()
    try:
        model, shipped = map(deserialize_classifier, (contents, DEFAULT_WEIGHTS_PATH.read_bytes()))
        if not model.object_rounds:  # Version 0.2 saved only the rounds for ground.
            contents = serialize_classifier(model := model._replace(object_rounds=shipped.object_rounds))
        shapes, expected_shapes = (
            [entry.projection.shape for entry in (*minima_rounds, point_round, *object_rounds)]
            for minima_rounds, point_round, object_rounds in (model, shipped)
        )
        if shapes != expected_shapes:
            raise ValueError("it has other features than this version of terrafit")
    except (ValueError, LookupError, TypeError, EOFError, OSError, zipfile.BadZipFile) as error:
        raise TerrafitError(
            f"{path} is not a ground model ({str(error).partition('. ')[0]}). Make one with "
            "`terrafit classify --save-model`, or leave out --model to use the built-in one."
        ) from None
    return contents
