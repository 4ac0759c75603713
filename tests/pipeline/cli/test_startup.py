"""The start-up optimizations do not change the command's results."""

import subprocess
import sys

import laspy
import lazrs
import pytest
from numpy.testing import assert_allclose

from pipeline.formats import laz_chunks
from tests.pipeline.support import (
    compute_waves,
    grid_points,
    read_heights,
    read_points,
    sample_randomly,
    write_las,
)


def run_python(code, *arguments):
    return subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True)


def run_cli_process(*arguments):
    return run_python("from pipeline.cli import main; main()", *arguments)


@pytest.fixture
def laz_path(tmp_path):
    return write_las(tmp_path / "a.laz", sample_randomly(compute_waves, 170_000, noise=0.02))


@pytest.mark.parametrize(("max_bytes", "prefetched_count"), [(1000, 0), (3_100_000, 2), (9_000_000, 4)])
def test_reader_uses_prefetched_chunks_and_decompresses_the_rest(laz_path, max_bytes, prefetched_count):
    code = f"""
from pipeline.formats import read_ahead
read_ahead.MAX_PREFETCH_BYTES = {max_bytes}
read_ahead.start_prefetch(["-o", "missing.laz", {str(laz_path.parent)!r}])
for prefetcher in read_ahead._prefetchers: prefetcher._decoder.wait()
import laspy
from pipeline.formats import las
from tests.pipeline.support import read_points
remaining, decompress = [], las.decompress_chunks
las.decompress_chunks = lambda *arguments: (remaining.extend(arguments[2]), decompress(*arguments))
assert (read_points({str(laz_path)!r}, chunk_size=100_000) == laspy.read({str(laz_path)!r}).xyz).all()
print(4 - len(remaining))
"""
    result = run_python(code)
    assert (result.stdout.strip(), result.stderr) == (str(prefetched_count), "")


def test_subprocess_and_in_process_rasters_match(laz_path):
    assert run_cli_process("run", laz_path, "-o", laz_path.with_name("b.tif")).returncode == 0
    # Two processes may compile a kernel differently, which can change the last bit of a height.
    assert_allclose(read_heights(laz_path.with_name("b.tif")), grid_points(laz_path)[0], rtol=2**-23)


def test_default_run_imports_no_unused_library(laz_path):
    code = "import atexit, sys, pipeline.cli as c; atexit.register(lambda: print(*sys.modules)); c.main()"
    imported = set(
        run_python(code, "run", laz_path, "-o", laz_path.with_name("b.tif")).stdout.splitlines()[-1].split()
    )
    assert "rasterio" in imported
    assert not imported & {"dask", "pandas", "scipy.ndimage", "scipy.spatial", "shapely", "zarr"}


@pytest.mark.parametrize("byte_count", [0, 100, 200_000])
def test_damaged_file_gives_one_error_line(laz_path, byte_count):
    laz_path.write_bytes(laz_path.read_bytes()[:byte_count])
    result = run_cli_process("run", laz_path, "-o", laz_path.with_name("b.tif"))
    assert result.returncode == 1 and result.stderr.startswith("Error:") and result.stderr.count("\n") == 1


def test_the_command_starts_after_its_modules_were_imported():
    result = run_python("import pipeline.cli.app; pipeline.cli.main()", "--help")
    assert result.returncode == 0 and "Usage:" in result.stdout


def test_signal_during_imports_exits_without_output():
    result = run_python("""
import signal, sys
sys.addaudithook(lambda event, args: event == "import" and args[0] == "typer" and signal.raise_signal(15))
from pipeline.cli import main
main()
""")
    assert (result.returncode, result.stderr) == (128 + 15, "")


def test_decompression_does_not_hold_the_gil(laz_path, monkeypatch):
    """The calling process never enters lazrs's decoder, which would hold the GIL."""
    expected = laspy.read(laz_path).xyz
    monkeypatch.setattr(lazrs, "decompress_points_with_chunk_table", None)
    assert (read_points(laz_path) == expected).all()


def test_a_killed_decoder_is_not_reported_as_a_damaged_file(laz_path, monkeypatch):
    def start_and_kill(*arguments, start=laz_chunks.start_decoder):
        (decoder := start(*arguments)).kill()
        return decoder

    monkeypatch.setattr(laz_chunks, "start_decoder", start_and_kill)
    with pytest.raises(ChildProcessError, match="status -9"):
        read_points(laz_path)
