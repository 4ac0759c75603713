"""Compiles the kernels ahead of their use. `python build_kernels.py` does so for a checkout.

This is also the build backend: Hatchling, with a hook that bundles the compiled kernels in a wheel. Kernels
and their signatures are found by running `WORKLOAD`. The module imports only the standard library at its top,
because an editable install has no dependencies yet, and a checkout may have no Hatchling.
"""

import io
import os
import platform
import subprocess
import sys
import tempfile
import tomllib
import warnings
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import chdir, redirect_stderr, redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent
_SOUNDING_FLAGS = "--crs EPSG:6339+5866 --z-offset dredging/separation.tif"
_LAYERS = "elevation,uncertainty,count,slope,aspect,hillshade,survey"
# Independent jobs, each a sequence of commands on the demo's data. The longest are first.
WORKLOAD = [
    [
        "classify survey.laz -o classified.laz --height-above-ground",
        "run classified.laz -o streamed.tif --resolution 0.25",
        "run classified.laz -o farm.tif --store farm --layers elevation,dsm,chm",
        "contours farm -o farm.gpkg --interval 0.5",
        "contours farm -o farm.dxf --interval 0.5 --simplify 0.1",
    ],
    [
        f"run dredging/before.csv -o before.tif --store channel --date 2024-03-04 {_SOUNDING_FLAGS}",
        f"update channel dredging/crossline.csv --date 2024-04-01 --method shards {_SOUNDING_FLAGS}",
        f"grid channel -o shards.tif --layers {_LAYERS}",
        f"update channel dredging/after.csv --date 2024-04-19 {_SOUNDING_FLAGS}",
        "volume channel --minus before --clip dredging/channel.gpkg",
        "grid channel -o after.bag --shoal-safe",
        "contours channel -o depths.gpkg --levels 6,8,10 --shoal-safe",
    ],
    [
        "run stockyard/january.laz -o scattered.tif --classes all --basis scattered --centres 200",
        "run stockyard/january.laz -o lines.tif --classes all --breaklines stockyard/piles.gpkg",
        # So little smoothing needs a solve in double precision.
        "run stockyard/january.laz -o rough.tif --classes all --smoothing 1e-6",
    ],
    [
        "run stockyard/january.laz -o january.tif --store yard --date 2024-01-15",
        "volume yard --minus toe --clip stockyard/piles.gpkg",
        "mesh yard -o january.xml",
        "volume yard --minus january.xml",
        "update yard stockyard/june.laz --date 2024-06-01 --align",
        "volume yard --minus january",
        "grid yard -o sources.tif --layers survey --resolution 0.1",
    ],
    [
        "run compilation/single_beam.csv -o sections.tif --crs EPSG:6318",
        "run compilation/regional.tif -o regional.tif",
        # Zone 39 puts the points in the Caspian Sea, where two vertical datums convert without a grid.
        "ingest datums spaces.xyz --crs EPSG:32639+5705",
        "ingest datums dredging/crossline.csv --crs EPSG:32639+5611",
    ],
]


def run_commands(commands: list[str]) -> None:
    """Run each of the terrafit `commands` in this process. A failure raises RuntimeError."""
    from pipeline.cli.app import app

    for command in commands:
        with redirect_stdout(output := io.StringIO()), redirect_stderr(output):
            exit_status = app(command.split(), standalone_mode=False)
        if exit_status:
            raise RuntimeError(f"`terrafit {command}` failed: {output.getvalue()}")


def call_libraries() -> None:
    """Call the Python interface, and the main functions of `lssvm` and `conditioning`."""
    import numpy as np

    import terrafit

    warnings.simplefilter("ignore", terrafit.TerrafitNotice)
    inputs = np.random.default_rng(0).uniform(0, 30, (900, 2))
    targets = np.sin(inputs[:, 0] / 5) * inputs[:, 1] / 10
    terrafit.polyfit(inputs[:, 0], targets, 3).predict(inputs[:, 1])
    terrafit.NormalEquations.from_rows(inputs, targets).solve()
    model = terrafit.LSSVR(C="auto", sigma="auto").fit(inputs[:100], targets[:100])
    model.partial_fit(inputs[100:110], targets[100:110]).remove(inputs[:5], targets[:5])
    model.predict(inputs, return_std=True)
    features = np.tile(inputs, 20)  # With many features, a matrix product gives the kernel matrix.
    terrafit.LSSVC(budget=50).partial_fit(features, targets > 0, classes=[False, True]).predict(features)
    surface = terrafit.fit(np.column_stack([inputs, targets]))
    surface.predict(inputs[:, 0], inputs[:, 1])
    surface.to_xarray().load()


