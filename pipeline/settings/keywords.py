"""Each Python call's keywords, for editors. `python docs/write_keywords.py` writes this."""

import datetime as dt
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict

lazy import xarray as xr


class FitKeywords(TypedDict, total=False):
    config: str | Path | None
    transform_accuracy: float | None
    crs: Any
    z_unit: str | None
    z_offset: float | str | Path | None
    classes: Sequence[int] | int | str | Literal["all"] | None
    classify: Literal["auto", "always", "never"] | bool | None
    model: str | Path | None
    soundings: Literal["auto", "yes", "no"] | bool | None
    columns: str | Sequence[str | int] | Mapping[str, str | int] | None
    adjust_lines: Literal["auto", "no"] | bool | None
    input_layer: str | None
    input_nodata: Sequence[float] | float | str | None
    chunk_size: int | None
    date: str | dt.date | None
    accuracy: float | None
    priority: int | None
    water: Any
    breaklines: Any
    coastline: Any
    contour_lines: Any
    height_field: str | None
    exclude: Any
    keep: Any
    basis: str | None
    centres: int | str | Path | None
    placement: Literal["rough", "even"] | None
    kernel: Literal["wendland", "gaussian", "matern32", "matern52"] | None
    polynomial: int | None
    resolution: float | None
    spacing: float | None
    smoothing: float | None
    tension: float | None
    outliers: Literal["drop", "keep"] | None
    tolerance: float | None
    tile_size: int | None
    bounds: Sequence[float] | None
    max_gap: float | None
    layers: Sequence[str] | str | None
    to_crs: Any
    like: str | Path | xr.DataArray | xr.Dataset | None
    clip: str | Path | None
    tiles: int | None
    tile_index: str | Path | None
    nodata: float | None
    shoal_safe: bool | None
    client: Any
    scheduler: str | None
    workers: int | None
    cluster: Mapping[str, Any] | None
    memory: int | str | None
    dashboard: str | None
    performance_report: str | Path | None
    overwrite: bool | None
    as_of: str | dt.date | None
    minus: str | float | dt.date | Path | xr.DataArray | None
    stable: Any
    interval: float | None
    base_contour: float | None
    index_every: int | None
    levels: Sequence[float] | float | str | None
    min_length: float | None
    simplify: float | None
    max_error: float | None


class OpenKeywords(TypedDict, total=False):
    config: str | Path | None
    resolution: float | None
    transform_accuracy: float | None
    bounds: Sequence[float] | None
    max_gap: float | None
    layers: Sequence[str] | str | None
    to_crs: Any
    like: str | Path | xr.DataArray | xr.Dataset | None
    clip: str | Path | None
    tiles: int | None
    tile_index: str | Path | None
    nodata: float | None
    shoal_safe: bool | None
    as_of: str | dt.date | None
    minus: str | float | dt.date | Path | xr.DataArray | None
    stable: Any
    client: Any
    scheduler: str | None
    workers: int | None
    cluster: Mapping[str, Any] | None
    memory: int | str | None
    dashboard: str | None
    performance_report: str | Path | None
    overwrite: bool | None
    interval: float | None
    base_contour: float | None
    index_every: int | None
    levels: Sequence[float] | float | str | None
    min_length: float | None
    simplify: float | None
    max_error: float | None


class ClassifyKeywords(TypedDict, total=False):
    config: str | Path | None
    transform_accuracy: float | None
    crs: Any
    z_unit: str | None
    classify: Literal["auto", "always", "never"] | bool | None
    model: str | Path | None
    soundings: Literal["auto", "yes", "no"] | bool | None
    columns: str | Sequence[str | int] | Mapping[str, str | int] | None
    input_layer: str | None
    chunk_size: int | None
    client: Any
    scheduler: str | None
    workers: int | None
    cluster: Mapping[str, Any] | None
    memory: int | str | None
    dashboard: str | None
    performance_report: str | Path | None


class PredictKeywords(TypedDict, total=False):
    config: str | Path | None
    crs: Any
    as_of: str | dt.date | None
    minus: str | float | dt.date | Path | xr.DataArray | None
    clip: str | Path | None
    shoal_safe: bool | None
    resolution: float | None
    transform_accuracy: float | None
    client: Any
    scheduler: str | None
    workers: int | None
    cluster: Mapping[str, Any] | None
    memory: int | str | None
    dashboard: str | None
    performance_report: str | Path | None


class DatasetKeywords(TypedDict, total=False):
    config: str | Path | None
    transform_accuracy: float | None
    to_crs: Any
    like: str | Path | xr.DataArray | xr.Dataset | None
    clip: str | Path | None
    shoal_safe: bool | None
    as_of: str | dt.date | None
    minus: str | float | dt.date | Path | xr.DataArray | None
    layers: Sequence[str] | str | None
    stable: Any
    client: Any
    scheduler: str | None
    workers: int | None
    cluster: Mapping[str, Any] | None
    memory: int | str | None
    dashboard: str | None
    performance_report: str | Path | None


class VolumeKeywords(TypedDict, total=False):
    config: str | Path | None
    as_of: str | dt.date | None
    stable: Any
    max_gap: float | None
    transform_accuracy: float | None
    client: Any
    scheduler: str | None
    workers: int | None
    cluster: Mapping[str, Any] | None
    memory: int | str | None
    dashboard: str | None
    performance_report: str | Path | None


class ProfileKeywords(TypedDict, total=False):
    config: str | Path | None
    as_of: str | dt.date | None
    minus: str | float | dt.date | Path | xr.DataArray | None
    clip: str | Path | None
    max_gap: float | None
    shoal_safe: bool | None
    resolution: float | None
    transform_accuracy: float | None
    client: Any
    scheduler: str | None
    workers: int | None
    cluster: Mapping[str, Any] | None
    memory: int | str | None
    dashboard: str | None
    performance_report: str | Path | None


