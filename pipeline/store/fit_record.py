"""The manifest's record of a fit: its frozen parameters, zones, conditioning and index of tiles."""

from typing import Any

from pydantic import Field, field_validator

from pipeline.store.record import Extent, Record


class Condition(Record):
    """Estimated 2-norm condition numbers of penalised normal equations, before and after scaling."""

    unscaled: float
    scaled: float
    of: str  # A description of the equations.

    @classmethod
    def from_estimates(cls, unscaled: float, scaled: float, of: str) -> Condition:
        """Round `unscaled` and `scaled` to an estimate's two significant digits. `of` names the equations."""
        return cls(unscaled=float(f"{unscaled:.2g}"), scaled=float(f"{scaled:.2g}"), of=of)


class FitParameters(Record):
    """The parameters of one lattice. A store's first fit freezes those that suit most of its points."""

    origin: tuple[float, float]
    plane: tuple[float, float, float]  # height at the origin, then slopes in x and y
    spacing: float
    smoothing: float
    step_smoothing: float  # The smoothing beside walls and cliffs, which the tuning sample may not include.
    tension: float
    # The tension of the trend that `tension` pulls towards, or None if that trend is the plane.
    gap_tension: float | None = None
    noise: float  # The standard deviation of the heights about local planes, where the smoothing was tuned.
    # Smoothing is proportional to the local noise variance raised to these powers: the first where the local
    # noise is below `noise`, and the second where it is above.
    noise_powers: tuple[float, float] = (0.85, 0.85)
    tolerance: float  # in height units
    tile_size: int
    halo: int
    point_spacing: float
    resolution: float
    requested: dict[str, Any]  # The settings from which these parameters were selected.

    @field_validator("requested")
    @classmethod
    def _add_missing_settings(cls, requested: dict[str, Any]) -> dict[str, Any]:
        """Add the `outliers` setting if it is missing. Format 1 always dropped outliers."""
        return {"outliers": "drop"} | requested


class Zone(Record):
    """A region of roughly uniform point spacing, and the lattice that is fitted there.

    The coarsest zone's lattice covers the whole extent. Each finer one is a correction to those before it.
    """

    frame: FitParameters  # has the origin of the store's frame
    level: int | None = None  # The point spacing is about 2^level times that of the store's frame.
    points: int = 0
    # The accuracy of a survey of weight 1 in this zone, or None to use the manifest's.
    unit_accuracy: float | None = None
    # The extent of a sample of the zone's points, in map units. None for the main zone.
    bounds: Extent | None = None
    # A sample of the points' (x, y), for hold-out fits.
    sample: list[tuple[float, float]] = Field(default_factory=list)
    cells: str | None = None  # the name under summaries/ of the cells that it covers, unless it covers all
    extent: Extent | None = None  # The extent of its correction, in the lattice units of the store's frame.
    top_level: int = 1
    pages: dict[str, str]


class BufferedSurvey(Record):
    """A survey that is represented by shards, except in the tiles that have since been fitted with it."""

    scale: int  # the shard spacing is the frame's point spacing times 2^scale
    folded_tiles: list[tuple[int, int]] = Field(default_factory=list)


class FitRecord(Record):
    """The index of a fitted surface's stored parts, and summary statistics."""

    # The functions that the coefficients multiply. Other functions or another layout need another name.
    basis: str = "lattice"
    surveys: list[str]  # the ids of the fitted surveys
    top_level: int  # the coarsest level of tiles
    pages: dict[str, str]  # the hash of each page of the tile index, by its position
    zones: list[Zone] = Field(default_factory=list)  # from coarse to fine, if there are several
    buffered: dict[str, BufferedSurvey] = Field(default_factory=dict)
    packs: dict[str, str] = Field(default_factory=dict)  # by "scale,column,row"
    stiffness: dict[int, float] = Field(default_factory=dict)  # the LS-SVM's C for each scale
    folded: bool = True  # false once an update has left work for the next fit
    tiles: int  # The number of tiles in the finest level.
    centres: int
    iterations: int  # The largest iteration count of any tile's solve.
    residual: float  # the RMS of the fitted points about the surface
    blunders: int = 0  # The number of excluded outliers.
    condition: Condition | None = None
    # The record of a basis other than the lattice: its selected settings, and its internal state.
    choices: dict[str, Any] = Field(default_factory=dict)
    state: dict[str, Any] = Field(default_factory=dict)