def run_workload() -> None:
    """Run the workload's jobs in parallel, which compiles each kernel that they need into the cache."""
    import typer

    from pipeline.workflows.demo import FILES
    from terrafit_support.resources import count_cores

    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        for name, write_file in FILES.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            write_file(Path(name))
        Path("spaces.xyz").write_text(Path("checks.csv").read_text().replace(",", "  "))
        # One extra process keeps the cores busy while another waits for a kernel that a third is compiling.
        with ProcessPoolExecutor(count_cores() + 1) as pool:
            futures = [pool.submit(run_commands, commands) for commands in WORKLOAD]
            futures.append(pool.submit(call_libraries))
            with typer.progressbar(as_completed(futures), len(futures), "Compiling", show_pos=True) as bar:
                for future in bar:
                    future.result()


def compile_bundle(directory: Path) -> list[Path]:
    """Compile the kernels of a wheel under the empty `directory`, and return their files.

    On x86-64 they are for each of `CPU_LEVELS`, and elsewhere for this machine's processor. The workload runs
    once, for a target that this machine supports, and the other levels are compiled from its signatures.
    """
    from terrafit_support import kernel_cache

    def build_environment(level: str | None) -> dict[str, str]:
        environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
        environment |= {"NUMBA_CACHE_DIR": str(directory / str(level)), "NUMBA_DISABLE_INTEL_SVML": "1"}
        return environment | ({"NUMBA_CPU_NAME": level, "NUMBA_CPU_FEATURES": ""} if level else {})

    def list_files(level: str | None) -> dict[str, Path]:
        paths = sorted((directory / str(level)).rglob("*.nbc"))
        return {kernel_cache.get_overload_key(path): path for path in paths}

    host_level = next(iter(kernel_cache.list_supported_levels()), None)
    subprocess.run([sys.executable, __file__], env=build_environment(host_level), check=True)
    if not (discovered := list_files(host_level)):
        raise RuntimeError("The workload cached no kernels. This version of Numba may be unsupported.")
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    for level in kernel_cache.CPU_LEVELS if is_x86 else ():
        if level != host_level:
            kernel_cache.compile_in_parallel(list(discovered.values()), build_environment(level))
            if missing_keys := discovered.keys() - list_files(level).keys():
                raise RuntimeError(f"These kernels did not compile for {level}: {sorted(missing_keys)}")
    return sorted(directory.rglob("*.nbc"))


def get_build_hook() -> type:
    """Return the class of the build hook. Hatchling calls this function."""
    from hatchling.builders.hooks.plugin.interface import BuildHookInterface

    class KernelBuildHook(BuildHookInterface[Any]):
        """Adds the compiled kernels to a wheel that is not editable, and tags it for this platform."""

        def initialize(self, version: str, build_data: dict[str, Any]) -> None:
            # With an unsupported Python, the installer gives the error once it has the metadata.
            if version == "editable" or platform.python_version() not in self.metadata.core.python_constraint:
                return
            sys.path.insert(0, self.root)
            from terrafit_support.kernel_cache import BUNDLE_DIRECTORY

            self._cache_directory = tempfile.TemporaryDirectory()  # It must outlive this call.
            for path in compile_bundle(Path(self._cache_directory.name)):
                wheel_path = Path(BUNDLE_DIRECTORY.parent.name, BUNDLE_DIRECTORY.name, path.name)
                build_data["force_include"][str(path)] = str(wheel_path)
            build_data.update(pure_python=False, infer_tag=True)

    return KernelBuildHook


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    """Return Hatchling's requirements for `config_settings` and the project's, which the workload needs.

    Hatchling's `require-runtime-dependencies` would install them for an editable build too.
    """
    from hatchling import build

    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    return [*build.get_requires_for_build_wheel(config_settings), *project["dependencies"]]


def __getattr__(name: str) -> Any:
    """Return the backend hook `name` from Hatchling."""
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(import_module("hatchling.build"), name)


if __name__ == "__main__":
    run_workload()
