"""Inputs whose JSON nesting exceeds the parser's recursion limit."""

import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.pipeline.formats.support import (
    write_ept,
)
from tests.pipeline.support import compute_waves, get_cli_error, sample_randomly

POINTS = sample_randomly(compute_waves, 3000).round(3)


@pytest.fixture(params=[5000, 500_000])
def brackets(request):
    return "[" * request.param


@pytest.mark.parametrize("name", ["ept.json", "ept-hierarchy/0-0-0-0.json"])
def test_nested_ept_json_is_refused(tmp_path, brackets, name):
    path = write_ept(tmp_path / "set", POINTS)
    (path.parent / name).write_text(brackets)
    assert f"{name} is truncated, damaged" in get_cli_error(path)


def test_nested_geoparquet_metadata_is_refused(tmp_path, brackets):
    table = pa.table(dict(zip("xyz", POINTS.T, strict=True)), metadata={"geo": brackets})
    parquet.write_table(table, tmp_path / "a.parquet")
    assert "a.parquet is truncated, damaged" in get_cli_error(tmp_path / "a.parquet")


def test_nested_geojson_is_refused(tmp_path, brackets):
    (tmp_path / "a.geojson").write_text('{"type": "FeatureCollection", "features": ' + brackets)
    assert "a.geojson" in get_cli_error(tmp_path / "a.geojson")


def test_nested_zarr_metadata_is_refused(tmp_path, brackets):
    (tmp_path / "a.zarr").mkdir()
    (tmp_path / "a.zarr/zarr.json").write_text(brackets)
    assert "a.zarr" in get_cli_error(tmp_path / "a.zarr")
