"""How the surface is fitted."""

import os
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, ValidationInfo, field_validator

from pipeline.paths.presence import is_file
from pipeline.settings.base import Positive, SettingsGroup

MIN_CENTRES, MAX_CENTRES = 4, 20_000
KernelName = Literal["wendland", "gaussian", "matern32", "matern52"]


def estimate_matrix_gigabytes(centre_count: int) -> float:
    """Return the size in GB of the dense normal matrix of `centre_count` centres."""
    return 8e-9 * centre_count**2


def check_centre_count(count: int) -> None:
    """Raise ValueError unless `count` is from MIN_CENTRES to MAX_CENTRES."""
    if count < MIN_CENTRES:
        raise ValueError(f"a surface needs at least {MIN_CENTRES} centres")
    if count > MAX_CENTRES:
        raise ValueError(
            f"{count:,} centres need a matrix of {estimate_matrix_gigabytes(count):,.1f} GB in memory, and "
            f"the limit is {MAX_CENTRES:,} centres. Give fewer, or use --basis lattice, which has no limit"
        )


class BasisSettings(SettingsGroup):
    """Which basis is fitted, and the choices that only scattered centres have."""

    basis: str = Field(  # A key of BASES in surface/bases.py.
        "lattice", description="Where the RBF centres lie: on a lattice, or scattered."
    )
    centres: int | Path | None = Field(
        None,
        description="The number of scattered centres, or a file of their x and y. "
        "Default: one for 16 points, up to 2,000.",
    )
    placement: Literal["rough", "even"] | None = Field(
        None, description="Put scattered centres where it is rough (the default), or spread them: even."
    )
    kernel: KernelName | None = Field(
        None, description="Of scattered centres: wendland (the default), gaussian, matern32 or matern52."
    )
    polynomial: int | None = Field(
        None, ge=0, le=3, description="Degree of the polynomial beside scattered centres. Default: 1."
    )

    @field_validator("centres", mode="before")
    @classmethod
    def _parse_count_or_file(cls, value: Any) -> Any:
        if value is None:
            return None
        if isinstance(value, str | os.PathLike) and is_file(path := Path(value).expanduser()):
            return path.resolve()
        try:
            count = int(str(value).replace(",", ""))
        except ValueError:
            raise ValueError("it is neither a whole number nor the name of a file") from None
        check_centre_count(count)
        return count

    @field_validator("centres", "placement", "kernel", "polynomial")
    @classmethod
    def _check_basis_is_scattered(cls, value: Any, info: ValidationInfo) -> Any:
        if value is not None and info.data.get("basis") == "lattice":
            raise ValueError("it applies to scattered centres only. Add --basis scattered")
        if value and info.field_name == "placement" and isinstance(info.data.get("centres"), Path):
            raise ValueError("the file of centres already places them")
        return value


class FitSettings(BasisSettings):
    """How the surface is fitted."""

    resolution: Positive | None = Field(
        None, description="Cell size in map units. Default: the point spacing, rounded to 1, 2 or 5 x 10^n."
    )
    spacing: Positive | None = Field(
        None, description="Distance between RBF centres in map units. Default: chosen from the data."
    )
    smoothing: float | None = Field(
        None, ge=1e-6, le=1e6, description="Weight of the bending penalty. Default: chosen from the data."
    )
    tension: float | None = Field(
        None,
        ge=0,
        le=1e6,
        description="Stretching penalty over bending penalty. Default: chosen from the data.",
    )
    outliers: Literal["drop", "keep"] = Field(
        "drop",
        description="Leave spikes, pits and runs of lost soundings out of the fit, or keep every point.",
    )
    tolerance: float = Field(
        0.05,
        ge=1e-8,
        le=1,
        description="Stop solving when a step is this fraction of the noise, at the points.",
    )
    tile_size: int = Field(512, ge=64, le=2048, multiple_of=16, description="A tile's side, in centres.")
