"""An output that GDAL cannot finish raises an error, at whichever offset the disk becomes full."""

import resource
from contextlib import contextmanager

import numpy as np
import pytest

import terrafit
from tests.pipeline.support import compute_waves, invoke_cli, run_cli, sample_regularly


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    terrafit.fit(
        sample_regularly(compute_waves),
        path := tmp_path_factory.mktemp("waves") / "store",
        crs=32610,
        resolution=1,
    )
    return path


@contextmanager
def limit_file_size(byte_count):
    """Make writes beyond `byte_count` fail. Python ignores the SIGXFSZ that comes with the error."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("name", ["a.bag", "a.gpkg", "a.geojson", "a.shp"])
def test_a_truncated_output_is_refused(store, tmp_path, name):
    command = ["grid", store] if name == "a.bag" else ["contours", store, "--interval", 0.25]
    run_cli(*command, "-o", path := tmp_path / name)
    size, files = path.stat().st_size, {file: file.read_bytes() for file in tmp_path.iterdir()}
    for limit in np.linspace(0, size - 200, 12, dtype=int):
        with limit_file_size(limit):
            result = invoke_cli(*command, "-o", path, "--overwrite")
        assert result.exit_code == 1 and f"Cannot write {path}" in result.stderr, limit
        assert {file: file.read_bytes() for file in tmp_path.iterdir()} == files
