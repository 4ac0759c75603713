"""Compiled kernels are reused while their source, compiler and processor match."""

import os
import shutil
import subprocess
import sys

import pytest

from terrafit_support.kernel_cache import BUNDLE_DIRECTORY, list_supported_levels
from terrafit_support.source_stamp import compute_source_stamp

KERNEL_SOURCE = """
from terrafit_support.jit import exact_kernel
from sample.middle import FACTOR

@exact_kernel
def scaled(x):
    return FACTOR * x
"""
HIT_COUNT = "sum(scaled.stats.cache_hits.values())"
RUN_SCRIPT = f"from sample.kernel import scaled; print(scaled(1), {HIT_COUNT})"
OTHER_NUMBA = "import numba; numba.__version__ += '.1'"
SUPPORT_DIRECTORY = BUNDLE_DIRECTORY.parent

requires_v3 = pytest.mark.skipif("x86-64-v3" not in list_supported_levels(), reason="needs x86-64-v3")


@pytest.fixture
def package(tmp_path):
    directory = tmp_path / "first" / "sample"
    directory.mkdir(parents=True)
    files = {
        "__init__": "",
        "kernel": KERNEL_SOURCE,
        "middle": "from sample.far import FACTOR",
        "far": "FACTOR = 2",
    }
    for name, text in files.items():
        (directory / f"{name}.py").write_text(text)
    return directory


def run_python(package, code, **variables):
    """Run `code` in a new process beside `package`, with the environment `variables`."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    environment |= {"PYTHONPATH": str(SUPPORT_DIRECTORY.parent), **variables}
    command = [sys.executable, "-B", "-c", code]
    result = subprocess.run(command, cwd=package.parent, env=environment, text=True, capture_output=True)
    assert result.returncode == 0, result.stderr
    return result


def run_kernel(package, setup_code="", **variables):
    """Return the kernel's result in a new process, and whether it came from the cache."""
    return tuple(map(int, run_python(package, f"{setup_code}\n{RUN_SCRIPT}", **variables).stdout.split()))


def bundle_kernels(package, code):
    """Copy `terrafit_support` beside `package`, and bundle in it what `code` compiles for x86-64-v3."""
    support_copy = package.parent / SUPPORT_DIRECTORY.name
    shutil.copytree(SUPPORT_DIRECTORY, support_copy, ignore=shutil.ignore_patterns("__pycache__"))
    run_python(package, code, NUMBA_CPU_NAME="x86-64-v3", NUMBA_CPU_FEATURES="")
    (package / "__pycache__").rename(support_copy / BUNDLE_DIRECTORY.name)


def test_copied_cache_is_reused_until_a_transitive_import_changes(package, tmp_path):
    assert run_kernel(package) == (2, False)
    copy = shutil.copytree(package, tmp_path / "second" / "sample", copy_function=shutil.copy)
    assert run_kernel(copy) == (2, True)
    (copy / "far.py").write_text("FACTOR = 3")
    assert run_kernel(copy) == (3, False)


def test_an_edit_deletes_the_stale_file(package):
    run_kernel(package)
    [stale_path] = package.rglob("*.nbc")
    (package / "far.py").write_text("FACTOR = 3")
    run_kernel(package)
    [current_path] = package.rglob("*.nbc")
    assert current_path != stale_path


def test_a_damaged_file_is_replaced(package):
    run_kernel(package)
    [path] = package.rglob("*.nbc")
    path.write_bytes(path.read_bytes()[:1000])
    assert [run_kernel(package), run_kernel(package)] == [(2, False), (2, True)]


def test_a_cache_that_names_a_moved_type_is_compiled_again(package):
    code = "from sample.kernel import scaled; from sample.{} import Pair; print(scaled(Pair(1, 2)), {})"
    (package / "kernel.py").write_text(KERNEL_SOURCE.replace("FACTOR * x", "FACTOR"))
    (package / "old.py").write_text("import collections; Pair = collections.namedtuple('Pair', 'a b')")
    assert run_python(package, code.format("old", HIT_COUNT)).stdout == "2 0\n"
    (package / "old.py").rename(package / "new.py")
    assert run_python(package, code.format("new", HIT_COUNT)).stdout == "2 0\n"


def test_a_new_kernel_can_call_a_cached_one(package):
    run_kernel(package)
    setup_code = "import numba, sample.kernel as k; print(numba.njit(lambda x: k.scaled(x) + 1)(20))"
    assert run_kernel(package, setup_code) == (41, 2, True)


