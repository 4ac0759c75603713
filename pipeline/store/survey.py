"""The manifest's record of a survey and its provenance."""

from collections.abc import Sequence
from typing import Any

from pydantic import Field

from pipeline.errors import TerrafitError
from pipeline.store.record import Extent, Record
from pipeline.store.reference import Reference, Transformation

FORMAT_1_ARRAY_NAMES = {"nonground": "cover", "sample": "probes"}  # by their current names
POINT_SETS = ("fitted", "nonground", "water", "excluded")


class Grid(Record):
    """The cells of an existing raster."""

    crs: str | None
    west: float
    north: float
    width: float  # The width of one cell.
    height: float
    rows: int
    columns: int


class InputFile(Record):
    """One file that a survey was read from."""

    path: str
    size: int  # in bytes
    sha256: str | None = None  # Set for a local file.
    etag: str | None = None  # Set for a remote file, since hashing it would require a full download.


class Adjustment(Record):
    """The conversion that was applied to the coordinates of some inputs during ingest."""

    inputs: list[str]
    from_crs: str | None  # WKT, if PROJ transformed them
    from_0_to_360: bool = False  # Whether their longitudes are known to range from 0 to 360 degrees.
    transformation: Transformation | None = None
    z_scale: float  # Converts the unit and sign of z.
    z_offset: float  # added after scaling, in the store's unit and sign
    z_offset_grid: InputFile | None = None  # The raster whose value was added to z at each point.


class Shift(Record):
    """What --align added to a survey's coordinates, in the store's units and sign."""

    x: float
    y: float
    z: float
    z_deviation: float  # the standard error of z
    unchanged: float  # the fraction of the overlap that the shift was estimated on
    onto: str  # The id of the reference survey: the latest one that it overlaps.


class Provenance(Record):
    """The software, command, files and conversions that produced a survey."""

    software: str
    command: str | None = None  # None from Python
    files: list[InputFile]
    options: dict[str, Any]  # the input settings that were given
    adjustments: list[Adjustment]
    shift: Shift | None = None


class Spacing(Record):
    """A survey's median point spacing, in map units."""

    along: float  # between neighbours
    across: float  # between survey lines, and the same as `along` on an even cloud
    count_side: float  # The cell size of the survey's array of counts.
    # The standard deviation of the heights about local quadratics, or None if there are too few points.
    noise: float | None = None
    on_grid: bool = False  # whether the points are the nodes of a regular grid
    # If it mixes swaths with single lines: the swaths' spacing, and that along and across the lines.
    mixed: tuple[float, float, float] | None = None


class Line(Record):
    """One flight line or track. Heights have the store's unit, and `offset` is positive up."""

    line: int | str  # Its ID or name in the inputs.
    ids: tuple[int, int]  # The first and last value of the attribute `line` that its points may have.
    points: int  # The number of fitted points.
    offset: float = 0.0  # How far it lay above the lines that it is connected to.
    # The standard error of `offset`, and the RMS differences from overlapping lines before and after
    # removing it. They are None if it overlaps no other line.
    deviation: float | None = None
    rmsd_before: float | None = None
    rmsd_after: float | None = None
    removed: bool = False  # Whether `correction` removes `offset`.
    # What is added to its stored z on reading. It includes the shift that keeps its group's mean height.
    correction: float = 0.0


class LineSummary(Record):
    """The totals of a survey's table of lines. Heights are in the store's unit."""

    count: int  # A line counts once in each segment that has points of it.
    overlapping: int = 0  # The number of lines that overlap another.
    adjusted: int = 0  # The number of lines whose offsets are removed.
    max_offset: float = 0.0  # The largest magnitude.

    @classmethod
    def merge(cls, summaries: Sequence[LineSummary]) -> LineSummary:
        """Return the totals of `summaries`, of which there is at least one."""
        counts = {
            name: sum(getattr(part, name) for part in summaries)
            for name in ("count", "overlapping", "adjusted")
        }
        return cls(**counts, max_offset=max(part.max_offset for part in summaries))


class Survey(Record):
    """The record of the points that one command ingested, with any batches that were appended since."""

    name: str
    id: str
    # The directory of its arrays. Ingesting it again with more of its returns changes this, but not `id`.
    folder: str
    format: int  # The store's format version when the survey was ingested.
    inputs: list[str]
    provenance: Provenance | None = None  # Format 1 kept none.
    # A hash of the input files' names, sizes and times, and of the settings that read them.
    fingerprint: str | None
    digest: str  # A hash of the fitted points, independent of their order.
    points: int  # The number of fitted points.
    nonground: int  # returns of other classes, such as trees and roofs
    water: int = 0  # The number of fitted points in class 9. They are also stored as the set "water".
    excluded: int = 0  # returns that are kept but never used: noise, and those flagged as withheld
    found_ground: int | None = None  # The number of fitted points that terrafit classified as ground.
    has_every_return: bool  # Whether every return is stored, with its height, class and return number.
    # The names of the per-point arrays that its parts may have.
    attributes: list[str] = Field(default_factory=list)
    lines: LineSummary | None = None  # None if it has no table of lines.
    # The given weight that is stored as 1, if a column gave weights. All its batches share it.
    unit_weight: float | None = None
    has_sigmas: bool = False  # Whether those weights are inverse variances, in the store's height unit.
    dropped: dict[str, int]  # the count for each reason
    classes: list[int] | None  # The fitted LAS classes.
    is_contours: bool = False  # whether the points were placed along --contour-lines
    soundings: bool = False  # whether the points are of a seabed, lake bed or river bed
    spacing: Spacing | None = None  # Format 1 stored none, so the `cloud` package estimates it.
    extent: Extent
    # The reference of the stored points: the store's, plus any fields that these inputs specify.
    reference: Reference = Reference()
    cropped_to: Extent | None = None  # the --bounds, if only the points near them were read
    grid: Grid | None = None  # Set if the input is a single raster.
    face_count: int = 0  # If the inputs are designs, the rows of the array "faces", which has nine columns.
    date: str | None = None  # ISO 8601
    accuracy: float | None = None  # standard deviation of a height
    priority: int = 0  # a higher number wins where surveys overlap
    batches: int = 1
    # After an append, the records of the directories that hold its points. The first is the original survey.
    segments: list[Survey] = Field(default_factory=list)

    def get_segments(self) -> list[Survey]:
        """Return a record for each directory that holds its points."""
        return self.segments or [self]

    @property
    def has_overlapping_lines(self) -> bool:
        """Whether any of its lines overlaps another, so that its offset was measured."""
        return bool(self.lines and self.lines.overlapping)

    @property
    def has_adjusted_lines(self) -> bool:
        """Whether line offsets are removed when its points are read."""
        return bool(self.lines and self.lines.adjusted)

    def get_array_path(self, name: str) -> str:
        """Return the store path of `name`: "sample", "fitted", "nonground", "water" or "excluded"."""
        stored_names = FORMAT_1_ARRAY_NAMES if self.format == 1 else {}
        return f"{self.folder}/{stored_names.get(name, name)}"

    def require_every_return(self, purpose: str) -> None:
        """Raise TerrafitError unless all returns were retained. `purpose` is text such as "The dsm layer"."""
        if not self.has_every_return:
            raise TerrafitError(
                f"{purpose} needs the heights of all returns, and the survey {self.name!r} was stored "
                f"without them. Ingest it again into the same store: `terrafit ingest STORE {self.inputs[0]}"
                f"{' ...' if self.inputs[1:] else ''}`, with the options that it had. Its fit is kept."
            )
