"""Train the classifier's weights on public clouds and synthetic scenes."""

import argparse
from collections.abc import Collection
from pathlib import Path

from pipeline.classification.weights import DEFAULT_WEIGHTS_PATH, serialize_classifier
from terrafit_support.process_settings import limit_blas_threads
from training import public, synthetic
from training.cascade import TrainingScene, train_classifier

SYNTHETIC_SCENE_COUNT, ISPRS_CROP_COUNT, SUPPLIER_CROP_COUNT = 364, 16, 7
EXTRA_SCENE_KINDS = ["waterfront"] * 90 + ["yard"] * 36
# The sample weight of each kind of scene. The ISPRS labels are the most accurate.
SYNTHETIC_IMPORTANCE, SUPPLIER_IMPORTANCE, ISPRS_IMPORTANCE = 0.5, 0.6, 1.5


def build_scenes(data_directory: Path, excluded_files: Collection[str]) -> dict[str, list[TrainingScene]]:
    """Return the synthetic scenes, and those of each file in `data_directory` except `excluded_files`.

    Some scenes have cells finer than their point spacing, as surveys of mixed density do.
    """
    scenes = {
        "synthetic": [
            TrainingScene(synthetic.generate_scene(seed), SYNTHETIC_IMPORTANCE, 0.6 if seed % 9 == 0 else 1)
            for seed in range(SYNTHETIC_SCENE_COUNT)
        ]
    }
    for seed, name in enumerate(public.FILES):
        if name not in excluded_files:
            is_complete = name in public.ISPRS
            cloud = public.PublicCloud(data_directory / name, is_complete=is_complete)
            importance = ISPRS_IMPORTANCE if is_complete else SUPPLIER_IMPORTANCE
            scenes[name] = [
                TrainingScene(public.augment_cloud(cloud, index, seed), importance, is_complete=is_complete)
                for index in range(ISPRS_CROP_COUNT if is_complete else SUPPLIER_CROP_COUNT)
            ]
    return scenes


def build_extra_scenes() -> list[TrainingScene]:
    """Return more synthetic scenes of what few public clouds have: water, bridges and stockpiles."""
    return [
        TrainingScene(synthetic.generate_scene(seed, kind), SYNTHETIC_IMPORTANCE)
        for seed, kind in enumerate(EXTRA_SCENE_KINDS, SYNTHETIC_SCENE_COUNT)
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m training", description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of public data that the tests use")
    parser.add_argument(
        "-o", "--output", type=Path, default=DEFAULT_WEIGHTS_PATH, help="default: the shipped weights"
    )
    parser.add_argument("--without", nargs="*", default=[], choices=public.FILES, help="files to exclude")
    arguments = parser.parse_args()
    with limit_blas_threads():
        groups = build_scenes(arguments.data, arguments.without).values()
        scenes = [scene for group in groups for scene in group]
        arguments.output.write_bytes(serialize_classifier(train_classifier(scenes, build_extra_scenes())))
