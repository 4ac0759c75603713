"""What a run may resume and replace in the store that it fits into."""

from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import NamedTuple

from pipeline.errors import TerrafitError, format_name_list
from pipeline.settings import FitSettings, Settings
from pipeline.spatial.boxes import Box
from pipeline.store.files import SCRATCH_MARKER
from pipeline.store.manifest import Manifest
from pipeline.store.store import Store
from pipeline.store.survey import Survey
from pipeline.workflows.constraints import ConstraintInputs

_get_survey_identity = attrgetter("id", "date", "accuracy", "priority")


class StorePolicy(NamedTuple):
    """How a run treats its store: as the user's data, or as scratch space for one raster."""

    is_scratch: bool
    may_overwrite: bool
    region: Box | None = None  # The only area that needs a fit, in map units.
    later_names: tuple[str, ...] = ()  # The surveys that the run adds after the first.

    @classmethod
    def create_persistent(cls, settings: Settings) -> StorePolicy:
        """Return the policy of a store that outlives the run, so that it keeps and fits everything."""
        return cls(is_scratch=False, may_overwrite=settings.overwrite)

    @classmethod
    def create_scratch(cls, settings: Settings) -> StorePolicy:
        """Return the policy of a store that holds only what the raster of `settings` needs."""
        return cls(
            is_scratch=True,
            may_overwrite=True,
            region=Box(*settings.bounds) if settings.bounds else None,
        )

    def check_additions(self, store: Store, constraints: ConstraintInputs) -> None:
        """Refuse to drop a survey or constraint that was added to `store`, which may hold its only copy.

        `constraints` are those that the run supplies again.
        """
        manifest, supplied = store.manifest, {layer.name for layer in constraints.layers}
        surveys = [survey.name for survey in manifest.surveys if not survey.is_contours]
        layers = [constraint.name for constraint in manifest.constraints]
        layers += [survey.name for survey in manifest.surveys if survey.is_contours]
        dropped = [name for name in surveys[1:] if name not in self.later_names]
        dropped += [name for name in layers if name not in supplied]
        dropped += [
            f"the batches appended to {survey.name}" for survey in manifest.surveys[:1] if survey.segments
        ]
        if dropped and not self.is_scratch:
            raise TerrafitError(
                f"The store {store.files.root} also holds {format_name_list(list(map(repr, dropped)))}, "
                "which this run would lose, even with --overwrite. Write its surface with `terrafit grid`, "
                "take things out of it with `terrafit withdraw`, or give another --store."
            )

    def check_replacement(self, store: Store, requested: Manifest) -> None:
        """Refuse to replace the points or the fit in `store` by `requested`, unless overwriting."""
        current = store.manifest
        is_unfinished_run = _has_same_inputs(current, requested) and not current.fit
        if current.surveys and not (self.may_overwrite or is_unfinished_run):
            raise TerrafitError(
                f"The store {store.files.root} already holds other points or settings. Give --overwrite to "
                "replace them, or add to them with `terrafit update`."
            )


def claim_scratch_store(store: Store) -> None:
    """Mark the new `store` as scratch space, or refuse one that holds more than an interrupted run left."""
    files = store.files
    if not store.state_number:
        files.write_bytes(SCRATCH_MARKER, b"")
    elif (
        not files.exists(SCRATCH_MARKER)
        or sum(not survey.is_contours for survey in store.manifest.surveys) > 1
    ):
        raise TerrafitError(f"{files.root} is where this run would work, and holds a store. Rename it.")


def find_resumable_manifest(current: Manifest, requested: Manifest, settings: Settings) -> Manifest | None:
    """Return `current` with the inputs of `requested`, or None unless its fit parameters serve them too."""
    frame = current.frame
    if not (
        _has_same_inputs(current, requested) and frame and frame.requested == settings.dump_group(FitSettings)
    ):
        return None
    return current.replace(
        surveys=requested.surveys, constraints=requested.constraints, finds_water=requested.finds_water
    )


@contextmanager
def discard_on_refusal(store: Store, survey: Survey) -> Iterator[None]:
    """Delete the files of `survey` if the block raises TerrafitError, unless `store` has committed them."""
    try:
        yield
    except TerrafitError:
        if all(other.folder != survey.folder for other in store.manifest.surveys):
            store.files.remove(survey.folder)
        raise


def _has_same_inputs(current: Manifest, requested: Manifest) -> bool:
    """Return whether `requested` has exactly the surveys of `current`, and all its constraints."""
    surveys = [list(map(_get_survey_identity, manifest.surveys)) for manifest in (current, requested)]
    digests = [
        {constraint.digest for constraint in manifest.constraints} for manifest in (current, requested)
    ]
    return surveys[0] == surveys[1] and digests[0] <= digests[1]
