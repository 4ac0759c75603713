"""Terrain surfaces from point clouds: `fit` points or `open` a store, and get a `Surface`.

The main names of the `lssvm` and `conditioning` libraries are here too.
"""

from typing import TYPE_CHECKING, Any

import conditioning
import lssvm
from pipeline import __version__ as __version__
from pipeline.errors import DamagedStoreError, TerrafitError, TerrafitNotice

# Numba, Dask and Zarr take a second to import, so `import terrafit` does not wait for them.
lazy from pipeline.api import Surface, classify, fit, open

if TYPE_CHECKING:
    from conditioning import *  # noqa: F403
    from lssvm import *  # noqa: F403

__all__ = ["DamagedStoreError", "Surface", "TerrafitError", "TerrafitNotice", "classify", "fit", "open"]
__all__ += conditioning.__all__
__all__ += lssvm.__all__


def __getattr__(name: str) -> Any:
    # Each library imports a name's module on first access.
    for library in (conditioning, lssvm):
        if name in library.__all__:
            return getattr(library, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
