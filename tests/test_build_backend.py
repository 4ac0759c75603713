"""The build backend, on a copy of the project that has one kernel."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from terrafit_support.kernel_cache import CPU_LEVELS, list_supported_levels

ROOT = Path(__file__).parents[1]
KERNEL_SOURCE = """
from terrafit_support.jit import exact_kernel

@exact_kernel
def double(x):
    return 2 * x
"""


@pytest.fixture
def project(tmp_path):
    directory = tmp_path / "project"
    ignore_caches = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "terrafit_support", directory / "terrafit_support", ignore=ignore_caches)
    (directory / "terrafit_support/sample.py").write_text(KERNEL_SOURCE)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, directory)
    backend = (ROOT / "build_kernels.py").read_text(encoding="utf-8")
    assert backend.endswith("    run_workload()\n")
    workload = "from terrafit_support.sample import double; double(1)\n"
    (directory / "build_kernels.py").write_text(backend.removesuffix("run_workload()\n") + workload, "utf-8")
    return directory


def run_python(directory, code):
    return subprocess.check_output([sys.executable, "-c", code], cwd=directory, text=True).strip()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or not list_supported_levels(), reason="needs Linux on x86-64-v3")
def test_an_installed_wheel_loads_its_kernel_without_compiling(project, tmp_path):
    name = run_python(project, "import build_kernels; print(build_kernels.build_wheel('dist'))")
    assert name.endswith("-linux_x86_64.whl")
    with zipfile.ZipFile(project / "dist" / name) as wheel:
        wheel.extractall(installed := tmp_path / "site-packages")
    assert len(list(installed.rglob("*.nbc"))) == len(CPU_LEVELS)
    code = "from terrafit_support.sample import double; print(double(4), len(double.stats.cache_hits))"
    assert run_python(installed, code) == "8 1"


def test_only_a_wheel_build_requires_the_projects_dependencies(project):
    code = "import build_kernels; print(build_kernels.get_requires_for_build_{}())"
    assert "numba" in run_python(project, code.format("wheel"))
    assert "numba" not in run_python(project, code.format("editable"))
