"""PLY files, .npy files, and laspy's clouds in memory."""

import laspy
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pipeline.formats.inputs import open_sources
from pipeline.settings import Settings
from terrafit import TerrafitError
from tests.pipeline.formats.support import (
    write_ply,
)
from tests.pipeline.support import compute_plane, read_points, sample_randomly, write_las, write_npy

POINTS = sample_randomly(compute_plane, 1000).round(3)
PLY_FORMATS = ["ascii", "binary_little_endian", "binary_big_endian"]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("ply_format", PLY_FORMATS)
def test_ply_gives_its_vertices(tmp_path, ply_format, newline):
    path = write_ply(tmp_path / "a.ply", POINTS, ply_format, newline)
    assert_array_equal(read_points(path, chunk_size=300), POINTS)
    (source,) = open_sources(path, Settings())
    assert source.is_cloud and set(next(source.chunks[0].read()).classes) == {2}


@pytest.mark.parametrize("ply_format", PLY_FORMATS)
@pytest.mark.parametrize("byte_count", [40, 9000])
def test_a_truncated_ply_is_refused(tmp_path, ply_format, byte_count):
    path = write_ply(tmp_path / "a.ply", POINTS, ply_format)
    path.write_bytes(path.read_bytes()[:byte_count])
    with pytest.raises(TerrafitError, match=r"a\.ply is truncated"):
        read_points(path)


def test_las_data_is_read_like_its_file(tmp_path):
    cloud = laspy.read(write_las(tmp_path / "a.laz", POINTS))
    assert_allclose(read_points([cloud[:400], cloud[400:]], chunk_size=300), POINTS, rtol=0, atol=1e-6)
    (memory_source,), (file_source,) = (
        open_sources(source, Settings()) for source in (cloud, tmp_path / "a.laz")
    )
    assert (
        memory_source.reference == file_source.reference
        and memory_source.is_cloud
        and memory_source.has_classes
    )


@pytest.mark.parametrize("dtype", ["<f8", ">f8", "<i4"])
@pytest.mark.parametrize("order", "CF")
def test_npy_chunks_do_not_reparse_header(tmp_path, dtype, order):
    points = POINTS.astype(dtype, order=order)
    path = write_npy(tmp_path / "a.npy", points)
    (source,) = open_sources(path, Settings(chunk_size=300))
    with path.open("r+b") as file:
        file.write(bytes(64))
    assert_array_equal(np.vstack([next(chunk.read()).points for chunk in source.chunks]), points)