def test_closures_of_one_function_have_separate_files(package):
    (package / "factory.py").write_text(
        "from terrafit_support.jit import exact_kernel\n"
        "def make_kernel(factor): return exact_kernel(lambda x: factor * x)"
    )
    code = f"from sample.factory import *; scaled = make_kernel({{}}); print(scaled(1), {HIT_COUNT})"
    outputs = [run_python(package, code.format(factor)).stdout for factor in (2, 3, 2)]
    assert outputs == ["2 0\n", "3 0\n", "2 1\n"]


@pytest.mark.parametrize(
    "setup_code",
    [
        "import numba.core.caching as c, numba.core.ccallback; del c.FunctionCache",
        "from numba.core.compiler import CompileResult; del CompileResult._reduce",
        "from numba.core.codegen import CPUCodegen; del CPUCodegen.magic_tuple",
    ],
)
def test_a_kernel_runs_without_numbas_private_interfaces(package, setup_code):
    assert run_kernel(package, setup_code) == (2, False)
    assert not list(package.rglob("*.nbc"))


def test_a_cached_kernel_runs_without_numbas_private_loader(package):
    run_kernel(package)
    setup_code = "from numba.core.compiler import CompileResult; del CompileResult._rebuild"
    assert run_kernel(package, setup_code) == (2, False)


def test_a_read_only_package_compiles_once_into_the_user_cache(package, tmp_path):
    (package / "__pycache__").touch()  # Permissions would not stop root from writing.
    user_cache = str(tmp_path / "user_cache")
    results = [run_kernel(package, XDG_CACHE_HOME=user_cache, HOME=user_cache) for _ in range(2)]
    assert results == [(2, False), (2, True)]


@requires_v3
def test_a_bundle_loads_only_with_its_processor_compiler_and_source(package, tmp_path):
    bundle_kernels(package, RUN_SCRIPT)
    installed = shutil.copytree(package.parent, tmp_path / "site-packages", copy_function=shutil.copy)
    package = installed / package.name
    # No cache is writable, so a hit can only come from the bundle.
    (package / "__pycache__").touch()
    variables = dict.fromkeys(["XDG_CACHE_HOME", "HOME"], str(package / "__pycache__"))
    assert run_kernel(package, **variables) == (2, True)
    assert run_kernel(package, NUMBA_ENABLE_AVX="0", **variables) == (2, False)
    assert run_kernel(package, OTHER_NUMBA, **variables) == (2, False)
    (package / "far.py").write_text("FACTOR = 3")
    assert run_kernel(package, **variables) == (3, False)


@requires_v3
@pytest.mark.skipif(os.process_cpu_count() < 2, reason="needs two cores")
@pytest.mark.slow
def test_an_unusable_bundle_is_compiled_again_by_other_processes(package):
    type_names = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
    values = ", ".join(f"np.{name}(1)" for name in type_names)
    call_all = f"""
import numpy as np
from sample.kernel import scaled
print(sum(scaled((value,) * length) for value in [{values}] for length in (1, 2, 3)), {HIT_COUNT})
"""
    (package / "kernel.py").write_text(KERNEL_SOURCE.replace("FACTOR * x", "FACTOR * len(x)"))
    bundle_kernels(package, call_all)
    first, second = (run_python(package, call_all, NUMBA_ENABLE_AVX="0") for _ in range(2))
    assert first.stdout == second.stdout == "96 24\n"
    assert "Compiling" in first.stderr and not second.stderr


def test_a_stamp_does_not_follow_imports_of_libraries(package):
    (package / "middle.py").write_text("import library")
    (package.parent / "library.py").write_text("VERSION = 1")
    before = compute_source_stamp(str(package / "kernel.py"), "sample.kernel")
    (package.parent / "library.py").write_text("VERSION = 20")
    assert compute_source_stamp(str(package / "kernel.py"), "sample.kernel") == before


@pytest.mark.parametrize(
    "statement",
    [
        "import os, sample.far as far",
        "from sample import (\n    kernel,  # (a cycle)\n    far,\n)",
        "from . import far",
        "from .far import FACTOR",
        "lazy from sample.far import FACTOR",
    ],
)
def test_every_form_of_import_is_followed(package, statement):
    (package / "middle.py").write_text(statement)
    before = compute_source_stamp(str(package / "kernel.py"), "sample.kernel")
    (package / "unused.py").write_text("FACTOR = 30")
    assert compute_source_stamp(str(package / "kernel.py"), "sample.kernel") == before
    (package / "far.py").write_text("FACTOR = 30")
    assert compute_source_stamp(str(package / "kernel.py"), "sample.kernel") != before
