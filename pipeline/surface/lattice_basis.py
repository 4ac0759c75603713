"""The lattice basis, which is updated with shards or by refitting tiles."""

from collections.abc import Callable, Iterable
from typing import override

from pipeline.spatial.boxes import Box
from pipeline.store.files import Files
from pipeline.store.fit_record import FitRecord
from pipeline.store.manifest import Manifest
from pipeline.store.survey import Survey
from pipeline.surface.interface import Basis, Term, UpdateMethod
from pipeline.surface.lattice.stored_tiles import StoredTiles
from pipeline.surface.lattice.term import Lattice
lazy from pipeline.runtime.engine import Engine
lazy from pipeline.surface.lattice.fit import fit_lattice
lazy from pipeline.surface.shards.stored_packs import ShardTerm
lazy from pipeline.surface.shards.updater import SurfaceUpdater


class LatticeBasis(Basis):
    """The lattice and its shards. Imports are lazy, so that reading a surface does not load the solver."""

    description = "a lattice"
    supports_holdout_fits = True

    @override
    def fit(
        self, engine: Engine, files: Files, manifest: Manifest, region: Box | None, output_files: Files
    ) -> FitRecord:
        return fit_lattice(engine, files, manifest, region, output_files)

    @override
    def load_terms(self, files: Files, manifest: Manifest) -> list[Term]:
        terms: list[Term] = [Lattice(files, *manifest.lattice)]
        if manifest.packs:
            terms.append(ShardTerm(files, manifest))
        return terms

    @override
    def list_referenced_paths(self, files: Files, fits: Iterable[FitRecord]) -> set[str]:
        paths: set[str] = set()
        pages: set[tuple[str, str]] = set()
        for fit in fits:
            paths |= {f"packs/{key}" for key in fit.packs.values()}
            pages.update(fit.pages.items(), *(zone.pages.items() for zone in fit.zones))
            paths |= {f"summaries/{zone.cells}" for zone in fit.zones if zone.cells}
        for page_position, page_key in pages:
            paths.add(f"pages/{page_key}.json")
            if files.exists(f"pages/{page_key}.json"):  # A fit removes the pages that it finds damaged.
                for tile in StoredTiles(files, {page_position: page_key}):
                    paths.update(
                        [f"tiles/{tile.key}", *([f"summaries/{tile.summary}"] if tile.summary else [])]
                    )
        return paths

    @override
    def check_updatable(self, files: Files) -> None:
        pass

    @override
    def add_survey(
        self,
        get_engine: Callable[[], Engine],
        files: Files,
        manifest: Manifest,
        survey: Survey,
        method: UpdateMethod,
    ) -> FitRecord:
        updater = SurfaceUpdater(files, manifest, get_engine)
        updater.add_survey(survey, method)
        return updater.manifest.lattice[1]

    @override
    def remove_survey(
        self, get_engine: Callable[[], Engine], files: Files, manifest: Manifest, survey: Survey
    ) -> FitRecord:
        """Remove `survey` from the shards if no tile includes it. Otherwise refit the remaining surveys."""
        updater = SurfaceUpdater(files, manifest, get_engine)
        is_current = set(manifest.lattice[1].surveys) == {s.id for s in (survey, *manifest.surveys)}
        if not (is_current and updater.is_only_in_shards(survey)):
            return super().remove_survey(get_engine, files, manifest, survey)
        updater.remove_survey(survey)
        return updater.manifest.lattice[1]
