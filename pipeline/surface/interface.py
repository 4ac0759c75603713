"""The interface of every basis. Code outside `surface` depends on nothing else of a basis."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import ClassVar, Literal

import numpy as np

from pipeline.errors import TerrafitError
from pipeline.settings import Settings
from pipeline.spatial.boxes import Box
from pipeline.spatial.raster import select_grid_xy
from pipeline.store.files import Files
from pipeline.store.fit_record import FitRecord
from pipeline.store.manifest import Manifest
from pipeline.store.survey import Survey
lazy from pipeline.runtime.engine import Engine

UpdateMethod = Literal["auto", "shards", "refit"]


class Term(ABC):
    """One term of the sum that forms a surface: the lattice, scattered centres or shards.

    Coordinates are in map units from the frame's origin, and heights have the store's unit and sign.
    """

    @abstractmethod
    def evaluate(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return a new array of the term's heights at finite `x` and `y`, of shape (n,)."""

    def evaluate_grid(self, x: np.ndarray, y: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """Return heights[row, column] at the sorted `y[row]` and `x[column]`. Only `mask` is valid."""
        heights = np.zeros(mask.shape)
        heights[mask] = self.evaluate(*select_grid_xy(x, y, mask))
        return heights

    def evaluate_coarsely(self, x: np.ndarray, y: np.ndarray, cell_size: float) -> np.ndarray:  # noqa: ARG002
        """Return `evaluate(x, y)`, optionally without detail that is finer than `cell_size` map units."""
        return self.evaluate(x, y)

    def read_blunders(self) -> np.ndarray:
        """Return the (n, 3) points that the term excluded as outliers, in the store's coordinates."""
        return np.empty((0, 3))


class Overlay(ABC):
    """A local override of the sum of the terms: breaklines or water.

    `x` and `y` have shape (n,) and are in map units. Heights have the store's unit and sign.
    """

    @property
    @abstractmethod
    def boxes(self) -> np.ndarray:
        """Rows of (west, south, east, north). The overlay has no effect outside them."""

    @abstractmethod
    def update_heights(self, x: np.ndarray, y: np.ndarray, heights: np.ndarray) -> None:
        """Apply the overlay in place to `heights` at `x` and `y`."""

    @abstractmethod
    def update_deviations(self, x: np.ndarray, y: np.ndarray, deviations: np.ndarray) -> None:
        """Apply the overlay in place to the standard `deviations` at `x` and `y`."""

    def mask_affected_cells(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return a mask of the grid cells at `y[row]` and `x[column]` that lie in any of `boxes`."""
        mask = np.zeros((len(y), len(x)), bool)
        for west, south, east, north in self.boxes[
            Box(x.min(), y.min(), x.max(), y.max()).intersects(self.boxes)
        ]:
            mask[np.ix_((y >= south) & (y <= north), (x >= west) & (x <= east))] = True
        return mask


class Basis(ABC):
    """A type of surface: how it is fitted to a store's surveys, and which terms the fit has."""

    description: ClassVar[str]  # Completes "This surface is fitted on ...".
    supports_holdout_fits: ClassVar[bool] = False  # Uncertainty estimates must refit small windows.

    def validate_settings(self, settings: Settings) -> None:  # noqa: B027 (most settings suit any basis)
        """Raise TerrafitError if the basis does not support `settings`, before any point is read."""

    @abstractmethod
    def fit(
        self, engine: Engine, files: Files, manifest: Manifest, region: Box | None, output_files: Files
    ) -> FitRecord:
        """Fit all surveys of `manifest`, whose points are in `files`, and write the result to `output_files`.

        `manifest` has fit parameters. Any existing fit in it uses them and may be reused. If `region`, a box
        in map units, is given, the surface need only be valid inside it.
        """

    @abstractmethod
    def load_terms(self, files: Files, manifest: Manifest) -> list[Term]:
        """Return the terms of the fit in `manifest`, which is stored in `files`."""

    @abstractmethod
    def list_referenced_paths(self, files: Files, fits: Iterable[FitRecord]) -> set[str]:
        """Return the directories and files in `files` that `fits` reference, which must not be deleted."""

    def check_updatable(self, files: Files) -> None:
        """Raise TerrafitError unless the store in `files` can be updated locally."""
        raise TerrafitError(
            f"The store {files.root} is fitted on {self.description}, which cannot be updated locally. "
            "Add the survey with `terrafit ingest`, then run `terrafit fit`."
        )

    def add_survey(
        self,
        get_engine: Callable[[], Engine],
        files: Files,
        manifest: Manifest,
        survey: Survey,  # noqa: ARG002
        method: UpdateMethod,  # noqa: ARG002
    ) -> FitRecord:
        """Return the fit updated by `method` with `survey`, which `manifest` already lists.

        `get_engine` starts Dask, and is called only if necessary. By default all surveys are refitted.
        """
        return self.fit(get_engine(), files, manifest, None, files)

    def remove_survey(
        self,
        get_engine: Callable[[], Engine],
        files: Files,
        manifest: Manifest,
        survey: Survey,  # noqa: ARG002
    ) -> FitRecord:
        """Return the fit without `survey`, which `manifest` no longer lists."""
        return self.fit(get_engine(), files, manifest, None, files)
