"""An inaccessible directory gives a permission error, and is never skipped silently."""

import os
import shutil
import subprocess

import pytest

from tests.pipeline.servers import TERRAFIT
from tests.pipeline.support import compute_plane, sample_regularly, write_npy

# Root bypasses directory permissions unless it drops these capabilities.
UNPRIVILEGED_PREFIX = ("setpriv", "--bounding-set=-dac_override,-dac_read_search", "--inh-caps=-all")
UNPRIVILEGED_PREFIX = UNPRIVILEGED_PREFIX if os.geteuid() == 0 else ()
pytestmark = pytest.mark.skipif(
    bool(UNPRIVILEGED_PREFIX) and not shutil.which("setpriv"),
    reason="root needs setpriv to drop its capabilities",
)


@pytest.mark.parametrize(
    ("mode", "command"),
    [
        (0o644, "run survey -o a.tif"),
        (0o644, "run links/* -o a.tif"),
        (0o644, "run survey/*/day/*.npy -o a.tif"),
        (0o111, "run survey/**/*.npy -o a.tif"),
        (0o000, "run survey/south/day/a.npy -o a.tif"),
        (0o000, "run survey/north -o a.tif --exclude survey/south/pit.gpkg"),
        (0o000, "run survey/north -o a.tif --z-offset survey/south/offset.tif"),
        (0o000, "run survey/north -o survey/south/day/a.tif"),
        (0o000, "run survey/south/job.toml"),
        (0o000, "info survey/south/site"),
    ],
)
def test_error_names_inaccessible_directory(tmp_path, mode, command):
    (tmp_path / "links").mkdir()
    for name in ("north", "south"):
        (directory := tmp_path / "survey" / name / "day").mkdir(parents=True)
        (tmp_path / "links" / f"{name}.npy").symlink_to(
            write_npy(directory / "a.npy", sample_regularly(compute_plane))
        )
    (restricted_directory := tmp_path / "survey/south").chmod(mode)
    program = *UNPRIVILEGED_PREFIX, *TERRAFIT
    result = subprocess.run([*program, *command.split()], cwd=tmp_path, capture_output=True, text=True)
    restricted_directory.chmod(0o755)
    assert result.returncode == 1 and result.stderr.count("\n") == 1
    assert "Permission denied" in result.stderr and "south" in result.stderr
