"""The manifest, which describes one complete state of a store."""

from itertools import accumulate, count

from pydantic import Field

from pipeline.store.constraint import Constraint, Water
from pipeline.store.fit_record import FitParameters, FitRecord
from pipeline.store.record import Extent, Record
from pipeline.store.reference import Reference
from pipeline.store.survey import Survey

FORMAT_VERSION = 3


class Manifest(Record):
    """The surveys, constraints and fit of one state of a store."""

    format: str = "terrafit"
    version: int = FORMAT_VERSION
    surveys: list[Survey] = Field(default_factory=list)  # in order of arrival
    withdrawn: list[str] = Field(default_factory=list)
    frame: FitParameters | None = None
    # The digests of the surveys that `frame` was selected from.
    framed_for: list[str] = Field(default_factory=list)
    unit_accuracy: float = 1.0  # the accuracy of a survey of weight 1, frozen with the frame
    fit: FitRecord | None = None
    constraints: list[Constraint] = Field(default_factory=list)  # in order of arrival
    finds_water: bool = True
    # True from a change of `constraints` or `finds_water` until the next fit.
    has_new_constraints: bool = False
    water: list[Water] = Field(default_factory=list)  # derived along with the fit

    @property
    def reference(self) -> Reference:
        """The store's spatial reference, which is that of the last survey to arrive.

        Each survey is stored in the reference of those before it, and may set its unknown fields.
        """
        return self.surveys[-1].reference if self.surveys else Reference()

    @property
    def crs(self) -> str | None:
        """The store's coordinate system as WKT, or None if it is unknown."""
        return self.reference.crs

    @property
    def extent(self) -> Extent:
        """The (west, south, east, north) of all surveys, in map units."""
        west, south, east, north = zip(*(survey.extent for survey in self.surveys), strict=True)
        return min(west), min(south), max(east), max(north)

    @property
    def points(self) -> int:
        """The number of fitted points in all surveys."""
        return sum(survey.points for survey in self.surveys)

    @property
    def is_fitted(self) -> bool:
        """Whether the fit is up to date with the surveys and constraints."""
        if self.fit is None or self.has_new_constraints:
            return False
        return set(self.fit.surveys) == {survey.id for survey in self.surveys}

    @property
    def lattice(self) -> tuple[FitParameters, FitRecord]:
        """The fit parameters and the fit record, which must both exist."""
        assert self.frame is not None and self.fit is not None
        return self.frame, self.fit

    @property
    def packs(self) -> dict[str, str]:
        """The key of each pack of shards, by "scale,column,row"."""
        return self.fit.packs if self.fit else {}

    @property
    def names(self) -> set[str]:
        """The names of the surveys and constraints, which must be distinct for `withdraw`."""
        return {survey.name for survey in self.surveys} | {constraint.name for constraint in self.constraints}

    def make_unique_name(self, name: str) -> str:
        """Return `name`, with a numeric suffix if it is already in use."""
        used_names = self.names
        return next(
            candidate for n in count(1) if (candidate := f"{name}-{n}" if n > 1 else name) not in used_names
        )

    def sort_surveys_by_date(self) -> list[Survey]:
        """Return the surveys from oldest to newest, with ties in order of arrival.

        A survey without a date takes the latest date of those that arrived before it.
        """
        latest = accumulate((survey.date or "" for survey in self.surveys), max)
        dates = [survey.date or date for survey, date in zip(self.surveys, latest, strict=True)]
        return [self.surveys[index] for index in sorted(range(len(dates)), key=dates.__getitem__)]