class ContoursKeywords(TypedDict, total=False):
    config: str | Path | None
    base_contour: float | None
    index_every: int | None
    levels: Sequence[float] | float | str | None
    min_length: float | None
    simplify: float | None
    resolution: float | None
    transform_accuracy: float | None
    bounds: Sequence[float] | None
    max_gap: float | None
    to_crs: Any
    like: str | Path | xr.DataArray | xr.Dataset | None
    clip: str | Path | None
    shoal_safe: bool | None
    as_of: str | dt.date | None
    minus: str | float | dt.date | Path | xr.DataArray | None
    client: Any
    scheduler: str | None
    workers: int | None
    cluster: Mapping[str, Any] | None
    memory: int | str | None
    dashboard: str | None
    performance_report: str | Path | None
    overwrite: bool | None


class MeshKeywords(TypedDict, total=False):
    config: str | Path | None
    resolution: float | None
    transform_accuracy: float | None
    bounds: Sequence[float] | None
    max_gap: float | None
    to_crs: Any
    like: str | Path | xr.DataArray | xr.Dataset | None
    clip: str | Path | None
    as_of: str | dt.date | None
    client: Any
    scheduler: str | None
    workers: int | None
    cluster: Mapping[str, Any] | None
    memory: int | str | None
    dashboard: str | None
    performance_report: str | Path | None
    overwrite: bool | None


class ValidateKeywords(TypedDict, total=False):
    config: str | Path | None
    crs: Any
    z_offset: float | str | Path | None
    columns: str | Sequence[str | int] | Mapping[str, str | int] | None
    input_layer: str | None
    input_nodata: Sequence[float] | float | str | None
    classes: Sequence[int] | int | str | Literal["all"] | None
    chunk_size: int | None
    z_unit: str | None
    transform_accuracy: float | None
    accuracy: float | None
    client: Any
    scheduler: str | None
    workers: int | None
    cluster: Mapping[str, Any] | None
    memory: int | str | None
    dashboard: str | None
    performance_report: str | Path | None
    overwrite: bool | None


class WriteKeywords(TypedDict, total=False):
    config: str | Path | None
    resolution: float | None
    transform_accuracy: float | None
    bounds: Sequence[float] | None
    max_gap: float | None
    layers: Sequence[str] | str | None
    to_crs: Any
    like: str | Path | xr.DataArray | xr.Dataset | None
    clip: str | Path | None
    tiles: int | None
    tile_index: str | Path | None
    nodata: float | None
    shoal_safe: bool | None
    as_of: str | dt.date | None
    minus: str | float | dt.date | Path | xr.DataArray | None
    stable: Any
    client: Any
    scheduler: str | None
    workers: int | None
    cluster: Mapping[str, Any] | None
    memory: int | str | None
    dashboard: str | None
    performance_report: str | Path | None
    overwrite: bool | None
    max_error: float | None
    interval: float | None
    base_contour: float | None
    index_every: int | None
    levels: Sequence[float] | float | str | None
    min_length: float | None
    simplify: float | None
    crs: Any
    z_offset: float | str | Path | None
    columns: str | Sequence[str | int] | Mapping[str, str | int] | None
    input_layer: str | None
    input_nodata: Sequence[float] | float | str | None
    classes: Sequence[int] | int | str | Literal["all"] | None
    chunk_size: int | None
    z_unit: str | None
    accuracy: float | None


class UpdateKeywords(TypedDict, total=False):
    config: str | Path | None
    transform_accuracy: float | None
    crs: Any
    z_unit: str | None
    z_offset: float | str | Path | None
    classes: Sequence[int] | int | str | Literal["all"] | None
    classify: Literal["auto", "always", "never"] | bool | None
    model: str | Path | None
    soundings: Literal["auto", "yes", "no"] | bool | None
    columns: str | Sequence[str | int] | Mapping[str, str | int] | None
    adjust_lines: Literal["auto", "no"] | bool | None
    input_layer: str | None
    input_nodata: Sequence[float] | float | str | None
    chunk_size: int | None
    date: str | dt.date | None
    accuracy: float | None
    priority: int | None
    align: bool | None
    stable: Any
    water: Any
    breaklines: Any
    coastline: Any
    contour_lines: Any
    height_field: str | None
    exclude: Any
    keep: Any
    client: Any
    scheduler: str | None
    workers: int | None
    cluster: Mapping[str, Any] | None
    memory: int | str | None
    dashboard: str | None
    performance_report: str | Path | None


class WithdrawKeywords(TypedDict, total=False):
    config: str | Path | None
    client: Any
    scheduler: str | None
    workers: int | None
    cluster: Mapping[str, Any] | None
    memory: int | str | None
    dashboard: str | None
    performance_report: str | Path | None


class FoldKeywords(TypedDict, total=False):
    config: str | Path | None
    water: Any
    breaklines: Any
    coastline: Any
    contour_lines: Any
    height_field: str | None
    exclude: Any
    keep: Any
    basis: str | None
    centres: int | str | Path | None
    placement: Literal["rough", "even"] | None
    kernel: Literal["wendland", "gaussian", "matern32", "matern52"] | None
    polynomial: int | None
    resolution: float | None
    spacing: float | None
    smoothing: float | None
    tension: float | None
    outliers: Literal["drop", "keep"] | None
    tolerance: float | None
    tile_size: int | None
    client: Any
    scheduler: str | None
    workers: int | None
    cluster: Mapping[str, Any] | None
    memory: int | str | None
    dashboard: str | None
    performance_report: str | Path | None
