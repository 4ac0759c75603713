"""Deletion of the data that no recent state of a store needs. Only the store's writer may do this."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import takewhile

from pipeline.errors import DamagedStoreError
from pipeline.store.files import DERIVED_DIRECTORIES, LEGACY_DIRECTORIES, Files
from pipeline.store.history import get_manifest_path, list_chain_numbers, list_state_numbers, read_state
from pipeline.store.manifest import Manifest
from pipeline.store.store import Store, get_survey_directories

# How long a superseded state stays readable: longer than a batch job or a day's notebook runs.
GRACE_SECONDS = 24 * 3600.0
COLLECTED_DIRECTORIES = ("surveys", "constraints", *DERIVED_DIRECTORIES, *LEGACY_DIRECTORIES)


def collect_garbage(
    store: Store, *, thorough: bool, list_fit_paths: Callable[[Files, list[Manifest]], set[str]]
) -> None:
    """Remove the states superseded over GRACE_SECONDS ago, and the data that only they refer to.

    `list_fit_paths` returns the paths that the fits of some manifests use. Collection lists the whole store,
    so unless `thorough` it is deferred until the oldest state is well past the grace period.
    """
    files, deadline = store.files, time.time() - GRACE_SECONDS
    state_numbers = list_state_numbers(files)
    existing_numbers = set(state_numbers)
    # Files before the last gap in the state numbers serve only as bases for later states' patches.
    readable_numbers = state_numbers[
        state_numbers.index(max(n for n in state_numbers if n - 1 not in existing_numbers)) :
    ]

    def get_superseded_time(state_number: int) -> float:
        return (
            files.get_modification_time(get_manifest_path(state_number + 1))
            if state_number < store.state_number
            else math.inf
        )

    base_numbers = set(list_chain_numbers(files, store.state_number))
    oldest = next(
        (state_number for state_number in readable_numbers if state_number not in base_numbers),
        store.state_number,
    )
    if not (thorough or get_superseded_time(oldest) < deadline - GRACE_SECONDS / 4):
        return
    manifests, retained_numbers = [], set()
    for state_number in takewhile(
        lambda state_number: get_superseded_time(state_number) > deadline, reversed(readable_numbers)
    ):
        # A superseded state that is damaged is of no use to its readers.
        with suppress(DamagedStoreError):
            retained_numbers.update(list_chain_numbers(files, state_number))
            manifests.append(read_state(files, state_number))
    for state_number in sorted(existing_numbers - retained_numbers):
        files.remove(get_manifest_path(state_number))
    manifests.append(store.manifest)
    referenced_paths = list_fit_paths(files, manifests).union(*map(get_survey_directories, manifests))
    referenced_paths |= store.marked_directories
    referenced_paths |= {
        constraint.array_path for manifest in manifests for constraint in manifest.constraints
    }
    for name in (
        f"{directory}/{name}" for directory in COLLECTED_DIRECTORIES for name in files.list_names(directory)
    ):
        # Unreferenced data may belong to an interrupted job, which the same command will resume.
        if name not in referenced_paths and files.get_modification_time(name) <= deadline:
            files.remove(name)


def free_packs(files: Files, before: Manifest, after: Manifest) -> None:
    """Remove the packs of `before` that `after` replaces, or small updates would fill the store.

    A reader of an older state recomputes its packs from its surveys and tiles, which are retained.
    """
    for key in set(before.packs.values()) - set(after.packs.values()):
        files.remove(f"packs/{key}")
