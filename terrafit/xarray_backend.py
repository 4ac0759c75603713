"""`xarray.open_dataset(store, engine="terrafit")`. xarray imports this on any open, so it stays light."""

from collections.abc import Iterable
from typing import Any

import xarray as xr

lazy from pipeline.settings.operations import DATASET
lazy from pipeline.store.store import Store
lazy from pipeline.workflows.view import open_view


class TerrafitBackend(xr.backends.BackendEntrypoint):
    """The xarray engine "terrafit"."""

    description = "Open a fitted terrafit store as a grid. Keywords are those of `Surface.to_xarray`."
    open_dataset_parameters = ("filename_or_obj", "drop_variables")

    def open_dataset(
        self, filename_or_obj: Any, *, drop_variables: str | Iterable[str] | None = None, **settings: Any
    ) -> xr.Dataset:
        """Return the store `filename_or_obj` as a lazy Dataset, without `drop_variables`."""
        dataset = open_view(Store.open(filename_or_obj), DATASET.load_settings(settings))
        return dataset.drop_vars(drop_variables or [], errors="ignore")
